"""Products of 16-bit floats that were widened first, as products that only sum in float32.

The values are the same, and a GPU can then use its tensor cores. This runs before constant
folding, which would widen the weights for good.
"""

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import PRIMITIVES, Kind, Node, Tensor
from tensorweld.ops import maps
from tensorweld.passes.runner import Pass, graph_pass

_CAST = PRIMITIVES["cast"]


def _is_rearranged(node: Node) -> bool:
    return node.op.name in ("reshape", "transpose", "slice", "broadcast")


def _narrow(x: Tensor) -> Tensor | None:
    """The 16-bit tensor that has the values of `x`, if that is only a widened one."""
    path = []
    while x.node and _is_rearranged(x.node):
        path.append(x.node)
        [x] = x.node.inputs
    if not x.node or x.op is not _CAST or x.dtype is not DType.FLOAT32:
        return None
    [x] = x.node.inputs
    if x.dtype.widened is x.dtype:
        return None
    for view in reversed(path):
        x = view.op(x, **view.attrs)
    return x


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


def narrow_products(exact: bool) -> Pass:
    """Unless `exact`, attention whose values and result have 16 bits rounds its weights too."""

    @graph_pass
    def half_products(graph: Graph) -> Graph:
        products = [node for node in graph.nodes if node.op.kind is Kind.CONTRACT]
        # A rewrite sees copies of the nodes, in the same order.
        results = iter([_only_rounded_to(graph, node.output) for node in products])

        def rewrite(node: Node) -> Tensor | None:
            if node.op.kind is not Kind.CONTRACT:
                return None
            result, (left, right) = next(results), map(_narrow, node.inputs)
            if right is None:
                return None
            if result is right.dtype and not exact and _is_softmax(node.inputs[0]):
                left = maps.cast(node.inputs[0], right.dtype)
            if left is None or left.dtype is not right.dtype:
                return None
            return node.op(left, right, **{**node.attrs, "dtype": DType.FLOAT32})

        return graph.rewrite(rewrite) if products else graph

    return half_products
