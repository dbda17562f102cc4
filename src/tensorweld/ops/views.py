"""Primitives that only rearrange elements. Inside a kernel they are index arithmetic."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import ALL, Array, DType
from tensorweld.ir.element import (
    Expr,
    Index,
    Load,
    Position,
    flatten,
    guard,
    load_broadcast,
    unflatten,
)
from tensorweld.ir.node import Kind, Op, Operand, Tensor, TensorType, as_tensor, primitive
from tensorweld.ir.size import Shape, Size, maximum, minimum, product, provably_nonnegative
from tensorweld.ops.shapes import (
    common_dtype,
    normalize_axes,
    normalize_axis,
    replace_at,
    require_broadcasts_to,
    require_valid_shape,
)


def _reshape_type(x: Tensor, *, shape: Shape) -> TensorType:
    require_equal(x.size, product(shape), f"a reshape to {shape} must keep the element count")
    return TensorType(x.dtype, require_valid_shape(shape))


def _reshape_element(index: Index, x: Tensor, *, shape: Shape) -> Load:
    """Map each run of axes that holds the same elements on its own, to keep indices simple."""
    source: list[Size] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        count = product(shape[start:stop])
        for end in range(len(source) + 1, x.rank + 1):
            if count != 1 and product(run := x.shape[len(source) : end]) == count:
                source += unflatten(flatten(index[start:stop], shape[start:stop]), run)
                start = stop
                break
    source += unflatten(flatten(index[start:], shape[start:]), x.shape[len(source) :])
    return Load(x, tuple(source))


_reshape = primitive(
    Op(
        "reshape",
        Kind.VIEW,
        _reshape_type,
        lambda x, shape: x.reshape(shape),
        _reshape_element,
        lambda grad, out, x, shape: (reshape(grad, x.shape),),
    )
)


def _transpose_type(x: Tensor, *, order: tuple[int, ...]) -> TensorType:
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{order} is not an order of its axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


_transpose = primitive(
    Op(
        "transpose",
        Kind.VIEW,
        _transpose_type,
        lambda x, order: x.transpose(order),
        lambda index, x, order: Load(x, tuple(index[axis] for axis in inverse_order(order))),
        lambda grad, out, x, order: (transpose(grad, inverse_order(order)),),
    )
)


def _broadcast_type(x: Tensor, *, shape: Shape) -> TensorType:
    require_broadcasts_to(x.shape, shape)
    return TensorType(x.dtype, require_valid_shape(shape))


_broadcast = primitive(
    Op(
        "broadcast",
        Kind.VIEW,
        _broadcast_type,
        lambda x, shape: np.broadcast_to(x, shape),
        lambda index, x, shape: load_broadcast(x, index),
        lambda grad, out, x, shape: (grad,),
    )
)


def _require_inside(whole: Shape, starts: Shape, steps: tuple[int, ...], part: Shape) -> None:
    if not len(whole) == len(starts) == len(steps) == len(part) or 0 in steps:
        raise ModelError("a slice needs a start, a step other than 0 and a size for each axis")
    for size, start, step, count in zip(whole, starts, steps, part, strict=True):
        last = start + (count - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        for margin in (low, size - 1 - high):
            if not provably_nonnegative(margin):
                # An empty slice may start anywhere.
                require_at_most(0, maximum(margin, -count), "a slice must lie inside its source")


def _slice_type(x: Tensor, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> TensorType:
    _require_inside(x.shape, starts, steps, require_valid_shape(shape))
    return TensorType(x.dtype, shape)


def _python_slices(
    starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]
) -> tuple[slice, ...]:
    def one(start: int, step: int, count: int) -> slice:
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)

    return tuple(map(one, starts, steps, shape))


_slice = primitive(
    Op(
        "slice",
        Kind.VIEW,
        _slice_type,
        lambda x, starts, steps, shape: x[_python_slices(starts, steps, shape)],
        lambda index, x, starts, steps, shape: Load(
            x, tuple(start + step * i for start, step, i in zip(starts, steps, index, strict=True))
        ),
        lambda grad, out, x, starts, steps, shape: (
            place(full(x.shape, 0, x.dtype), grad, starts, steps),
        ),
    )
)


def _place_type(base: Tensor, part: Tensor, *, starts: Shape, steps: tuple[int, ...]) -> TensorType:
    _require_inside(base.shape, starts, steps, part.shape)
    return TensorType(common_dtype((base, part), ALL), base.shape)


def _place_array(base: Array, part: Array, starts: Sequence[int], steps: Sequence[int]) -> Array:
    result = base.copy()
    result[_python_slices(starts, steps, part.shape)] = part
    return result


def _place_element(
    index: Index, base: Tensor, part: Tensor, *, starts: Shape, steps: tuple[int, ...]
) -> Expr:
    source: list[Size] = []
    margins: list[Size] = []
    axes = zip(index, starts, steps, part.shape, base.shape, strict=True)
    for i, start, step, count, size in axes:
        distance, stride = (i - start, step) if step > 0 else (start - i, -step)
        source.append(0 if count == 1 else distance // stride)
        if (start, step, count) != (0, 1, size):
            margins += [distance, (count - 1) * stride - distance, -(distance % stride)]
    return guard(margins, Load(part, tuple(source)), Load(base, index))


_place = primitive(
    Op(
        "place",
        Kind.VIEW,
        _place_type,
        _place_array,
        _place_element,
        lambda grad, out, base, part, starts, steps: (
            place(grad, full(part.shape, 0, part.dtype), starts, steps),
            strided_slice(grad, starts, steps, part.shape),
        ),
    )
)


def _restride_type(
    x: Tensor, *, starts: Shape, moves: tuple[Shape, ...], shape: Shape
) -> TensorType:
    if len(moves) != len(shape) or any(len(each) != x.rank for each in (starts, *moves)):
        raise ModelError("it needs a start on each axis, and a move for each axis of the result")
    count = product(require_valid_shape(shape))
    for axis, (size, start) in enumerate(zip(x.shape, starts, strict=True)):
        low = high = start
        for move, length in zip(moves, shape, strict=True):
            low += minimum(move[axis], 0) * (length - 1)
            high += maximum(move[axis], 0) * (length - 1)
        for margin in (low, size - 1 - high):
            require_at_most(0, maximum(margin, -count), "a view must lie inside its source")
    return TensorType(x.dtype, shape)


def _moved(index: Sequence[Any], starts: Shape, moves: tuple[Shape, ...]) -> tuple[Any, ...]:
    return tuple(
        sum((i * move[axis] for i, move in zip(index, moves, strict=True)), start)
        for axis, start in enumerate(starts)
    )


def _restride_array(x: Array, starts: Shape, moves: tuple[Shape, ...], shape: Any) -> Array:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    return np.broadcast_to(x[_moved(np.indices(shape, sparse=True), starts, moves)], shape)


restride = primitive(
    Op(
        "restride",
        Kind.VIEW,
        _restride_type,
        _restride_array,
        lambda index, x, starts, moves, shape: Load(x, _moved(index, starts, moves)),
    )
)
"""From `starts`, a step along each axis of the result moves by its entry of `moves` in the source.

