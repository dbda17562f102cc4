"""Branches that need not be: those whose condition is known, and those with cheap, safe arms."""

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import Size
from tensorweld.ops import checking, control, maps, views
from tensorweld.ops.bodies import Scope, symbols_defined
from tensorweld.passes.loops.facts import Facts, Part
from tensorweld.passes.loops.forwarding import made_by, rewritten

SCALAR_BUDGET = 24
"""Instructions in both arms that cost about as much as a jump that is sometimes mispredicted."""
VECTOR_BUDGET = 320
"""The same, if the loop around them then runs on vectors."""


def without_branches(graph: Graph, facts: Facts, budget: int) -> Graph:
    if not any(node.op is control.branch for node in graph.nodes):
        return graph

    def rule(node: Node, scope: Scope) -> list[Tensor] | None:
        if node.op is not control.branch:
            return None
        arms = [without_branches(node.attrs[name], facts, budget) for name in ("then", "otherwise")]
        types = [x.type for x in node.inputs[1:]]
        if any([x.type for x in arm.inputs] != types for arm in arms):
            return None
        if (known := node.inputs[0].scalar) is not None:
            return _inlined(node, arms[0 if known else 1], scope)
        return _selected(node, arms, facts, budget, scope)

    return rewritten(graph, rule)


def _inlined(node: Node, arm: Graph, scope: Scope) -> list[Tensor] | None:
    if symbols_defined(node) or [x.type for x in arm.outputs] != [x.type for x in node.outputs]:
        return None
    return scope.run(arm, node.inputs[1:])


def _writes_behind(x: Tensor) -> tuple[Tensor, list[Node]]:
    writes = []
    while write := made_by(x, "place"):
        writes.append(write)
        x = write.inputs[0]
    return x, writes


def _cost(node: Node) -> Size:
    """With a write counted as the choice that it becomes."""
    if node.op.name == "place":
        return 2 * node.inputs[1].size
    if node.op.kind is Kind.VIEW:
        return 0
    points = node.inputs[0].size if node.op.kind is Kind.REDUCE else node.output.size
    depth = node.inputs[0].shape[-1] if node.op.kind is Kind.CONTRACT else 1
    return points * depth * max(node.op.cost, 1)


def _selected(
    node: Node, arms: list[Graph], facts: Facts, budget: int, scope: Scope
) -> list[Tensor] | None:
    """Both arms in turn. Each writes back what was there unless it is the one that is taken."""
    nodes = [inner for arm in arms for inner in arm.nodes]
    if symbols_defined(node) or not all(facts.implies(x) for arm in arms for x in arm.checks):
        return None
    if not all(x.op is checking.check or facts.is_harmless(x) for x in nodes):
        return None
    cost = sum(map(_cost, nodes))
    written: dict[int, int] = {}  # The operand that each result is, but for some writes.
    guarded: set[Node] = set()
    for n, result in enumerate(node.outputs):
        if any(arm.outputs[n].type != result.type for arm in arms):
            return None
        chains = [_writes_behind(arm.outputs[n]) for arm in arms]
        roots = {
            arm.inputs.index(root) if root in arm.inputs else -1
            for arm, (root, _) in zip(arms, chains, strict=True)
        }
        if len(roots) == 1 and (root := roots.pop()) >= 0 and root not in written.values():
            written[n] = root
            guarded.update(write for _, writes in chains for write in writes)
        else:
            cost += result.size
    if not isinstance(cost, int) or cost > budget:
        return None

    condition, operands, results = views.reshape(node.inputs[0], ()), list(node.inputs[1:]), []
    for arm, taken in zip(arms, (condition, ~condition), strict=True):
        new = dict(zip(arm.inputs, operands, strict=True))
        for inner in arm.nodes:
            inputs = [new.get(x, x) for x in inner.inputs]
            if inner in guarded:
                inputs[1] = maps.where(taken, inputs[1], Part.of(inner).read(inputs[0]))
            elif inner.op is checking.check:
                inputs[1] = inputs[1] | ~taken
            new[inner.output] = inner.with_inputs(inputs).output
        scope.sources += [new[x] for x in arm.size_sources]
        results.append([new.get(x, x) for x in arm.outputs])
        for n, position in written.items():
            operands[position] = results[-1][n]
    pairs = enumerate(zip(*results, strict=True))
    return [y if n in written else maps.where(condition, x, y) for n, (x, y) in pairs]
