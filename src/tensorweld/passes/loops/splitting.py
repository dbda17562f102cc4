"""Loops in which one trip writes an element that all of them read, as in Floyd and Warshall's.

The trips before that one are independent of each other, and so are those after it.
"""

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Node, Tensor, as_tensor
from tensorweld.ir.size import Size, Symbol, atoms_of, split_linear
from tensorweld.ops.bodies import Loop, Scope, drafted, loop_of, size_of
from tensorweld.passes.loops.dependence import writes_between
from tensorweld.passes.loops.facts import Facts, Part


def pivotal_trip(loop: Loop, facts: Facts) -> Size | None:
    counter, trips = loop.counter, size_of(loop.trips)
    if counter is None or trips is None or loop.can_end_early or loop.rows:
        return None
    for before, after in zip(loop.before, loop.after, strict=True):
        writes = writes_between(before, after) or []
        if len(writes) != 1 or writes[0].op.name != "place":
            continue
        written = Part.of(writes[0])
        for read in (Part.of(x) for x in loop.body.readers[before] if x.op.name == "slice"):
            if not read.varies_with(counter) and not facts.inside(loop).apart(read, written):
                for start, fixed, *counts in zip(
                    written.starts, read.starts, written.counts, read.counts, strict=True
                ):
                    step, offset = split_linear(start, counter)
                    if step == 1 and counts == [1, 1] and counter not in atoms_of(offset):
                        trip = fixed - offset
                        if facts.holds(trip) and facts.holds(trips - 1 - trip):
                            return trip
    return None


def trips_from(loop: Loop, state: list[Tensor], first: Size, count: Size) -> tuple[Tensor, ...]:
    """A loop that makes only these of the trips."""
    counter, counting, number = loop.counter, loop.counting, Tensor(loop.number.type)
    assert counter and counting
    own, parameters = Symbol(f"{counter.name} from {first}"), [Tensor(x.type) for x in state]

    def build(scope: Scope) -> list[Tensor]:
        source, trip = scope.measure(number, own.name), first + own.size
        operands = [as_tensor(trip, DType.INT64), *parameters, *loop.captured]

        def recounted(node: Node) -> Tensor | None:
            return source if node.attrs.get("names") == (counter.name,) else None

        return scope.run(loop.body, operands, recounted, {counter: trip})

    body = drafted([number, *parameters], build)
    return loop_of(count, None, state, body, (x.shape for x in state))
