"""Constant folding, with the reference interpreter."""

from collections.abc import Iterator
from typing import Any

from tensorweld.errors import InputError
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import run_node
from tensorweld.ir.node import Kind, Node, Tensor, constant
from tensorweld.ir.size import Poly
from tensorweld.limits import MOST_FOLDED_BYTES
from tensorweld.passes.runner import graph_pass

_ALWAYS_FOLDED = 4096
"""A larger result is folded only if it does not outgrow its operands, as a broadcast would."""
_MOST_PRODUCT_TERMS = 1 << 32


@graph_pass
def fold_constants(graph: Graph) -> Graph:
    return graph.rewrite(folded)


def folded(node: Node) -> Tensor | None:
    arrays = [x.value for x in node.inputs if x.value is not None]
    if len(arrays) != len(node.inputs) or node.op.kind in (Kind.HOST, Kind.REGION):
        return None
    size, attrs = node.output.size, _leaves(tuple(node.attrs.values()))
    if isinstance(size, Poly) or any(isinstance(x, Poly) for x in attrs):
        return None
    if node.op.name == "broadcast" and size > 1:
        return None
    if node.op.name == "dequantize" and size > _ALWAYS_FOLDED:  # Weights stay packed.
        return None
    if size > max(_ALWAYS_FOLDED, 2 * sum(array.size for array in arrays)):
        return None
    if size * node.output.dtype.itemsize > MOST_FOLDED_BYTES and size > max(x.size for x in arrays):
        return None
    if node.op.kind is Kind.CONTRACT and size * arrays[0].shape[-1] > _MOST_PRODUCT_TERMS:
        return None
    try:
        [result] = run_node(node, arrays, {})
    except InputError:  # A bad index fails a call that reaches it, not the compilation.
        return None
    return constant(result, name=next((x.name for x in node.inputs), ""))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
