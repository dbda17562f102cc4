"""Which loops and branches are better off with ordinary kernels for their bodies than as nests."""

from collections.abc import Iterable

from tensorweld.fusion.cost import LARGEST_NESTED_PRODUCT, LARGEST_NESTED_TRIP, CostModel
from tensorweld.ir.element import Contract, axes_over, extents, positions
from tensorweld.ir.node import Kind, Node
from tensorweld.ir.size import Size, product
from tensorweld.ops import control, host


def has_large_steady_trips(node: Node, model: CostModel) -> bool:
    """Kernels fuse and tile better than a nest's statements, but need sizes that stay the same."""
    bodies = control.subgraphs(node)
    if any(x.op is host.measure for body in bodies for x in body.nodes):
        return False
    return any(model.typical(_points(x)) > LARGEST_NESTED_TRIP for y in bodies for x in y.nodes)


def has_large_products(nodes: Iterable[Node], model: CostModel) -> bool:
    """A nest multiplies a row at a time, without packing or tiles in registers."""
    for node in nodes:
        if node.op.kind is Kind.CONTRACT and isinstance(body := _lowered(node), Contract):
            rows = model.typical(node.output.size // node.output.shape[body.column])
            if body.coded or (rows > 1 and model.typical(_points(node)) > LARGEST_NESTED_PRODUCT):
                return True
    return False


def _lowered(node: Node) -> object:
    assert node.op.lower
    return node.op.lower(positions(axes_over(node.output.shape, "i")), *node.inputs, **node.attrs)


def _points(node: Node) -> Size:
    if node.op.name in ("place", "scatter"):
        return node.inputs[1].size
    match node.op.kind:
        case Kind.HOST | Kind.VIEW:
            return 0
        case Kind.REGION:
            return sum(map(_points, node.attrs["body"].nodes))
        case Kind.CONTRACT | Kind.REDUCE:
            return node.output.size * product(extents(getattr(_lowered(node), "over", ())))
    return node.output.size