Windows and diagonals are such views.
"""


def _offsets(parts: Sequence[Tensor], axis: int) -> list[Size]:
    return [0, *accumulate(part.shape[axis] for part in parts)]


def _concat_type(*parts: Tensor, axis: int) -> TensorType:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if part.rank != len(shape):
            raise ModelError("the parts must have one rank")
        for other, size in enumerate(part.shape):
            if other != axis:
                shape[other] = require_equal(shape[other], size, "the parts must line up")
    shape[axis] = _offsets(parts, axis)[-1]
    return TensorType(common_dtype(parts, ALL), tuple(shape))


def _concat_element(index: Index, *parts: Tensor, axis: int) -> Expr:
    offsets = _offsets(parts, axis)

    def search(first: int, stop: int) -> Expr:
        if stop - first == 1:
            inner = 0 if parts[first].shape[axis] == 1 else index[axis] - offsets[first]
            return Load(parts[first], replace_at(index, axis, inner))
        middle = (first + stop) // 2
        margin = offsets[middle] - 1 - index[axis]
        return guard([margin], search(first, middle), search(middle, stop))

    return search(0, len(parts))


_concat = primitive(
    Op(
        "concat",
        Kind.VIEW,
        _concat_type,
        lambda *parts, axis: np.concatenate(parts, axis),
        _concat_element,
        lambda grad, out, *parts, axis: split(grad, [part.shape[axis] for part in parts], axis),
    )
)

_iota = primitive(
    Op(
        "iota",
        Kind.VIEW,
        lambda count: TensorType(DType.INT64, require_valid_shape((count,))),
        lambda count: np.arange(count),
        lambda index, count: Position(index[0]),
    )
)

primitive(
    Op(
        "size",
        Kind.VIEW,
        lambda size: TensorType(DType.INT64, ()),
        lambda size: size,
        lambda index, size: Position(size),
    )
)


def iota(count: Size, axes_after: int = 0) -> Tensor:
    """0, 1, ... up to `count`, as int64, followed by some axes of size 1."""
    return reshape(_iota(count=count), (count, *[1] * axes_after))


def numbered(shape: Sequence[Size]) -> Tensor:
    """Each element's row-major offset."""
    return reshape(iota(product(shape)), shape)


