"""Loops and branches without what they need not pass around.

State that never changes is captured instead, constants and sizes go inside, and unused state, rows
and captures go.
"""

from collections.abc import Collection, Iterable, Sequence

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ir.provenance import stamping_with
from tensorweld.ops import control, host
from tensorweld.ops.bodies import (
    Loop,
    Scope,
    bodies_of,
    branch_of,
    drafted,
    is_control,
    loop_of,
    symbols_defined,
    symbols_used,
)
from tensorweld.passes.loops.forwarding import assembled


def pruned(graph: Graph) -> Graph:
    scope = Scope()
    outputs = _copy_needed(graph, graph.inputs, range(len(graph.outputs)), scope)
    return assembled(graph, outputs, scope)


def _has_effects(node: Node) -> bool:
    """Must it run for the sake of its checks, even if nothing reads it?"""
    if not is_control(node):
        return node.op is not host.measure and not symbols_defined(node)
    return any(
        body.checks
        or any(x.node and _has_effects(x.node) for x in body.size_sources)
        or any(_has_effects(inner) for inner in body.nodes if is_control(inner))
        for body in bodies_of(node)
    )


def _is_regular(node: Node) -> bool:
    """Is it a loop or branch whose subgraphs can be applied to its operands as they are?"""
    if not is_control(node):
        return False
    skipped = 2 + node.attrs["carried"] if node.op is control.loop else 1
    types = [x.type for x in node.inputs[skipped:]]
    return all([x.type for x in body.inputs[skipped - 1 :]] == types for body in bodies_of(node))


def _live(graph: Graph, outputs: Iterable[int]) -> tuple[set[Tensor], dict[Node, set[int]]]:
    """The tensors that these outputs need, and the nodes, each with its results that are read."""
    live = {graph.outputs[n] for n in outputs}
    symbols = {name for check in graph.checks for name in check.symbols}
    sources, nodes = set(graph.size_sources), {}
    for node in reversed(graph.nodes):
        live.update(x for name, x in symbols_defined(node).items() if name in symbols)
        used = {n for n, x in enumerate(node.outputs) if x in live}
        is_listed = is_control(node) or not sources.isdisjoint(node.outputs)
        if used or (is_listed and _has_effects(node)):
            nodes[node] = used
            symbols |= symbols_used(node)
            live.update(_operands_needed(node, used) if _is_regular(node) else node.inputs)
    return live, nodes


def _state_needed(loop: Loop, used: Collection[int]) -> tuple[set[int], set[Tensor]]:
    """The results that must be computed for those `used`, and what they need in the body."""
    pairs = enumerate(zip(loop.initial, loop.before, loop.after, strict=True))
    needed = {*used, *(n for n, (x, y, z) in pairs if not x.type == y.type == z.type)}
    while True:
        live, _ = _live(loop.body, [0, *(1 + n for n in needed)])
        read = {n for n, x in enumerate(loop.before) if x in live}
        if read <= needed:
            return needed, live
        needed |= read


def _operands_needed(node: Node, used: Collection[int]) -> list[Tensor]:
    if node.op is control.branch:
        needed = [node.inputs[0]]
        for arm in bodies_of(node):
            live, _ = _live(arm, used)
            needed += [x for x, y in zip(node.inputs[1:], arm.inputs, strict=True) if y in live]
        return needed
    loop = Loop.of(node)
    results, live = _state_needed(loop, used)
    state = [x for n, x in enumerate(loop.initial) if n in results]
    captured = [x for x, y in zip(loop.captured, loop.constants, strict=True) if y in live]
    return [loop.trips, loop.going, *state, *captured]


