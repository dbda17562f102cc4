"""Operators that rearrange elements. The sizes of their results come from torch."""

from collections.abc import Sequence
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless, to_dtype
from tensorweld.frontends.torch.border import Layout, before_reshapes, nested, nested_view
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ir.size import Shape, Size, maximum, minimum
from tensorweld.ops import indexing, maps, repeating, views, windows
from tensorweld.ops.shapes import normalize_axis, replace_at


def _from_front(position: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position + size * minimum(maximum(-position, 0), 1)


def _slice_start(start: Size | None, size: Size) -> Size:
    return minimum(maximum(_from_front(start or 0, size), 0), size)


def _fixed(step: Size) -> int:
    if not isinstance(step, int):
        raise UnsupportedError("a step that varies is not supported")
    return step


@lowers("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return views.reshape(before_reshapes(x), call.shape)


@lowers("view.dtype")
def _bitcast(call: Call, x: Tensor, dtype: Any) -> Tensor:
    return maps.bitcast(x, call.dtype)


@lowers("expand")
def _expand(call: Call, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return call.expand(x, call.shape)


@lowers("permute")
def _permute(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return views.transpose(x, order)


@lowers("t transpose.int")
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return views.transpose(x, order)


@lowers("slice.Tensor")
def _slice(
    call: Call,
    x: Tensor,
    axis: int = 0,
    start: Size | None = None,
    stop: Size | None = None,
    step: Size = 1,
) -> Tensor:
    return views.narrow(x, axis, _slice_start(start, x.shape[axis]), call.shape[axis], _fixed(step))


@lowers("select.int")
def _select(call: Call, x: Tensor, axis: int, position: Size) -> Tensor:
    return views.narrow(x, axis, _from_front(position, x.shape[axis]), 1)


@lowers("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(call: Call, x: Tensor, _: Any, axis: int = 0) -> list[Tensor]:
    return views.split(x, [part.shape[axis] for part in call.types if part], axis)


@lowers("unbind.int")
def _unbind(call: Call, x: Tensor, axis: int = 0) -> list[Tensor]:
    return views.split(x, [1] * len(call.types), axis)


@lowers("slice_scatter")
def _slice_scatter(
    call: Call,
    base: Tensor,
    part: Tensor,
    axis: int = 0,
    start: Size | None = None,
    stop: Size | None = None,
    step: Size = 1,
) -> Tensor:
    axis = normalize_axis(axis, base.rank)
    starts = replace_at((0,) * base.rank, axis, _slice_start(start, base.shape[axis]))
    steps = [_fixed(step) if other == axis else 1 for other in range(base.rank)]
    return views.place(base, maps.cast(part, base.dtype), starts, steps)


@lowers("select_scatter")
def _select_scatter(call: Call, base: Tensor, part: Tensor, axis: int, position: Size) -> Tensor:
    start = _from_front(position, base.shape[axis])
    return _slice_scatter(call, base, views.expand_dims(part, axis), axis, start)


@lowers("slice_backward")
def _slice_backward(call: Call, grad: Tensor, shape: Shape, *where: Any) -> Tensor:
    return _slice_scatter(call, views.full(call.shape, 0, grad.dtype), grad, *where)


@lowers("select_backward")
def _select_backward(call: Call, grad: Tensor, shape: Shape, axis: int, position: Size) -> Tensor:
    return _select_scatter(call, views.full(call.shape, 0, grad.dtype), grad, axis, position)


@lowers("cat")
def _concatenate(call: Call, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    # An empty vector joins tensors of any rank.
    real = [maps.cast(x, call.dtype) for x in parts if x.shape != (0,) and x.shape[axis] != 0]
    return views.concat(real, axis) if real else views.full(call.shape, 0, call.dtype)


@lowers("stack")
def _stack(call: Call, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return views.stack([maps.cast(x, call.dtype) for x in parts], axis)


@lowers("flip")
def _flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.rank else ():
        x = views.flip(x, axis)
    return x


@lowers("repeat")
def _repeat(call: Call, x: Tensor, counts: Shape) -> Tensor:
    return repeating.tile(x, counts)


@lowers("constant_pad_nd")
def _pad(call: Call, x: Tensor, widths: Shape, fill: Operand = 0) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return views.pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs, to_dtype(fill, x.dtype))


@lowers("unfold")
def _unfold(call: Call, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if 0 in call.shape:
        return views.full(call.shape, 0, x.dtype)
    if not x.rank:
        return x
    return windows.along(x, normalize_axis(axis, x.rank), size, step)


def _diagonal_index(
    rank: int, count: Size, offset: int = 0, first: int = 0, second: int = 1
) -> tuple[list[Tensor], indexing.Sources]:
    first, second = normalize_axis(first, rank), normalize_axis(second, rank)
    starts = {first: max(-offset, 0), second: max(offset, 0)}
    others = iter(range(rank))
    sources = tuple(None if axis in starts else next(others) for axis in range(rank))
    return [views.iota(count) + starts[axis] for axis in sorted(starts)], sources


@lowers("diagonal")
def _diagonal(call: Call, x: Tensor, *which: int) -> Tensor:
    indices, sources = _diagonal_index(x.rank, call.shape[-1], *which)
    return indexing.gather(x, indices, sources, call.shape, clamp=True)


@lowers("diagonal_scatter")
def _diagonal_scatter(call: Call, base: Tensor, part: Tensor, *which: int) -> Tensor:
    indices, sources = _diagonal_index(base.rank, part.shape[-1], *which)
    return indexing.scatter(base, maps.cast(part, base.dtype), indices, sources, clamp=True)


@lowers("as_strided")
def _as_strided(
    call: Call, x: Tensor, shape: Shape, strides: Shape, offset: Size | None = None
) -> Tensor:
    """It addresses the storage, so `x` has to be the whole of that."""
    example, hint = call.example(0), call.sizes.hint
    stored = Layout.like(example, call.sizes)
    whole = call.sizes.of(example.untyped_storage().nbytes()) == x.nbytes
    # The offset of an input can differ from call to call.
    is_input = call.node.all_input_nodes[0].op == "placeholder"
    refuse_unless(stored.is_dense and whole and not is_input, "a view of part of a storage")
    if 0 in call.shape:
        return views.full(call.shape, 0, x.dtype)
    flat = views.reshape(views.transpose(x, stored.order), [x.size])
    flat = views.narrow(flat, 0, offset or 0, x.size - (offset or 0))
    layout = Layout.of(call.shape, tuple(strides), hint)
    if (found := nested(layout, hint)) and found[0] == layout:
        return nested_view(flat, *found)
    places = to_dtype(0, DType.INT64)
    for size, stride in zip(call.shape, strides, strict=True):
        places = views.expand_dims(places, -1) + views.iota(size) * stride
    return indexing.take(flat, places, 0)


@lowers("tril")
def _lower_triangle(call: Call, x: Tensor, diagonal: Size = 0) -> Tensor:
    return maps.where(views.above_diagonal(*x.shape[-2:]) <= diagonal, x, 0)


@lowers("triu")
def _upper_triangle(call: Call, x: Tensor, diagonal: Size = 0) -> Tensor:
    return maps.where(views.above_diagonal(*x.shape[-2:]) >= diagonal, x, 0)
