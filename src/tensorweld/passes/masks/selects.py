"""Work on the elements that a mask chooses is done on all of them, and selected at the end.

A tensor with an axis as long as the mask's count has a spread form, in which that axis is as long
as the mask, and what was not chosen is arbitrary. Reductions and writes take the spread form. If
anything needs the chosen elements side by side, the mask is left for compaction.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorweld.errors import ModelError
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import (
    Poly,
    Size,
    Symbol,
    product,
    provably_at_most,
    split_linear,
    substitute,
    symbols_of,
)
from tensorweld.ops import host, indexing, maps, reductions, views
from tensorweld.passes.masks.addressing import (
    Masked,
    addressed_by,
    count_of,
    index_operands,
    likely,
)
from tensorweld.passes.runner import graph_pass

_WIDEST_ROW, _SMALL = 128, 1 << 20
"""In bytes. Reading every one of many wide rows costs more than finding the chosen ones."""


@graph_pass
def select_by_masks(graph: Graph) -> Graph:
    # A mask of a masked tensor goes first, and then the outer one may follow.
    while counts := _innermost_counts(graph):
        while refused := (attempt := _Attempt(graph, counts)).refused:
            if not (counts := counts - refused):
                return graph
        graph = attempt.result()
    return graph


def _innermost_counts(graph: Graph) -> set[str]:
    found = [node for node in graph.nodes if node.op is host.nonzero and node.inputs[0].rank]
    outer = symbols_of(*(size for node in found for size in node.inputs[0].shape))
    return set(map(count_of, found)).difference(outer)


def _symbols_in(value: Any) -> Iterator[str]:
    if isinstance(value, Poly):
        yield from symbols_of(value)
    elif isinstance(value, Tensor):
        yield from symbols_of(*value.shape)
    elif isinstance(value, Node):
        yield from _symbols_in((*value.inputs, *value.outputs, *value.attrs.values()))
    elif isinstance(value, Graph):
        yield from _symbols_in((*value.inputs, *value.nodes))
        yield from (name for check in value.checks for name in check.symbols)
    elif isinstance(value, tuple):
        for item in value:
            yield from _symbols_in(item)


class _NeedsCompaction(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NeedsCompaction


class _Attempt:
    """Spreads the masks with these counts. Unless some are `refused`, there is a result."""

    def __init__(self, graph: Graph, counts: set[str]) -> None:
        self._graph, self._counts = graph, counts
        self._masks: dict[str, _Mask] = {}
        self._settled: set[Check] = set()
        self.refused: set[str] = set()
        self._new = graph.replay(graph.inputs, self._visit)
        self._checks = [check for check in graph.checks if check not in self._settled]
        self.refused |= counts.intersection(_symbols_in(graph.outputs))
        self.refused |= counts.intersection(n for check in self._checks for n in check.symbols)

    def _visit(self, node: Node) -> Tensor | None:
        names = self._counts.intersection(_symbols_in(node))
        if len(names) != 1 or names <= self.refused:
            self.refused |= names
            return None
        [name] = names
        if node.op is host.nonzero and count_of(node) == name:
            self._masks[name] = _Mask(node, self._graph.typical)
            return None
        try:
            replacement = self._masks[name].visit(node)
        except (_NeedsCompaction, ModelError):
            self.refused.add(name)
            return None
        self._settled.update(check for check in node.checks if name in check.symbols)
        return replacement

    def result(self) -> Graph:
        graph, new = self._graph, self._new
        spread = {x: y for mask in self._masks.values() for x, y in mask.spread.items()}
        needed = (new.get(x, x) for x in graph.size_sources)
        gone = {mask.nonzero for mask in self._masks.values()}
        return Graph(
            graph.inputs,
            {
                name: new.get(x, x)
                for name, x in zip(graph.output_names, graph.outputs, strict=True)
            },
            checks=self._checks,
            size_sources=[spread.get(x, x) for x in needed if x.node not in gone],
            typical=graph.typical,
        )


class _Mask:
    def __init__(self, nonzero: Node, typical: Mapping[str, int]) -> None:
        [mask] = nonzero.inputs
        self.nonzero, self._typical = nonzero, typical
        self._name, self._count = count_of(nonzero), nonzero.output.shape[1]
        self._flags = views.reshape(maps.cast(mask, DType.BOOL), [mask.size])
        places = (views.iota(size, mask.rank - 1 - n) for n, size in enumerate(mask.shape))
        rows = [views.reshape(views.broadcast_to(x, mask.shape), [mask.size]) for x in places]
        self.spread = {nonzero.output: views.stack(rows, 0)}

    def visit(self, node: Node) -> Tensor | None:
        """Notes the spread form of the result, or replaces one that has no axis of the count."""
        name = node.op.name
        _require(node.op.kind not in (Kind.HOST, Kind.REGION))
        if name not in ("gather", "scatter"):  # Those only check that the axis is not empty.
            _require(not any(self._name in check.symbols for check in node.checks))
        if name == "size":
            return self._size(node.attrs["size"])
        if name == "scatter":
            return self._scatter(node)
        if not self._mentions(node.output):
            return self._contracted(node) if name == "matmul" else self._reduced(node)
        axis = self._axis(node.output)
        if name == "gather":
            spread = self._gather(node, axis)
        else:
            _require(self._keeps_apart(node, axis))
            operands = [self._operand(x) for x in node.inputs]
            if name == "check":
                operands[1] = operands[1] | ~self._chosen(node.output)
            spread = node.op(*operands, **{k: self._longer(v) for k, v in node.attrs.items()})
        row = likely(node.output.nbytes, {**self._typical, self._name: 1})
        _require(row <= _WIDEST_ROW or likely(spread.nbytes, self._typical) <= _SMALL)
        self.spread[node.output] = spread
        return None

    def _mentions(self, value: Any) -> bool:
        return self._name in _symbols_in(value)

    def _axis(self, x: Tensor) -> int:
        sizes = [size for size in x.shape if self._mentions(size)]
        _require(sizes == [self._count])
        return x.shape.index(self._count)

    def _operand(self, x: Tensor) -> Tensor:
        return self.spread[x] if self._mentions(x) else x

    def _longer(self, value: Any) -> Any:
        if isinstance(value, Poly):
            return substitute(value, {Symbol(self._name): self._flags.size})
        return tuple(map(self._longer, value)) if type(value) is tuple else value

    def _flags_along(self, axis: int, rank: int) -> Tensor:
        return views.reshape(self._flags, self._flags.shape + (1,) * (rank - 1 - axis))

    def _chosen(self, x: Tensor) -> Tensor:
        return self._flags_along(self._axis(x), x.rank)

    def _filled(self, x: Tensor, value: float) -> Tensor:
        return maps.where(self._chosen(x), self.spread[x], value)

    def _keeps_apart(self, node: Node, axis: int) -> bool:
        """Does each position along the axis come from the same position of the operands?"""
        name, attrs = node.op.name, node.attrs
        if node.op.kind is Kind.MAP or name in ("check", "broadcast", "transpose"):
            return True
        if name in ("sum", "prod", "max", "min"):
            return True
        if name in ("concat", "cumsum", "cumprod", "cummax", "argsort"):
            return bool(attrs["axis"] != axis)
        if name in ("slice", "place"):
            is_whole = (attrs["starts"][axis], attrs["steps"][axis]) == (0, 1)
            is_fixed = not self._mentions(attrs["starts"])
            return is_whole and is_fixed and all(self._axis(x) == axis for x in node.inputs)
        if name == "reshape":
            [x] = node.inputs
            return product(x.shape[: self._axis(x)]) == product(node.output.shape[:axis])
        return name == "matmul" and _gives_a_vector(node)

    def _size(self, size: Size) -> Tensor:
        factor, rest = split_linear(size, Symbol(self._name))
        _require(not self._mentions((factor, rest)))
        return reductions.sum(maps.cast(self._flags, DType.INT64)) * factor + rest

    def _reduced(self, node: Node) -> Tensor:
        _require(node.op.name in ("sum", "prod", "max", "min"))
        [x] = node.inputs
        neutral = {"sum": 0, "prod": 1, "max": x.dtype.lowest, "min": x.dtype.highest}
        return node.op(self._filled(x, neutral[node.op.name]), **node.attrs)

    def _contracted(self, node: Node) -> Tensor:
        _require(_gives_a_vector(node))
        return node.op(*(self._filled(x, 0) for x in node.inputs), **node.attrs)

    def _addressed(self, node: Node) -> Masked | None:
        return addressed_by(self.nonzero.inputs[0], self.nonzero.output, node)

    def _gather(self, node: Node, axis: int) -> Tensor:
        x, sources, indices = node.inputs[0], node.attrs["sources"], index_operands(node)
        if masked := self._addressed(node):
            x, sources, indices = masked.flat, masked.sources, masked.indices
            _require(not self._mentions(x) and sources.count(axis) == 1)
        elif self._mentions(x):
            _require(sources[self._axis(x)] == axis)
        else:
            _require(axis not in sources)
        x, shape = self._operand(x), self._longer(node.output.shape)
        if x.shape == shape and sources == tuple(range(x.rank)):
            return x
        self._require_room(x, sources, indices)
        safe = [self._filled(index, 0) if self._mentions(index) else index for index in indices]
        return indexing.gather(x, safe, sources, shape, node.attrs["clamp"])

    def _require_room(
        self, x: Tensor, sources: indexing.Sources, indices: Sequence[Tensor]
    ) -> None:
        """The elements that were not chosen read position 0, and must not fail for that."""
        sizes = [size for size, source in zip(x.shape, sources, strict=True) if source is None]
        _require(all(provably_at_most(1, size) for size in sizes))
        _require(all(self._mentions(index) or not index.rank for index in indices))

    def _scatter(self, node: Node) -> Tensor:
        base, updates = node.inputs[:2]
        masked = self._addressed(node)
        if not masked or masked.indices or self._mentions(base):
            raise _NeedsCompaction
        old, order = masked.flat, [axis for axis in masked.sources if axis is not None]
        _require(self._axis(updates) == masked.grid_axis)
        new = views.transpose(self.spread[updates], order)
        _require(new.shape == old.shape)
        if combine := indexing.combiner(node.attrs["combine"], old.dtype):
            new = combine(old, new)
        chosen = self._flags_along(masked.axis, old.rank)
        return views.reshape(maps.where(chosen, new, old), base.shape)


def _gives_a_vector(product: Node) -> bool:
    """A product of matrices would do too much work for the rows that were not chosen."""
    return 1 in product.output.shape[-2:]