def _copy_needed(
    graph: Graph, operands: Sequence[Tensor], outputs: Iterable[int], scope: Scope
) -> list[Tensor]:
    outputs = list(outputs)
    _, nodes = _live(graph, outputs)
    new = dict(zip(graph.inputs, operands, strict=True))
    sources = set(graph.size_sources)
    scope.checks += graph.checks
    for old, used in reversed(nodes.items()):
        node = old.with_inputs([new.get(x, x) for x in old.inputs])
        results = dict(enumerate(node.outputs))
        if _is_regular(old):
            with stamping_with(node.provenance):
                trim = _trimmed_loop if node.op is control.loop else _trimmed_branch
                results, kept = trim(node, used)
            if kept:
                scope.sources += symbols_defined(kept).values()
                if _has_effects(kept):
                    scope.sources.append(min(kept.outputs, key=lambda x: x.rank))
        else:
            scope.sources += symbols_defined(node).values()
            scope.sources += [results[n] for n, x in enumerate(old.outputs) if x in sources]
        new.update((old.outputs[n], x) for n, x in results.items())
    return [new.get(graph.outputs[n], graph.outputs[n]) for n in outputs]


def _brought_inside(x: Tensor) -> Tensor:
    """A copy of a size or of a filled tensor, which costs a subgraph less than an operand."""
    if not x.node or x.node.op.name not in ("size", "iota", "broadcast"):
        return x
    if any(y.scalar is None for y in x.node.inputs):
        return x
    return x.node.with_inputs(x.node.inputs).output


def _never_changes(initial: Tensor, before: Tensor, after: Tensor) -> bool:
    if after is before:
        return initial.type == before.type
    if initial.shape != after.shape:
        return False
    first, later = (
        x.node.inputs[0] if x.node and x.node.op.name == "broadcast" else x
        for x in (initial, after)
    )
    return first.scalar is not None and repr(first.scalar) == repr(later.scalar)


def _trimmed_loop(node: Node, used: set[int]) -> tuple[dict[int, Tensor], Node | None]:
    """Its results that are used, by position, and the loop that is left."""
    loop = Loop.of(node)
    needed, _ = _state_needed(loop, used)
    state = enumerate(zip(loop.initial, loop.before, loop.after, strict=True))
    results = {n: each[0] for n, each in state if _never_changes(*each)}
    kept = sorted(needed - results.keys())
    if not kept and not _has_effects(node):
        return results, None
    parameters = {n: Tensor(loop.before[n].type) for n in kept if n < len(loop.before)}
    number = Tensor(loop.number.type)
    handles = [] if kept else [constant(True)]  # A node is held by a result, so it needs one.

    def build(scope: Scope) -> list[Tensor]:
        state = [parameters.get(n) for n in range(len(loop.before))]
        given = [_brought_inside(x) for x in (*loop.initial, *loop.captured)]
        given[: len(state)] = [y if x is None else x for x, y in zip(state, given, strict=False)]
        outputs = [0, *(1 + n for n in kept)]
        return _copy_needed(loop.body, [number, *given], outputs, scope) + handles

    body = drafted([number, *parameters.values(), *(Tensor(x.type) for x in handles)], build)
    shapes = [node.attrs["shapes"][n] for n in kept] or [()]
    initial = [loop.initial[n] for n in parameters] + handles
    outputs = loop_of(loop.trips, loop.going, initial, body, shapes)
    return results | dict(zip(kept, outputs, strict=False)), outputs[0].node


def _trimmed_branch(node: Node, used: set[int]) -> tuple[dict[int, Tensor], Node | None]:
    condition, *operands = node.inputs
    arms = node.attrs["then"], node.attrs["otherwise"]
    given = [dict(zip(arm.inputs, operands, strict=True)) for arm in arms]
    results = {}
    for n in used:
        x, y = (outer.get(arm.outputs[n]) for outer, arm in zip(given, arms, strict=True))
        if x is not None and x is y and x.type == node.outputs[n].type:
            results[n] = x
    kept = sorted(used - results.keys())
    if not kept and not _has_effects(node):
        return results, None
    drafts = [
        drafted(
            [],
            lambda scope, arm=arm: (  # type: ignore[misc]
                _copy_needed(arm, [*map(_brought_inside, operands)], kept, scope)
                or [constant(True)]
            ),
        )
        for arm in arms
    ]
    outputs = branch_of(condition, drafts, [node.attrs["shapes"][n] for n in kept] or [()])
    return results | dict(zip(kept, outputs, strict=False)), outputs[0].node
