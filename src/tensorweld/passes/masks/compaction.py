"""`nonzero` as kernels: count each block of the mask, and then let each pack its own elements.

Only the total passes through Python, which makes room for the result.
"""

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Size, ceil_div, product, symbol
from tensorweld.ops import host, indexing, maps, reductions, views
from tensorweld.passes.masks.addressing import addressed_by, count_of, likely
from tensorweld.passes.runner import graph_pass

_BLOCK = 4096
_WHOLE_ROWS = range(64, 4 * _BLOCK)
"""Rows of such a length serve as the blocks, so that no index is divided."""


@graph_pass
def compact_in_kernels(graph: Graph) -> Graph:
    if not any(node.op is host.nonzero for node in graph.nodes):
        return graph
    masks: dict[Size, _Blocks] = {}
    typical = dict(graph.typical)

    def rule(node: Node) -> Tensor | None:
        if node.op is host.nonzero and node.inputs[0].rank:
            [mask], name = node.inputs, count_of(node)
            blocks = masks[symbol(name)] = _Blocks(mask, name, likely(mask.shape[-1], typical))
            typical.setdefault(name, likely(mask.size, typical) // 2)
            return blocks.coordinates
        if node.op.name not in ("gather", "scatter"):
            return None
        grid = node.output.shape if node.op.name == "gather" else node.inputs[1].shape
        found = (masks[size].addressing(node) for size in grid if size in masks)
        return next((x for x in found if x is not None), None)

    new = graph.rewrite(rule)
    replaced = {blocks.coordinates for blocks in masks.values()}
    sources = [x for x in new.size_sources if x not in replaced]
    return Graph(
        new.inputs,
        dict(zip(new.output_names, new.outputs, strict=True)),
        checks=new.checks,
        size_sources=[*(blocks.measured for blocks in masks.values()), *sources],
        typical=typical,
    )


class _Blocks:
    def __init__(self, mask: Tensor, count: str, row_length: int) -> None:
        self._mask, self._count = mask, symbol(count)
        by_rows = mask.rank > 1 and row_length in _WHOLE_ROWS
        length = mask.shape[-1] if by_rows else _BLOCK
        blocks = product(mask.shape[:-1]) if by_rows else ceil_div(mask.size, length)
        self._shape = blocks, length
        self._flags = views.reshape(maps.cast(mask, DType.BOOL), [mask.size])
        ones = maps.cast(self._in_blocks(self._flags), DType.INT32)
        counts = maps.cast(reductions.sum(ones, 1), DType.INT64)
        self._starts = reductions.cumsum(counts, 0) - counts
        self.measured = host.measure(reductions.sum(counts), names=(count,))
        self._offsets = self._packed(views.iota(mask.size))
        self.coordinates = views.stack(_unravelled(self._offsets, mask), 0)

    def _in_blocks(self, flat: Tensor) -> Tensor:
        if (size := product(self._shape)) != flat.size:
            flat = views.place(views.full([size], 0, flat.dtype), flat, [0], [1])
        return views.reshape(flat, self._shape)

    def _packed(self, values: Tensor) -> Tensor:
        sizes = {"count": self._count, "block": self._shape[1]}
        return indexing.compact(values, self._flags, self._starts, **sizes)

    def addressing(self, node: Node) -> Tensor | None:
        """The gather or scatter with one offset for each element, or with none."""
        if not (masked := addressed_by(self._mask, self.coordinates, node)):
            return None
        flat, axis, sources = masked.flat, masked.axis, list(masked.sources)
        is_gather = node.op.name == "gather"
        if is_gather and flat.rank == node.output.rank == 1:
            return self._packed(flat)
        grid = node.output.shape if is_gather else node.inputs[1].shape
        after = (1,) * (len(grid) - 1 - masked.grid_axis)
        indices = list(masked.indices)
        indices.insert(
            sources[:axis].count(None), views.reshape(self._offsets, (self._count, *after))
        )
        sources[axis] = None
        clamp = node.attrs["clamp"] or not masked.indices  # The offsets need no check.
        if is_gather:
            return indexing.gather(flat, indices, tuple(sources), grid, clamp)
        combine = node.attrs["combine"]
        new = indexing.scatter(flat, node.inputs[1], indices, tuple(sources), combine, clamp)
        return views.reshape(new, node.output.shape)


def _unravelled(offsets: Tensor, mask: Tensor) -> list[Tensor]:
    """Floats divide in vectors, and exactly enough for any size that memory can have."""
    coordinates = []
    for size in reversed(mask.shape[1:]):
        outer = maps.cast((maps.cast(offsets, DType.FLOAT64) + 0.5) / size, DType.INT64)
        coordinates.append(offsets - outer * size)
        offsets = outer
    return [offsets, *reversed(coordinates)]
