"""The pass that dissolves custom ops: into their neighbours if they have a role, else a region."""

from collections.abc import Iterable, Sequence

from tensorweld.fusion.fragments import FusionRole, fusion_role
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import Provenance
from tensorweld.ops.regions import enclose, region
from tensorweld.passes.runner import graph_pass


def role_mark(role: FusionRole) -> str:
    """The mark on each node that came out of an op with this role."""
    return f"role:{role.value}"


def op_mark(name: str) -> str:
    """The mark on each node that came out of the custom op of this name."""
    return f"op:{name}"


@graph_pass
def inline_fragments(graph: Graph) -> Graph:
    """Afterwards the graph holds only registered primitives, so it can be saved."""
    return graph.rewrite(_dissolve) if _has_custom_op(graph.nodes) else graph


def _has_custom_op(nodes: Iterable[Node]) -> bool:
    return any(
        node.op is not region or _has_custom_op(node.attrs["body"].nodes)
        for node in nodes
        if node.op.kind is Kind.REGION
    )


def _dissolve(node: Node) -> Sequence[Tensor] | None:
    if not _has_custom_op([node]):
        return None
    body = inline_fragments(node.attrs["body"])
    if node.op is region:
        return enclose(region, node.inputs, body, name=node.attrs["name"])
    role = fusion_role(node)
    marks = node.provenance.marks | {op_mark(node.op.name), *([role_mark(role)] if role else [])}

    def marked(inner: Node) -> Sequence[Tensor]:
        origin = inner.origin or node.origin
        provenance = Provenance(origin, inline_fragments.name, marks | inner.provenance.marks)
        types = [x.type for x in inner.outputs]
        return Node(inner.op, inner.inputs, inner.attrs, types, inner.checks, provenance).outputs

    body = body.rewrite(marked)
    if role:
        return body.inline(*node.inputs)
    return enclose(region, node.inputs, body, name=node.op.name)