def above_diagonal(rows: Size, columns: Size) -> Tensor:
    """How far each element of a matrix lies above the diagonal."""
    return iota(columns) - iota(rows, 1)


def full(shape: Iterable[Size], value: Operand, dtype: DType) -> Tensor:
    return broadcast_to(as_tensor(value, dtype), shape)


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """One size may be -1, for whatever is left."""
    sizes = tuple(shape)
    if sizes.count(-1) == 1:
        rest = product(size for size in sizes if size != -1)
        if rest == 0:
            raise ModelError(f"the -1 in {sizes} could be any size")
        sizes = replace_at(sizes, sizes.index(-1), x.size // rest)
    return x if sizes == x.shape else _reshape(x, shape=sizes)


def transpose(x: Tensor, order: Iterable[int]) -> Tensor:
    axes = tuple(normalize_axis(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else _transpose(x, order=axes)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def matrix_transpose(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def expand_dims(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    """Add axes of size 1, at these places in the result."""
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.rank + (1 if isinstance(axes, int) else len(axes))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    dropped = normalize_axes(axes, x.rank)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def broadcast_to(x: Tensor, shape: Iterable[Size]) -> Tensor:
    sizes = tuple(shape)
    return x if sizes == x.shape else _broadcast(x, shape=sizes)


def strided_slice(
    x: Tensor, starts: Iterable[Size], steps: Iterable[int], shape: Iterable[Size]
) -> Tensor:
    """Element `i` of the result is `x[start + step * i]`, on every axis. Nothing is clamped."""
    starts, steps, shape = tuple(starts), tuple(steps), tuple(shape)
    if (starts, steps, shape) == ((0,) * x.rank, (1,) * x.rank, x.shape):
        return x
    return _slice(x, starts=starts, steps=steps, shape=shape)


def narrow(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    steps = [step if other == axis else 1 for other in range(x.rank)]
    starts = replace_at((0,) * x.rank, axis, start)
    return strided_slice(x, starts, steps, replace_at(x.shape, axis, count))


def flip(x: Tensor, axis: int) -> Tensor:
    size = x.shape[normalize_axis(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def split(x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    starts: list[Size] = [0, *accumulate(sizes)]
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def place(base: Tensor, part: Tensor, starts: Iterable[Size], steps: Iterable[int]) -> Tensor:
    """`base` with a strided slice of it replaced by `part`."""
    return _place(base, part, starts=tuple(starts), steps=tuple(steps))


def pad(x: Tensor, widths: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Tensor:
    """Add `(before, after)` elements on each axis. A negative width crops."""
    pairs = list(zip(x.shape, widths, strict=True))
    shape = [size + before + after for size, (before, after) in pairs]
    skipped = [maximum(-before, 0) for before, _ in widths]
    kept = [maximum(size + minimum(lo, 0) + minimum(hi, 0), 0) for size, (lo, hi) in pairs]
    part = strided_slice(x, skipped, [1] * x.rank, kept)
    if part.shape == tuple(shape):
        return part
    starts = [maximum(before, 0) for before, _ in widths]
    return place(full(shape, fill, x.dtype), part, starts, [1] * x.rank)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not parts:
        raise ModelError("there is nothing to concatenate")
    axis = normalize_axis(axis, parts[0].rank)
    return parts[0] if len(parts) == 1 else _concat(*parts, axis=axis)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([expand_dims(part, axis) for part in parts], axis)
