"""Sorts that do only what is read of them: one end of the order, or the values without places."""

from collections.abc import Sequence

import numpy as np

from tensorweld.ir.checks import require_at_most
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import Axis, Index, Load, Sort
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Op, Tensor, TensorType, constant, primitive
from tensorweld.ir.size import Size, evaluate, maximum, minimum, symbols_of
from tensorweld.ops import indexing, views
from tensorweld.ops.maps import widen_array
from tensorweld.ops.shapes import replace_at
from tensorweld.passes.runner import graph_pass

_LONG, _WORTH_SELECTING = 1 << 20, 3
"""Selecting pays if the axis is so many times longer than the part that is read."""
_MOST_SORTED = 256
"""So few values are sorted whole, whichever are read."""
_MOST_RANKED = 12
"""The positions of so few are found sooner than a network is through with their values."""


def _leading_type(x: Tensor, *, axis: int, kept: Size, falling: bool) -> TensorType:
    require_at_most(kept, x.shape[axis], "a selection cannot be longer than its axis")
    return TensorType(DType.INT64, replace_at(x.shape, axis, kept))


def _leading_array(x: Array, *, axis: int, kept: int, falling: bool) -> Array:
    order = np.argsort(widen_array(np.flip(x, axis) if falling else x), axis, kind="stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if falling else order
    return order.take(np.arange(kept), axis)


def _leading_element(index: Index, x: Tensor, *, axis: int, kept: Size, falling: bool) -> Sort:
    along = Axis("r0", x.shape[axis])
    return Sort(axis, Load(x, replace_at(index, axis, along.position)), (along,), falling)


leading = primitive(
    Op("leading", Kind.ORDERED, _leading_type, _leading_array, _leading_element, cost=8)
)
"""The first `kept` positions of a stable sort, in rising or in `falling` order."""


def _ordered_array(x: Array, axis: int, ranks: tuple[int, int] | None = None) -> Array:
    whole = np.sort(widen_array(x), axis, kind="stable")
    return whole.take(np.arange(*ranks), axis) if ranks else whole


def _ordered_type(x: Tensor, axis: int, ranks: tuple[int, int] | None = None) -> TensorType:
    return TensorType(x.dtype, replace_at(x.shape, axis, ranks[1] - ranks[0])) if ranks else x.type


def _ordered_element(
    index: Index, x: Tensor, axis: int, ranks: tuple[int, int] | None = None
) -> Sort:
    if not ranks:
        return Sort(axis, Load(x, index), gives_values=True)
    along = Axis("r0", x.shape[axis])
    value = Load(x, replace_at(index, axis, along.position))
    return Sort(axis, value, (along,), gives_values=True, skipped=ranks[0])


ordered = primitive(
    Op("ordered", Kind.ORDERED, _ordered_type, _ordered_array, _ordered_element, cost=100)
)
"""The values in order, or only those from one of the `ranks` up to the other."""


@graph_pass
def narrow_sorts(graph: Graph) -> Graph:
    if not any(node.op.name == "argsort" for node in graph.nodes):
        return graph
    graph = graph.rewrite(lambda node: _sliced_early(node.output) if _is(node, "slice") else None)
    sorts = [node for node in graph.nodes if _is(node, "argsort")]
    leaving = {*graph.outputs, *graph.size_sources}
    uses = (() if x.output in leaving else graph.readers[x.output] for x in sorts)
    ends: dict[Tensor, tuple[Tensor, bool]] = {}
    for_values: set[Tensor] = set()

    def rule(node: Node) -> Tensor | None:
        if _is(node, "argsort") and (readers := next(uses)):
            length = node.output.shape[node.attrs["axis"]]
            is_short = isinstance(length, int) and length <= _MOST_RANKED
            if not is_short and all(map(_takes_values, readers)):
                for_values.add(node.output)
            elif end := _end_read(node, readers):
                ends[node.output] = end
        elif _is(node, "gather") and node.inputs[-1] in for_values:
            assert node.inputs[1].node
            return ordered(node.inputs[0], **node.inputs[1].node.attrs)
        elif _is(node, "slice") and node.inputs[0] in ends:
            return _slice_of_end(node, *ends[node.inputs[0]])
        return None

    return _only_ranks_read(graph.rewrite(rule))


def _only_ranks_read(graph: Graph) -> Graph:
    """As for a median."""

    def span(sort: Node) -> tuple[int, int] | None:
        length, places = sort.output.shape[axis := sort.attrs["axis"]], []
        if not isinstance(length, int) or sort.output in (*graph.outputs, *graph.size_sources):
            return None
        for reader in graph.readers[sort.output]:
            index = reader.inputs[-1].value
            is_pick = _is(reader, "gather") and len(reader.inputs) == 2
            if not is_pick or index is None or reader.attrs["sources"][axis] is not None:
                return None
            places += np.ravel(index).tolist()
        is_inside = places and min(places) >= 0 and max(places) < length
        return (min(places), max(places) + 1) if is_inside and length > _MOST_SORTED else None

    spans = iter([span(node) for node in graph.nodes if _is(node, "ordered")])
    parts: dict[Tensor, Tensor] = {}

    def rule(node: Node) -> Tensor | None:
        if _is(node, "ordered") and (ranks := next(spans)):
            parts[node.output] = ordered(*node.inputs, **node.attrs, ranks=ranks)
        elif node.inputs and (part := parts.get(node.inputs[0])) is not None and part.node:
            places = np.asarray(node.inputs[1].value) - part.node.attrs["ranks"][0]
            return node.op(part, constant(places), **node.attrs)
        return None

    return graph.rewrite(rule)


def _is(node: Node | None, name: str) -> bool:
    return node is not None and node.op.name == name


def _order_in(x: Tensor, depth: int = 8) -> Tensor | None:
    """The operand through which `x` follows a sort, element for element or as a slice."""
    if not (node := x.node) or not depth:
        return None
    operands = [y for y in node.inputs if y.rank]
    is_plain = _is(node, "slice") or (node.op.kind is Kind.MAP and len(operands) == 1)
    if not is_plain and not _is_along_axis(node):
        return None
    source = operands[-1]
    is_order = _is(source.node, "argsort") or _order_in(source, depth - 1) is not None
    return source if is_order else None


def _is_along_axis(node: Node) -> bool:
    if not _is(node, "gather") or len(node.inputs) != 2:
        return False
    (x, index), sources = node.inputs, node.attrs["sources"]
    axis = sources.index(None)
    return (
        sources == indexing.along_axis(x.rank, axis)
        and index.shape == node.output.shape
        and replace_at(x.shape, axis, 0) == replace_at(index.shape, axis, 0)
    )


def _sliced_early(part: Tensor) -> Tensor:
    """The same slice, taken of the sort itself."""
    if not part.node or not _is(part.node, "slice"):
        return part
    [whole], starts, steps = part.node.inputs, part.node.attrs["starts"], part.node.attrs["steps"]
    if not (node := whole.node) or (source := _order_in(whole)) is None:
        return part
    if _is(node, "slice"):
        outer = node.attrs["starts"], node.attrs["steps"]
        starts = [a + step * b for a, step, b in zip(*outer, starts, strict=True)]
        steps = [a * b for a, b in zip(outer[1], steps, strict=True)]
    early = _sliced_early(views.strided_slice(source, starts, steps, part.shape))
    if _is(node, "slice"):
        return early
    if node.op.kind is Kind.MAP:
        return node.op(*(early if x is source else x for x in node.inputs), **node.attrs)
    x, sources = node.inputs[0], node.attrs["sources"]
    axis = sources.index(None)
    steps = [1 if n == axis else step for n, step in enumerate(steps)]
    x = views.strided_slice(
        x, replace_at(starts, axis, 0), steps, replace_at(part.shape, axis, x.shape[axis])
    )
    return indexing.gather(x, [early], sources, part.shape, node.attrs["clamp"])


def _takes_values(reader: Node) -> bool:
    if not _is_along_axis(reader) or not _is(sort := reader.inputs[1].node, "argsort"):
        return False
    assert sort
    is_same_axis = reader.attrs["sources"].index(None) == sort.attrs["axis"]
    return is_same_axis and reader.inputs[0] is sort.inputs[0]


def _end_read(sort: Node, readers: Sequence[Node]) -> tuple[Tensor, bool] | None:
    """The positions that slices read, if all lie near one end, and whether that is the last."""
    [x], axis = sort.inputs, sort.attrs["axis"]
    if not all(_is(node, "slice") for node in readers):
        return None
    length, reaches = x.shape[axis], []
    for node in readers:
        start, step, count = (node.attrs[name][axis] for name in ("starts", "steps", "shape"))
        low, high = (start, start + step * (count - 1))[:: 1 if step > 0 else -1]
        reaches.append((high + 1, length - low))

    def likely(size: Size) -> int:
        sizes = dict.fromkeys(symbols_of(size), 1) | dict.fromkeys(symbols_of(length), _LONG)
        return evaluate(size, sizes)

    for falling in (False, True):
        kept: Size = 0
        for reach in reaches:
            kept = maximum(kept, reach[falling])
        if 0 < _WORTH_SELECTING * likely(kept) <= likely(length):
            # Of equal elements, a rising order ends with the last.
            source = views.flip(x, axis) if falling else x
            found = leading(source, axis=axis, kept=minimum(kept, length), falling=falling)
            return (length - 1 - views.flip(found, axis) if falling else found), falling
    return None


def _slice_of_end(node: Node, end: Tensor, is_last: bool) -> Tensor:
    skipped = (is_last * (a - b) for a, b in zip(node.inputs[0].shape, end.shape, strict=True))
    starts = [start - skip for start, skip in zip(node.attrs["starts"], skipped, strict=True)]
    return views.strided_slice(end, starts, node.attrs["steps"], node.attrs["shape"])
