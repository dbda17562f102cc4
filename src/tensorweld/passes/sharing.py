"""Common subexpressions: equal nodes on equal operands are computed once."""

from collections.abc import Hashable

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.passes.runner import graph_pass

_LARGEST_COMPARED = 1 << 15
"""Constants up to this many bytes are compared by value."""
_MOST_COMPARED = 100


@graph_pass
def share_subexpressions(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def share(node: Node) -> tuple[Tensor, ...] | None:
        if node.op.kind is Kind.HOST:  # It may draw random numbers, or define a size.
            return None
        key = (node.op, tuple(map(_identity, node.inputs)), tuple(node.attrs.items()))
        first = seen.setdefault(key, node)
        if not (marks := node.provenance.marks) <= first.provenance.marks:
            # It now stands for both. It is this rewrite's own copy, so it can be changed.
            first.provenance = first.provenance._replace(marks=first.provenance.marks | marks)
        return first.outputs

    return graph.rewrite(share)


def alike(x: Tensor, y: Tensor) -> bool:
    """Are they the same short expression of the same tensors?"""
    pairs = [(x, y)]
    for a, b in pairs:
        if _identity(a) == _identity(b):
            continue
        if not (a.node and b.node) or a.node.op.kind in (Kind.HOST, Kind.REGION):
            return False
        forms = [(n.op, n.attrs, len(n.inputs)) for n in (a.node, b.node)]
        if forms[0] != forms[1] or len(pairs) > _MOST_COMPARED:
            return False
        pairs += zip(a.node.inputs, b.node.inputs, strict=True)
    return True


def _identity(x: Tensor) -> Hashable:
    if x.value is None or x.value.nbytes > _LARGEST_COMPARED:
        return x
    return x.type, x.value.tobytes()
