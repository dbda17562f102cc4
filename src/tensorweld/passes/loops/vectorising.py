"""A loop whose trips are independent, or only accumulate, as operations on whole arrays."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from tensorweld.ir.checks import Check
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Size, Symbol, maximum
from tensorweld.ops import control, indexing, views
from tensorweld.ops.bodies import Loop, Scope, closed, drafted, size_of, symbols_defined
from tensorweld.passes.loops.accumulation import Accumulation, accumulated, accumulation
from tensorweld.passes.loops.batching import Trips
from tensorweld.passes.loops.dependence import (
    CARRIED,
    Sequential,
    Write,
    ordered_writes,
    writes_between,
)
from tensorweld.passes.loops.facts import Facts, Part

Footprint: TypeAlias = Callable[[Graph], int]
"""The most elements that one value of a graph has in memory, once the graph is fused."""

_ALWAYS_SMALL = 1 << 16
_MOST_GROWTH = 4
"""An intermediate may have so many times the elements of the loop's largest array."""
_OBSTACLES = {
    "loop": "it holds a sequential loop",
    "branch": "it holds a branch that is costly or can fail",
    "measure": "its sizes depend on data",
}


def vectorised(node: Node, facts: Facts, footprint: Footprint, scope: Scope) -> list[Tensor]:
    """The loop's results. Raises `Sequential` if they need a loop."""
    loop = Loop.of(node)
    trips = size_of(loop.trips)
    if loop.can_end_early:
        raise Sequential("its data decide when it ends")
    if trips is None:
        raise Sequential("its data decide how many trips it makes")
    if not loop.keeps_shapes or symbols_defined(node):
        raise Sequential("its shapes change")
    for inner in loop.body.nodes:
        if inner.op.kind in (Kind.HOST, Kind.REGION) and inner is not loop.counting:
            raise Sequential(_OBSTACLES.get(inner.op.name, f"it holds a {inner.op.name} step"))
    plan = _Plan(loop, trips, facts)
    draft = drafted([], plan.build)
    if [x.type for x in draft.outputs] != [x.type for x in node.outputs]:
        raise Sequential("its shapes change")
    _require_small(node, draft, facts, footprint)
    scope.sources += draft.size_sources
    scope.checks += draft.checks
    return list(draft.outputs)


def _require_small(node: Node, draft: control.Draft, facts: Facts, footprint: Footprint) -> None:
    own = [*node.inputs, *node.outputs, *(x for y in node.attrs["body"].nodes for x in y.inputs)]
    limit = max(_ALWAYS_SMALL, _MOST_GROWTH * max(facts.likely(x.size) for x in own))
    graph = closed(draft).tuned_for(facts.typical)
    if any(facts.likely(x.output.size) > limit for x in graph.nodes) and footprint(graph) > limit:
        raise Sequential("doing all trips at once would take much more memory")


class _Plan:
    def __init__(self, loop: Loop, trips: Size, facts: Facts) -> None:
        self.loop, self.counter = loop, loop.counter or Symbol("trip number")
        self.inside = facts.counting(self.counter, trips)
        self.batch = Trips(self.counter, trips if facts.holds(trips) else maximum(trips, 0), facts)
        self.checks = [self.outside(x) for x in loop.body.checks if not self.inside.implies(x)]
        self.writes: dict[Node, Write] = {}
        self.totals: dict[int, Accumulation] = {}
        self.overwritten: set[int] = set()
        body = loop.body
        for n, (before, after) in enumerate(zip(loop.before, loop.after, strict=True)):
            if (writes := writes_between(before, after)) is not None:
                found = ordered_writes(body, before, writes, self.counter, self.inside)
                if any(write.node in self.writes for write in found):
                    raise Sequential(CARRIED)
                self.writes.update((write.node, write) for write in found)
            elif not body.readers[before] and before not in body.outputs:
                self.overwritten.add(n)
            elif total := accumulation(body, before, after, None):
                self.totals[n] = total
            else:
                raise Sequential(CARRIED)

    def outside(self, check: Check) -> Check:
        """A check of the body, as one that is made whether or not the body runs."""
        if self.counter.name in check.symbols or (check.equal and not self.batch.runs):
            raise Sequential("its sizes are checked in each trip")
        if self.batch.runs:
            return check
        return replace(check, left=0, right=maximum(check.right - check.left, -self.batch.size))

    def build(self, scope: Scope) -> list[Tensor]:
        loop, batch = self.loop, self.batch
        operands = zip(loop.body.inputs[1:], (*loop.initial, *loop.captured), strict=True)
        batch.shared.update(operands)
        batch.stacked[loop.number] = views.iota(batch.size)
        joined = [*self.totals.values(), *(x.joins for x in self.writes.values() if x.joins)]
        skipped = {loop.counting, *(node for each in joined for node in each.spine)}
        for node in loop.body.nodes:
            if node in self.writes:
                with stamping(node.origin):
                    batch.shared[node.output] = self.write(self.writes[node])
            elif node not in skipped:
                batch.add(node)
        scope.checks += self.checks
        sources = (x for x in loop.body.size_sources if x.node is not loop.counting)
        scope.sources += [batch.aligned(x, x.rank) for x in sources]
        return [*map(self.final, range(len(loop.after))), *map(batch.each, loop.rows)]

    def terms(self, joins: Accumulation) -> Tensor:
        self.batch.compute(joins.term)
        return self.batch.each(joins.term)

    def final(self, n: int) -> Tensor:
        first, after, batch = self.loop.initial[n], self.loop.after[n], self.batch
        if total := self.totals.get(n):
            return accumulated(total.kind, first, self.terms(total))
        if n not in self.overwritten:
            return batch.shared[after]
        values, last = batch.each(after), batch.size - 1
        if not batch.runs:
            values, last = views.concat([views.expand_dims(first, 0), values], 0), batch.size
        return views.reshape(views.narrow(values, 0, last, 1), after.shape)

    def write(self, write: Write) -> Tensor:
        node, joins, batch = write.node, write.joins, self.batch
        base, value = batch.shared[node.inputs[0]], node.inputs[1]
        if node.op.name == "scatter":
            indices, sources = batch.addressed(node, value.rank)
            return node.op(base, batch.each(value), *indices, **{**node.attrs, "sources": sources})
        part = Part.of(node)
        if not part.varies_with(self.counter):
            if joins is None:  # There is at most one trip.
                raise Sequential("it makes too few trips")
            return part.write(base, accumulated(joins.kind, part.read(base), self.terms(joins)))
        if not joins and (found := batch.block(part)):
            block, axis = found
            values = views.move_axis(batch.each(value), 0, axis)
            return block.write(base, views.reshape(values, block.counts))
        if value.size != 1:  # A scatter would be slower than the loop.
            raise Sequential("the parts that it writes do not lie side by side")
        indices, sources = batch.indices(part, base.shape)
        values = self.terms(joins) if joins else batch.each(value)
        how: indexing.Combine = joins.kind if joins else "replace"  # type: ignore[assignment]
        return indexing.scatter(base, values, indices, sources, how, clamp=True)
