"""The pass that takes each loop and branch, innermost first, through the other modules here."""

from itertools import pairwise

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ops import control
from tensorweld.ops.bodies import SEQUENTIAL, Loop, Scope, is_control, size_of, symbols_defined
from tensorweld.passes.loops.branches import SCALAR_BUDGET, VECTOR_BUDGET, without_branches
from tensorweld.passes.loops.dependence import Sequential
from tensorweld.passes.loops.facts import Facts
from tensorweld.passes.loops.forwarding import rewritten, tidied
from tensorweld.passes.loops.hoisting import hoisted
from tensorweld.passes.loops.pruning import pruned
from tensorweld.passes.loops.splitting import pivotal_trip, trips_from
from tensorweld.passes.loops.vectorising import Footprint, vectorised
from tensorweld.passes.runner import FunctionPass


def simplify_loops(footprint: Footprint | None) -> FunctionPass:
    """Without a `footprint` to keep intermediates small, no loop becomes array operations."""

    def run(graph: Graph) -> Graph:
        if not any(map(is_control, graph.nodes)):
            return graph
        typical = {name: max(size, 1) for name, size in graph.typical.items()}
        return pruned(_Driver(footprint).graph(pruned(graph), Facts(typical), is_body=False))

    return FunctionPass("simplify_loops", run)


def _with(node: Node, *marks: str, **bodies: Graph) -> Node:
    provenance = node.provenance._replace(marks=node.provenance.marks.union(marks))
    types = [x.type for x in node.outputs]
    return Node(node.op, node.inputs, {**node.attrs, **bodies}, types, node.checks, provenance)


class _Driver:
    def __init__(self, footprint: Footprint | None) -> None:
        self.footprint = footprint

    def graph(self, graph: Graph, outer: Facts, is_body: bool = True) -> Graph:
        facts = outer.given(graph.checks)
        if is_body:
            graph = tidied(graph, facts)
        if any(map(is_control, graph.nodes)):
            graph = rewritten(graph, lambda node, scope: self.bodies(node, facts))
            graph = without_branches(pruned(graph), facts, SCALAR_BUDGET)
            graph = rewritten(graph, lambda node, scope: self.loop(node, facts, scope))
            graph = tidied(graph, facts) if is_body else graph
        return graph

    def bodies(self, node: Node, facts: Facts) -> list[Tensor] | None:
        if not is_control(node):
            return None
        if node.op is control.loop and facts.never_runs(Loop.of(node)):
            return None  # Anything could be proved inside it.
        inside = facts.inside(Loop.of(node)) if node.op is control.loop else facts
        graphs = {name: x for name, x in node.attrs.items() if isinstance(x, Graph)}
        return list(_with(node, **{k: self.graph(x, inside) for k, x in graphs.items()}).outputs)

    def loop(self, node: Node, facts: Facts, scope: Scope) -> list[Tensor] | None:
        if node.op is not control.loop:
            return None
        loop = Loop.of(node)
        if facts.never_runs(loop):
            is_plain = loop.keeps_shapes and not loop.rows and not symbols_defined(node)
            return list(loop.initial) if is_plain else None
        try:
            return self.at_once(node, facts, scope)
        except Sequential as reason:
            found = self.around_pivot(loop, facts, scope)
            return found or list(_with(hoisted(node, facts), f"{SEQUENTIAL}{reason}").outputs)

    def at_once(self, node: Node, facts: Facts, scope: Scope) -> list[Tensor]:
        if not self.footprint:
            raise Sequential("fusion is off")
        loop = Loop.of(node)
        inside = facts.inside(loop).given(loop.body.checks)
        body = without_branches(loop.body, inside, VECTOR_BUDGET)
        straight = node if body is loop.body else _with(node, body=tidied(body, inside))
        return vectorised(straight, facts, self.footprint, scope)

    def around_pivot(self, loop: Loop, facts: Facts, scope: Scope) -> list[Tensor] | None:
        pivot, trips = pivotal_trip(loop, facts), size_of(loop.trips)
        if pivot is None or trips is None:
            return None
        state, own = list(loop.initial), Scope()
        try:
            for first, end in pairwise((0, pivot, pivot + 1, trips)):
                node = trips_from(loop, state, first, end - first)[0].node
                assert node
                state = self.at_once(node, facts, own)
        except Sequential:
            return None
        scope.sources += own.sources
        scope.checks += own.checks
        return state
