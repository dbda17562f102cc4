"""Operators whose indices come from data."""

from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.torch.aten.registry import (
    Call,
    lowers,
    refuse_unless,
    to_dtype,
    with_an_axis,
)
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ir.size import Shape, Size
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.checking import checked
from tensorweld.ops.indexing import Combine, Sources, along_axis
from tensorweld.ops.maps import widen

_COMBINES: dict[str | None, Combine] = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}
_MASKS = (DType.BOOL, DType.UINT8)


def _unsigned(index: Tensor) -> Tensor:
    """Outside of subscripts, torch refuses a negative index."""
    return checked(index, index >= 0, "A negative index is out of range", indexes=True)


@lowers("embedding")
def _embedding(call: Call, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return call.in_full(indexing.take(table, _unsigned(index), 0))


@lowers("embedding_dense_backward")
def _embedding_backward(
    call: Call, grad: Tensor, index: Tensor, rows: Size, padding: Size, by_frequency: bool
) -> Tensor:
    index = views.reshape(maps.cast(index, DType.INT64), (index.size, 1))
    grad = views.reshape(widen(grad), (index.size, grad.shape[-1]))
    if by_frequency:
        ones, zeros = views.full(index.shape, 1, grad.dtype), views.full([rows], 0, grad.dtype)
        uses = indexing.scatter(zeros, ones, [index], (None,), "add")
        grad = grad / indexing.take(uses, index, 0)
    if padding != -1:
        grad = maps.where(maps.equal(index, padding), 0, grad)
    return indexing.scatter(views.full(call.shape, 0, grad.dtype), grad, [index], (None, 1), "add")


@lowers("index_select")
def _index_select(call: Call, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return call.in_full(indexing.take(with_an_axis(x), _unsigned(with_an_axis(index)), axis))


@lowers("gather")
def _gather(call: Call, x: Tensor, axis: int, index: Tensor, **_: Any) -> Tensor:
    if 0 in index.shape:
        return views.full(call.shape, 0, x.dtype)
    x, index = with_an_axis(x), with_an_axis(index)
    sources = along_axis(x.rank, axis)
    return call.in_full(indexing.gather(x, [_unsigned(index)], sources, index.shape))


@lowers("scatter scatter_reduce")
def _scatter(
    call: Call,
    base: Tensor,
    axis: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if 0 in index.shape:
        return base
    base, index, combine = with_an_axis(widen(base)), with_an_axis(index), _COMBINES[reduce]
    places = [_unsigned(index)]

    def scatter(target: Tensor, values: Operand, how: Combine) -> Tensor:
        updates = to_dtype(values, target.dtype)
        if updates.rank:
            updates = views.strided_slice(updates, [0] * base.rank, [1] * base.rank, index.shape)
        updates = views.broadcast_to(updates, index.shape)
        return indexing.scatter(target, updates, places, along_axis(base.rank, axis), how)

    if not include_self:
        neutral = {"add": 0, "mul": 1, "maximum": base.dtype.lowest, "minimum": base.dtype.highest}
        base = scatter(base, neutral[combine], "replace")
    result = call.in_full(scatter(base, source, combine))
    if reduce != "mean":
        return result
    refuse_unless(base.dtype.is_float, "a mean of integers")
    counts = scatter(views.full(base.shape, int(include_self), base.dtype), 1, "add")
    return result / maps.maximum(counts, 1)


lowers("scatter_add")(lambda *args: _scatter(*args, "add"))  # type: ignore[call-arg]


def _subscript(
    x: Tensor, subscripts: Sequence[Tensor | None]
) -> tuple[list[Tensor], Sources, Shape]:
    """The index operands, sources and grid of `x[subscripts]`, where None is a colon."""
    given = {axis: index for axis, index in enumerate(subscripts) if index is not None}
    refuse_unless(all(index.dtype not in _MASKS for index in given.values()), "a boolean index")
    # The indexed axes stay in place if they are neighbours, and otherwise come first.
    lead = min(given) if max(given) - min(given) + 1 == len(given) else 0
    return indexing.subscript(x.shape, given, lead)


@lowers("_unsafe_index")
def _index(call: Call, x: Tensor, subscripts: Sequence[Tensor | None]) -> Tensor:
    return indexing.gather(x, *_subscript(x, subscripts))


lowers("index.Tensor")(lambda call, *args: call.in_full(_index(call, *args)))


@lowers("index_put _unsafe_index_put")
def _index_put(
    call: Call,
    x: Tensor,
    subscripts: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    values = maps.cast(values, x.dtype)
    *colons, mask = subscripts
    if mask is not None and mask.dtype in _MASKS and all(colon is None for colon in colons):
        refuse_unless(values.size == 1 and not accumulate, "a boolean index with several values")
        trailing = (1,) * (x.rank - len(colons) - mask.rank)
        mask = views.reshape(maps.cast(mask, DType.BOOL), mask.shape + trailing)
        return maps.where(mask, views.reshape(values, ()), x)
    indices, sources, grid = _subscript(x, subscripts)
    combine: Combine = "add" if accumulate else "replace"
    return call.in_full(indexing.scatter(x, call.expand(values, grid), indices, sources, combine))


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = call.expand(mask, call.shape)
    flags = views.reshape(mask, [mask.size])
    counts = reductions.cumsum(maps.cast(flags, DType.INT64), 0)
    # Position 0 is a spare element, for the places that take nothing from the source.
    supply = views.pad(views.reshape(source, [source.size]), [(1, 0)])
    values = call.in_full(indexing.take(supply, maps.where(flags, counts, 0), 0))
    return maps.where(mask, views.reshape(values, call.shape), x)
