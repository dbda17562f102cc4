"""The values of a loop's body for all trips at once, with the trips as a first axis."""

from collections.abc import Callable, Sequence

from tensorweld.autodiff.batching import Batch, rule_for
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import Node, Tensor, as_tensor
from tensorweld.ir.provenance import PROVENANCE, stamping_with
from tensorweld.ir.size import Atom, Min, Shape, Size, Symbol, atoms_of, split_linear, terms_of
from tensorweld.ops import indexing, maps, math, views
from tensorweld.ops.bodies import symbols_used
from tensorweld.ops.shapes import replace_at
from tensorweld.passes.loops.accumulation import summed
from tensorweld.passes.loops.dependence import Sequential
from tensorweld.passes.loops.facts import Facts, Part, can_fail


class Trips(Batch):
    def __init__(self, counter: Symbol, trips: Size, facts: Facts) -> None:
        """`facts` hold outside the loop."""
        super().__init__(trips)
        self.counter, self.facts = counter, facts
        self.runs = facts.holds(trips - 1)

    def compute(self, x: Tensor) -> None:
        for node in nodes_behind([x], stop=self.shared | self.stacked):
            self.add(node)

    def add(self, node: Node) -> None:
        if any(self.counter in atoms_of(size) for size in node.output.shape):
            raise Sequential("its sizes differ from trip to trip")
        counts = self.counter.name in symbols_used(node)
        varies = counts or any(x in self.stacked for x in node.inputs)
        if not self.runs:  # What all trips share would be computed even if there are none.
            varies |= can_fail(node) or node.op.name in ("gather", "scatter")
            fits = all(map(self.facts.holds, node.output.shape))
            if not (fits if varies else self.facts.is_harmless(node)):
                raise Sequential("what it reads may not be there when it makes no trip")
        if not varies:
            self.shared[node.output] = node.with_inputs(list(map(self.get, node.inputs))).output
            return
        rule = _RULES.get(node.op.name, None if counts else rule_for(node))
        if rule is None:
            raise Sequential(f"{node.op.name} cannot be done for all trips at once")
        with stamping_with(node.provenance._replace(made_by=PROVENANCE.get().made_by)):
            self.stacked[node.output] = rule(self, node)

    def values(self, size: Size, axes_after: int = 0) -> Tensor:
        """A size in each trip, as int64."""
        if self.counter not in atoms_of(size):
            return as_tensor(size, DType.INT64)

        def of_atom(atom: Atom) -> Tensor:
            if atom == self.counter:
                return views.iota(self.size, axes_after)
            if self.counter not in atoms_of(atom.size):
                return as_tensor(atom.size, DType.INT64)
            a, b = (self.values(operand, axes_after) for operand in atom.operands)
            if isinstance(atom, Min):
                return maps.minimum(a, b)
            return math.floor_divide(a, maps.maximum(b, 1))

        total = as_tensor(0, DType.INT64)
        for monomial, coefficient in terms_of(size).items():
            term = as_tensor(coefficient, DType.INT64)
            for atom in monomial:
                term = term * of_atom(atom)
            total = total + term
        return total

    def moves(self, part: Part) -> tuple[Shape, Shape] | None:
        """Where a part starts in the first trip and how far each moves it, if always as far."""
        pairs = [split_linear(start, self.counter) for start in part.starts]
        if any(self.counter in atoms_of(size) for pair in pairs for size in pair):
            return None
        return tuple(first for _, first in pairs), tuple(move for move, _ in pairs)

    def block(self, part: Part) -> tuple[Part, int] | None:
        """The parts of all trips as one, and the axis along which they lie in it."""
        starts, moves = self.moves(part) or ((), ())
        moving = [axis for axis, move in enumerate(moves) if move != 0]
        if len(moving) != 1:
            return None
        [axis] = moving
        move, step, count = moves[axis], part.steps[axis], part.counts[axis]
        if count == 1 and isinstance(move, int):
            step = move
        elif move != step * count:
            return None
        steps = (*part.steps[:axis], step, *part.steps[axis + 1 :])
        return Part(starts, steps, replace_at(part.counts, axis, count * self.size)), axis

    def indices(self, part: Part, shape: Shape) -> tuple[list[Tensor], indexing.Sources]:
        """A part of a tensor of `shape` in each trip, as a gather or a scatter addresses it."""
        indices, sources, rank = [], [], len(shape)
        for axis, (start, step, count) in enumerate(zip(*part, strict=True)):
            is_whole = (start, step, count) == (0, 1, shape[axis])
            sources.append(1 + axis if is_whole else None)
            if not is_whole:
                offsets = 0 if count == 1 else views.iota(count, rank - 1 - axis) * step
                indices.append(self.values(start, rank) + offsets)
        return indices, tuple(sources)


def _sum(batch: Trips, node: Node) -> Tensor:
    result = summed(batch.each(node.inputs[0]), tuple(axis + 1 for axis in node.attrs["axes"]))
    return views.reshape(result, (batch.size, *node.output.shape))


def _slice(batch: Trips, node: Node) -> Tensor:
    [x], part = node.inputs, Part.of(node)
    shape = (batch.size, *part.counts)
    if x not in batch.stacked and (found := batch.block(part)):
        block, axis = found
        apart = replace_at(part.counts, axis, batch.size, part.counts[axis])
        return views.move_axis(views.reshape(block.read(batch.aligned(x, 0)), apart), axis, 0)
    if not part.varies_with(batch.counter):
        return views.strided_slice(batch.each(x), (0, *part.starts), (1, *part.steps), shape)
    own = [tuple(part.steps[n] * (n == axis) for n in range(x.rank)) for axis in range(x.rank)]
    return _restrided(batch, x, part, own, shape)


def _restride(batch: Trips, node: Node) -> Tensor:
    [x], starts, moves = node.inputs, node.attrs["starts"], node.attrs["moves"]
    corner = Part(starts, (1,) * x.rank, (1,) * x.rank)
    if not batch.moves(corner) or any(batch.counter in atoms_of(s) for m in moves for s in m):
        raise Sequential("it reads windows that do not move evenly")
    return _restrided(batch, x, corner, moves, (batch.size, *node.output.shape))


def _restrided(batch: Trips, x: Tensor, part: Part, own: Sequence[Shape], shape: Shape) -> Tensor:
    """`own` are the moves along the axes that one trip reads."""
    source, is_stacked = batch.aligned(x, x.rank), x in batch.stacked
    if not (found := batch.moves(part)):
        indices, sources = batch.indices(part, x.shape)
        return indexing.gather(source, indices, (0,) * is_stacked + sources, shape, clamp=True)
    starts, moves = found[0], (found[1], *own)
    if is_stacked:
        starts, moves = (0, *starts), tuple((int(not n), *move) for n, move in enumerate(moves))
    return views.restride(source, starts=starts, moves=moves, shape=shape)


def _place(batch: Trips, node: Node) -> Tensor:
    if (part := Part.of(node)).varies_with(batch.counter):
        raise Sequential("it writes to a different part of a temporary array in each trip")
    base, value = map(batch.each, node.inputs)
    return views.place(base, value, (0, *part.starts), (1, *part.steps))


_RULES: dict[str, Callable[[Trips, Node], Tensor]] = {
    "size": lambda batch, node: batch.values(node.attrs["size"]),
    "slice": _slice,
    "restride": _restride,
    "place": _place,
    "sum": _sum,
}
"""For the primitives whose attributes may count trips, or that have a better form here."""
