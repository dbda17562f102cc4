"""Which `place` nodes become loops over their part, and what must be computed before each."""

from __future__ import annotations

from collections.abc import Collection

from tensorweld.fusion.cost import SMALL_SHARE, SMALLEST_UPDATED, CostModel
from tensorweld.ir.element import Index, Load, Scatter, axes_over, positions
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ops import control

_WRITES = ("place", "scatter")


def lower_update(node: Node, index: Index) -> Scatter:
    base, part = node.inputs
    over = axes_over(part.shape, "r")
    ranges = zip(node.attrs["starts"], node.attrs["steps"], positions(over), strict=True)
    target = Load(base, tuple(start + step * i for start, step, i in ranges))
    return Scatter(
        Load(base, index), over, target, Load(part, positions(over)), None, is_distinct=True
    )


def is_small_write(node: Node | None, model: CostModel) -> bool:
    """If its result is stored, choosing between base and part at each element would be waste."""
    if not node or node.op.name != "place":
        return False
    whole, part = (model.typical(x.size) for x in node.inputs)
    return whole > model.machine.serial_points and part * SMALL_SHARE <= whole


def behind_views(x: Tensor) -> Tensor:
    while x.node and x.node.op.name in ("reshape", "transpose"):
        x = x.node.inputs[0]
    return x


def earlier_version(x: Tensor) -> Tensor | None:
    """The operand of which `x` is an updated copy, by a write, a loop or a branch."""
    if not (node := x.node):
        return None
    if node.op.name in _WRITES:
        return node.inputs[0]
    position, operands = node.outputs.index(x), list[Tensor]()
    if node.op is control.loop:
        operands += node.inputs[2 : 2 + node.attrs["carried"]][position : position + 1]
    elif node.op is control.branch:
        arms = sorted(control.subgraphs(node), key=lambda arm: arm.outputs[position].node is None)
        for arm in arms:  # One that writes has more to gain than one that only passes it on.
            if (first := first_version(arm.outputs[position])) in arm.inputs:
                operands.append(node.inputs[1 + arm.inputs.index(first)])
    return next((old for old in operands if old.type == x.type), None)


def overwritten_by(node: Node) -> list[Tensor]:
    return [old for old in map(earlier_version, node.outputs) if old is not None]


def _versions(x: Tensor) -> list[Tensor]:
    versions = [behind_views(x)]
    while (old := earlier_version(versions[-1])) is not None:
        versions.append(behind_views(old))
    return versions


def first_version(x: Tensor) -> Tensor:
    return _versions(x)[-1]


def writes_between(target: Tensor, result: Tensor, model: CostModel) -> list[Node]:
    """The writes to parts of an input that give its new value, if it is large enough to matter."""
    *later, first = _versions(result)
    if first is not target or model.typical(target.size) < SMALLEST_UPDATED:
        return []
    return [x.node for x in later if x.node]


def deadlines(graph: Graph, writes: Collection[Node]) -> dict[Node, int]:
    """For a node that may be inlined, the serial of the first write to memory that it reads."""
    limits = {behind_views(x): write.serial for write in writes for x in overwritten_by(write)}
    found: dict[Node, int] = {}
    for node in graph.nodes if writes else ():
        if node.op.kind in (Kind.MAP, Kind.VIEW, Kind.GATHER) and node not in writes:
            own = [limits[x] for x in node.inputs if limits.get(x, 0) > node.serial]
            if own:
                found[node] = limits[node.output] = min(own)
    return found
