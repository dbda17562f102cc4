"""Gathers and scatters."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import indexing, maps, math, views
from tensorweld.ops.shapes import normalize_axis, replace_at

_REDUCTIONS: dict[str, indexing.Combine] = {
    "none": "replace",
    "add": "add",
    "mul": "mul",
    "max": "maximum",
    "min": "minimum",
}


@operator("Gather")
def gather(node: OnnxNode) -> Tensor:
    x, index = node.inputs
    axis = normalize_axis(node.attr("axis", 0), x.rank)
    if not isinstance(position := index.scalar, int):
        return indexing.take(x, index, axis)
    size = x.shape[axis]
    if isinstance(size, int) and not -size <= position < size:
        raise ModelError(f"the index {position} is out of range for an axis of size {size}")
    row = views.narrow(x, axis, position + size if position < 0 else position, 1)
    return views.reshape(row, replace_at(x.shape, axis, *index.shape))


@operator("GatherElements")
def gather_elements(node: OnnxNode) -> Tensor:
    x, index = node.inputs
    if index.rank != x.rank:
        raise ModelError("the indices must have the rank of the data")
    return indexing.gather(
        x, [index], indexing.along_axis(x.rank, node.attr("axis", 0)), index.shape
    )


def _by_tuples(
    x: Tensor, tuples: Tensor, batch: int, count: int
) -> tuple[list[Tensor], indexing.Sources, Shape]:
    """Indices, sources and grid for tuples that address `count` axes after `batch` shared ones."""
    points = tuples.shape[:-1]
    if not 0 <= batch <= len(points) or batch + count > x.rank:
        raise ModelError("the index tuples address more axes than the data has")
    for size, other in zip(x.shape[:batch], points, strict=False):
        require_equal(size, other, "the batch axes of the data and the indices must agree")
    slab = x.shape[batch + count :]
    parts = views.split(tuples, [1] * count, -1)
    indices = [views.reshape(part, points + (1,) * len(slab)) for part in parts]
    sources = (*range(batch), *[None] * count, *range(len(points), len(points) + len(slab)))
    return indices, sources, points + slab


@operator("GatherND")
def gather_nd(node: OnnxNode) -> Tensor:
    x, tuples = node.inputs
    count = node.literal(tuples.shape[-1])
    return indexing.gather(x, *_by_tuples(x, tuples, node.attr("batch_dims", 0), count))


def _scatter(
    node: OnnxNode, indices: list[Tensor], sources: indexing.Sources, grid: Shape
) -> Tensor:
    base, updates = node.input(0), node.input(2)
    if updates.rank != len(grid):
        raise ModelError(f"the updates must have the shape {grid}")
    for size, wanted in zip(updates.shape, grid, strict=True):
        require_equal(size, wanted, "there must be one update for each index")
    reduction = node.choice("reduction", *_REDUCTIONS, "mean")
    if reduction != "mean":
        return indexing.scatter(base, updates, indices, sources, _REDUCTIONS[reduction])
    wide = base.dtype if base.dtype.is_float else DType.INT64
    totals = indexing.scatter(
        maps.cast(base, wide), maps.cast(updates, wide), indices, sources, "add"
    )
    ones = views.full(base.shape, 1, wide), views.full(updates.shape, 1, wide)
    counts = indexing.scatter(*ones, indices, sources, "add")
    return maps.cast(
        totals / counts if wide.is_float else math.floor_divide(totals, counts), base.dtype
    )


@operator("Scatter", "ScatterElements")
def scatter_elements(node: OnnxNode) -> Tensor:
    base, index = node.input(0), node.input(1)
    if index.rank != base.rank:
        raise ModelError("the indices must have the rank of the data")
    return _scatter(
        node, [index], indexing.along_axis(base.rank, node.attr("axis", 0)), index.shape
    )


@operator("ScatterND")
def scatter_nd(node: OnnxNode) -> Tensor:
    base, tuples = node.input(0), node.input(1)
    return _scatter(node, *_by_tuples(base, tuples, 0, node.literal(tuples.shape[-1])))


@operator("TensorScatter")
def tensor_scatter(node: OnnxNode) -> Tensor:
    cache, update = node.declared(0), node.declared(1)  # A cache is stored, so it stays narrow.
    axis = normalize_axis(node.attr("axis", -2), cache.rank)
    if axis == 0 or update.rank != cache.rank:
        raise ModelError("it needs a batch axis, and an update with the rank of the cache")
    index = views.iota(update.shape[axis], cache.rank - 1 - axis)
    if node.has_input(2):
        index = index + views.reshape(node.input(2), (-1,) + (1,) * (cache.rank - 1))
    if node.choice("mode", "linear", "circular") == "circular":
        index = math.mod(index, cache.shape[axis])
    return indexing.scatter(cache, update, [index], indexing.along_axis(cache.rank, axis))


@operator("ReverseSequence")
def reverse_sequence(node: OnnxNode) -> Tensor:
    x, time, batch = node.input(0), node.attr("time_axis", 0), node.attr("batch_axis", 1)
    if {time, batch} != {0, 1} or x.rank < 2:
        raise ModelError("the time and batch axes must be the first two")
    steps = views.iota(x.shape[time], x.rank - 1 - time)
    lengths = views.reshape(node.input(1), (x.shape[batch],) + (1,) * (x.rank - 1 - batch))
    index = maps.where(steps < lengths, lengths - 1 - steps, steps)
    return indexing.gather(x, [index], indexing.along_axis(x.rank, time), x.shape)
