"""The values of a loop's body for all trips at once, with the trips as a first axis."""

from collections.abc import Callable, Sequence

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor, as_tensor
from tensorweld.ir.provenance import PROVENANCE, stamping_with
from tensorweld.ir.size import Atom, Min, Shape, Size, Symbol, atoms_of, split_linear, terms_of
from tensorweld.ops import indexing, maps, math, views
from tensorweld.ops.bodies import symbols_used
from tensorweld.ops.einsum import einsum
from tensorweld.ops.shapes import replace_at
from tensorweld.passes.loops.accumulation import summed
from tensorweld.passes.loops.dependence import Sequential
from tensorweld.passes.loops.facts import Facts, Part, can_fail


class Batch:
    def __init__(self, counter: Symbol, trips: Size, facts: Facts) -> None:
        """`facts` hold outside the loop."""
        self.counter, self.trips, self.facts = counter, trips, facts
        self.runs = facts.holds(trips - 1)
        self.shared: dict[Tensor, Tensor] = {}
        """The values that are the same in every trip."""
        self.stacked: dict[Tensor, Tensor] = {}

    def compute(self, x: Tensor) -> None:
        for node in nodes_behind([x], stop=self.shared | self.stacked):
            self.add(node)

    def each(self, x: Tensor) -> Tensor:
        """`x` in each trip."""
        if x in self.stacked:
            return self.stacked[x]
        return views.broadcast_to(self.shared.get(x, x), (self.trips, *x.shape))

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x`, to be broadcast against the trips and `rank` more axes."""
        if x not in self.stacked:
            return self.shared.get(x, x)
        return views.reshape(self.stacked[x], (self.trips, *(1,) * (rank - x.rank), *x.shape))

    def add(self, node: Node) -> None:
        if any(self.counter in atoms_of(size) for size in node.output.shape):
            raise Sequential("its sizes differ from trip to trip")
        varies = self.counter.name in symbols_used(node)
        varies |= any(x in self.stacked for x in node.inputs)
        if not self.runs:  # What all trips share would be computed even if there are none.
            varies |= can_fail(node) or node.op.name in ("gather", "scatter")
            fits = all(map(self.facts.holds, node.output.shape))
            if not (fits if varies else self.facts.is_harmless(node)):
                raise Sequential("what it reads may not be there when it makes no trip")
        if not varies:
            inputs = [self.shared.get(x, x) for x in node.inputs]
            self.shared[node.output] = node.with_inputs(inputs).output
            return
        rule = _RULES.get(node.op.name, _map if node.op.kind is Kind.MAP else None)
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
                return views.iota(self.trips, axes_after)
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
        return Part(starts, steps, replace_at(part.counts, axis, count * self.trips)), axis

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

    def addressed(
        self, node: Node, indices: Sequence[Tensor], rank: int
    ) -> tuple[list[Tensor], indexing.Sources]:
        sources = tuple(None if axis is None else axis + 1 for axis in node.attrs["sources"])
        return [self.aligned(x, rank) for x in indices], sources


def _map(batch: Batch, node: Node) -> Tensor:
    return node.op(*(batch.aligned(x, node.output.rank) for x in node.inputs), **node.attrs)


def _check(batch: Batch, node: Node) -> Tensor:
    x, holds = node.inputs
    return node.op(batch.each(x), batch.aligned(holds, x.rank), **node.attrs)


def _along_axis(batch: Batch, node: Node) -> Tensor:
    return node.op(*map(batch.each, node.inputs), axis=node.attrs["axis"] + 1)


def _reduction(batch: Batch, node: Node) -> Tensor:
    x, axes = batch.each(node.inputs[0]), tuple(axis + 1 for axis in node.attrs["axes"])
    result = summed(x, axes) if node.op.name == "sum" else node.op(x, axes=axes, keepdims=False)
    return views.reshape(result, (batch.trips, *node.output.shape))


def _matmul(batch: Batch, node: Node) -> Tensor:
    left, right = node.inputs
    if node.output.rank > 2 or node.attrs.get("dtype") or batch.trips == 1:
        return _map(batch, node)
    a, b = ("t" if x in batch.stacked else "" for x in node.inputs)
    return einsum(f"{a}ik,{b}kj->tij", batch.aligned(left, 2), batch.aligned(right, 2))


def _slice(batch: Batch, node: Node) -> Tensor:
    [x], part = node.inputs, Part.of(node)
    shape = (batch.trips, *part.counts)
    if x not in batch.stacked and (found := batch.block(part)):
        block, axis = found
        apart = replace_at(part.counts, axis, batch.trips, part.counts[axis])
        return views.move_axis(views.reshape(block.read(batch.aligned(x, 0)), apart), axis, 0)
    if not part.varies_with(batch.counter):
        return views.strided_slice(batch.each(x), (0, *part.starts), (1, *part.steps), shape)
    own = [tuple(part.steps[n] * (n == axis) for n in range(x.rank)) for axis in range(x.rank)]
    return _restrided(batch, x, part, own, shape)


def _restride(batch: Batch, node: Node) -> Tensor:
    [x], starts, moves = node.inputs, node.attrs["starts"], node.attrs["moves"]
    corner = Part(starts, (1,) * x.rank, (1,) * x.rank)
    if not batch.moves(corner) or any(batch.counter in atoms_of(s) for m in moves for s in m):
        raise Sequential("it reads windows that do not move evenly")
    return _restrided(batch, x, corner, moves, (batch.trips, *node.output.shape))


def _restrided(batch: Batch, x: Tensor, part: Part, own: Sequence[Shape], shape: Shape) -> Tensor:
    """`own` are the moves along the axes that one trip reads."""
    source, is_stacked = batch.aligned(x, x.rank), x in batch.stacked
    if not (found := batch.moves(part)):
        indices, sources = batch.indices(part, x.shape)
        return indexing.gather(source, indices, (0,) * is_stacked + sources, shape, clamp=True)
    starts, moves = found[0], (found[1], *own)
    if is_stacked:
        starts, moves = (0, *starts), tuple((int(not n), *move) for n, move in enumerate(moves))
    return views.restride(source, starts=starts, moves=moves, shape=shape)


def _place(batch: Batch, node: Node) -> Tensor:
    if (part := Part.of(node)).varies_with(batch.counter):
        raise Sequential("it writes to a different part of a temporary array in each trip")
    base, value = map(batch.each, node.inputs)
    return views.place(base, value, (0, *part.starts), (1, *part.steps))


def _gather(batch: Batch, node: Node) -> Tensor:
    x, *indices = node.inputs
    indices, sources = batch.addressed(node, indices, node.output.rank)
    sources, shape = (0,) * (x in batch.stacked) + sources, (batch.trips, *node.output.shape)
    return indexing.gather(batch.aligned(x, x.rank), indices, sources, shape, node.attrs["clamp"])


def _scatter(batch: Batch, node: Node) -> Tensor:
    base, updates, *indices = node.inputs
    indices, sources = batch.addressed(node, indices, updates.rank)
    attrs = {**node.attrs, "sources": (0, *sources)}
    return node.op(batch.each(base), batch.each(updates), *indices, **attrs)


_RULES: dict[str, Callable[[Batch, Node], Tensor]] = {
    "size": lambda batch, node: batch.values(node.attrs["size"]),
    "reshape": lambda batch, node: views.reshape(
        batch.each(node.inputs[0]), (batch.trips, *node.output.shape)
    ),
    "broadcast": lambda batch, node: views.broadcast_to(
        batch.aligned(node.inputs[0], node.output.rank), (batch.trips, *node.output.shape)
    ),
    "transpose": lambda batch, node: views.transpose(
        batch.each(node.inputs[0]), (0, *(axis + 1 for axis in node.attrs["order"]))
    ),
    "slice": _slice,
    "restride": _restride,
    "place": _place,
    "gather": _gather,
    "scatter": _scatter,
    "check": _check,
    "matmul": _matmul,
    **dict.fromkeys(("sum", "prod", "max", "min"), _reduction),
    **dict.fromkeys(
        ("concat", "cumsum", "cumprod", "cummax", "recurrence", "argsort"), _along_axis
    ),
}
