"""Products that read 16-bit floats as they are, where the graph widens them first.

Weights then stay at their size, and a unit for such products can take them. These passes run before
constant folding, which would widen the weights for good.
"""

from collections.abc import Callable, Collection

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import PRIMITIVES, Kind, Node, Tensor
from tensorweld.ops import maps
from tensorweld.passes.runner import Pass, graph_pass
from tensorweld.passes.sharing import share_subexpressions

HALF_MARKS = {DType.FLOAT16: "declared_float16", DType.BFLOAT16: "declared_bfloat16"}
"""For nodes that work in float32 on what their source declares as a 16-bit type."""

_CAST = PRIMITIVES["cast"]


def _declared(node: Node) -> DType | None:
    return next((half for half, mark in HALF_MARKS.items() if mark in node.provenance.marks), None)


def _is_rearranged(node: Node) -> bool:
    return node.op.name in ("reshape", "transpose", "slice", "broadcast")


def _only_moves(node: Node) -> bool:
    copies = node.op.name in ("gather", "concat", "window") and not node.attrs.get("fill")
    return copies or _is_rearranged(node)


def _before_views(x: Tensor, convert: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """Convert the tensor that `x` rearranges, and rearrange the result in the same way."""
    path = []
    while x.node and _is_rearranged(x.node):
        path.append(x.node)
        [x] = x.node.inputs
    if (result := convert(x)) is None:
        return None
    for view in reversed(path):
        result = view.op(result, **view.attrs)
    return result


def _unwidened(x: Tensor) -> Tensor | None:
    if not x.node or x.op is not _CAST or x.dtype is not DType.FLOAT32:
        return None
    [x] = x.node.inputs
    return None if x.dtype.widened is x.dtype else x


def _narrow(x: Tensor) -> Tensor | None:
    """The 16-bit tensor that has the values of `x`, if that is only a widened one."""
    return _before_views(x, _unwidened)


def _kept_as(node: Node) -> DType | None:
    """The 16-bit type of the weights that a matrix product or a gather reads, if they have one."""
    if node.op.name not in ("matmul", "gather"):
        return None
    x = node.inputs[node.op.name == "matmul"]
    while x.node and _is_rearranged(x.node):
        [x] = x.node.inputs
    weights = _unwidened(x)
    return None if weights is None or weights.value is None else weights.dtype


def _rounded(x: Tensor, half: DType) -> Tensor:
    """Rounded where it is computed, so that the views need no loop of their own."""
    result = _before_views(x, lambda source: maps.cast(source, half))
    assert result is not None
    return result


def _summed_in_float32(node: Node, operands: list[Tensor]) -> Tensor:
    return node.op(*operands, **{**node.attrs, "dtype": DType.FLOAT32})


def widen_late(rounded: Collection[DType], keeps_weights: bool) -> Pass:
    """Widen a declared 16-bit value after it is moved, or within the product that reads it.

    A product that is declared as one of `rounded` rounds its other operands too. With
    `keeps_weights`, 16-bit weights that the graph casts to float32 are widened late as well.
    """

    def half_of(node: Node) -> DType | None:
        return _declared(node) or (_kept_as(node) if keeps_weights else None)

    def rewrite(node: Node) -> Tensor | None:
        if node.op is _CAST and (maker := node.inputs[0].node):
            half = _declared(maker)
            return _rounded(node.inputs[0], half) if half is node.output.dtype else None
        half, is_product = half_of(node), node.op.kind is Kind.CONTRACT
        if not half or not (is_product or _only_moves(node)):
            return None
        if any(x.dtype.is_float and x.dtype is not DType.FLOAT32 for x in node.inputs):
            return None
        narrow = {x: y for x in node.inputs if (y := _narrow(x)) is not None and y.dtype is half}
        operands = [narrow.get(x, x) for x in node.inputs]
        if is_product and _declared(node) in rounded and node.output.dtype.is_float:
            return _summed_in_float32(node, [_rounded(x, half) for x in operands])
        if is_product:
            return _summed_in_float32(node, operands) if narrow else None
        if not narrow or any(x.dtype is DType.FLOAT32 for x in operands):
            return None
        return maps.widen(node.op(*operands, **node.attrs))

    @graph_pass
    def late_widening(graph: Graph) -> Graph:
        if not any(map(half_of, graph.nodes)):
            return graph
        # Folding would otherwise make a wide copy of a constant for each of its readers.
        return share_subexpressions(graph.rewrite(rewrite))

    return late_widening


def _is_softmax(x: Tensor) -> bool:
    return x.node is not None and x.op is maps.div and x.node.inputs[0].op is maps.exp


def _only_rounded_to(graph: Graph, x: Tensor) -> DType | None:
    """The dtype that `x` is cast to, if nothing else is done with it."""
    while x not in graph.outputs and len(readers := graph.readers[x]) == 1:
        [reader] = readers
        if not _is_rearranged(reader):
            return reader.output.dtype if reader.op is _CAST else None
        x = reader.output
    return None


def narrow_products(halves: Collection[DType], exact: bool) -> Pass:
    """Unless `exact`, attention whose values and result have 16 bits rounds its weights too."""

    @graph_pass
    def half_products(graph: Graph) -> Graph:
        if not any(x.dtype in halves for node in graph.nodes for x in node.inputs):
            return graph
        products = [node for node in graph.nodes if node.op.kind is Kind.CONTRACT]
        # A rewrite sees copies of the nodes, in the same order.
        results = iter([_only_rounded_to(graph, node.output) for node in products])

        def rewrite(node: Node) -> Tensor | None:
            if node.op.kind is not Kind.CONTRACT:
                return None
            result, (left, right) = next(results), map(_narrow, node.inputs)
            if right is None or right.dtype not in halves:
                return None
            if result is right.dtype and not exact and _is_softmax(node.inputs[0]):
                left = maps.cast(node.inputs[0], right.dtype)
            if left is None or left.dtype is not right.dtype:
                return None
            return _summed_in_float32(node, [left, right])

        return graph.rewrite(rewrite) if products else graph

    return half_products
