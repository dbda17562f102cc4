"""Products that are an arm of a `where`, and are computed only for the rows that take it."""

from collections.abc import Mapping
from dataclasses import replace

from tensorweld.fusion.borders import Borders
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Apply, Body, Contract, Index, guard, load_broadcast, lookup
from tensorweld.ir.node import PRIMITIVES, Node, Tensor
from tensorweld.ops import maps


def lazy_arms(borders: Borders) -> dict[Tensor, Node]:
    """Each such product, with its `where`. The condition must be known first, for whole matrices.

    With a choice for each row, the runs could be too short to repay reading the weights.
    """
    arms: dict[Tensor, Node] = {}
    known = set(borders.graph.inputs)
    for node in borders.graph.nodes:
        known.update(node.outputs)
        if (
            node.op.name != "matmul"
            or node.inputs[1].value is None
            or node.output in borders.pinned
        ):
            continue
        match borders.graph.readers[node.output]:
            case [Node(op=maps.where, inputs=(condition, arm, other)) as choice] if (
                arm is not other
                and arm is node.output
                and arm.shape == choice.output.shape
                and condition in known
                and set(condition.shape[-2:]) <= {1}
            ):
                arms[arm] = choice
    return arms


def lower_lazily(node: Node, index: Index, body: Body, arms: Mapping[Tensor, Node]) -> Body:
    """A node's element, changed so that a lazy arm is written and read only where it is taken."""
    if isinstance(body, Contract) and (choice := arms.get(node.output)):
        return replace(body, needed=load_broadcast(choice.inputs[0], index))
    if isinstance(body, Apply) and node.op is maps.where and node.inputs[1] in arms:
        condition, arm, other = body.operands
        taken = lookup(Apply(PRIMITIVES["cast"], (condition,), DType.INT32), 2, clamp=True)
        return guard([taken - 1], arm, other)
    return body
