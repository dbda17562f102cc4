"""Work that is the same in every trip, done once before the loop."""

from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping_with
from tensorweld.ops.bodies import Loop, Scope, drafted, loop_of, symbols_defined, symbols_used
from tensorweld.passes.loops.facts import Facts, can_fail

_CHEAP = 4
"""Instructions that cost less than loading their result would."""


def hoisted(node: Node, facts: Facts) -> Node:
    loop = Loop.of(node)
    roots = _worth_hoisting(loop, facts) if loop.keeps_shapes else []
    if not roots:
        return node
    outside = dict(zip(loop.constants, loop.captured, strict=True))
    Scope().copy(nodes_behind(root.output for root in roots), outside)
    parameters = [Tensor(x.type) for x in (loop.number, *loop.before)]

    def build(scope: Scope) -> list[Tensor]:
        new = dict(zip(loop.body.inputs, (*parameters, *loop.captured), strict=True))
        new.update((root.output, outside[root.output]) for root in roots)
        scope.copy([inner for inner in loop.body.nodes if inner not in roots], new)
        scope.adopt(loop.body, new)
        return [new.get(x, x) for x in loop.body.outputs]

    with stamping_with(node.provenance):
        body = drafted(parameters, build)
        result = loop_of(loop.trips, loop.going, loop.initial, body, node.attrs["shapes"])[0].node
    assert result
    return result


def _worth_hoisting(loop: Loop, facts: Facts) -> list[Node]:
    inner = {name for node in loop.body.nodes for name in symbols_defined(node)}
    # Without a check that the body makes, its shapes may not fit.
    if not all(facts.implies(x) for x in loop.body.checks if inner.isdisjoint(x.symbols)):
        return []
    runs, fixed, roots = facts.surely_runs(loop), set(loop.constants), []
    for node in loop.body.nodes:
        if node.op.kind in (Kind.HOST, Kind.REGION) or can_fail(node):
            continue
        if not all(x in fixed or x.value is not None for x in node.inputs):
            continue
        if not inner.isdisjoint(symbols_used(node)):
            continue
        elements = facts.likely(node.output.size)
        grows = elements > max((facts.likely(x.size) for x in node.inputs), default=0)
        is_heavy = node.op.kind is Kind.CONTRACT or node.op.name == "argsort"
        if not runs and (is_heavy or not facts.is_harmless(node)):
            continue
        fixed.add(node.output)
        is_stage = node.op.kind not in (Kind.MAP, Kind.VIEW, Kind.GATHER)
        if is_heavy or ((is_stage or node.op.cost > _CHEAP) and not grows):
            roots.append(node)
    return [node for node in roots if any(x.value is None for x in node.inputs)]
