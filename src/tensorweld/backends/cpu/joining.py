"""Stretches, and the loops, branches and measured sizes between them, as one stretch.

Their kernels go into one table with their slots renumbered, and instructions lead from one to the
next. Bodies were joined before the graph around them, so each level sees only its own.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensorweld.backends.cpu.convention import (
    FRAME_HEAD,
    Action,
    Instruction,
    NativeKernel,
    NativeStretch,
)
from tensorweld.backends.cpu.grid import Grid, sizes_of
from tensorweld.backends.cpu.products.constants import Dense, Recipe
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.ir.size import (
    Atom,
    Min,
    Size,
    Symbol,
    atoms_of,
    evaluate,
    maximum,
    product,
    split_linear,
    symbol,
    terms_of,
)
from tensorweld.ops import control, host
from tensorweld.plan.arena import plan_arena
from tensorweld.plan.backend import BATCH, Stretch
from tensorweld.plan.layout import HostWork, Part, Subplan

_NUMBER, _FLAG = TensorType(DType.INT64, ()), TensorType(DType.BOOL, ())
_NOMINAL_SIZES: dict[str, int] = defaultdict(lambda: 61)


class _NeedsPython(Exception):
    """There is a true host step, or a shape that is known only as the parts run."""


class _Word(NamedTuple):
    """The n-th of the frame's "border", "constants" or "sizes"."""

    section: str
    number: int


class _Place(NamedTuple):
    """In a buffer that stands for a bay of an inner stretch."""

    buffer: Tensor
    size: Size


_Slot: TypeAlias = _Word | _Place | Tensor
"""A tensor stands for a buffer in the arena."""


def join(
    parts: Sequence[Part],
    types: Sequence[TensorType],
    taken: Sequence[int],
    made: Sequence[int],
    checks: Sequence[Check],
    recipes: dict[Recipe, int],
) -> NativeStretch | None:
    """As `Backend.join`. Constant operands are added to `recipes`."""
    table = _Table(len(taken) + len(made), recipes)
    slots: dict[int, _Slot] = {n: _Word("border", at) for at, n in enumerate([*taken, *made])}
    nodes = [part.work.node for part in parts if isinstance(part.work, HostWork)]
    unknown = {name for node in nodes if node.op is host.measure for name in node.attrs["names"]}
    with contextlib.suppress(_NeedsPython):
        for work, reads, writes, _ in parts:
            table.begin_part(operands := [slots[n] for n in reads])
            slots |= {n: table.buffer(_bytes(types[n])) for n in writes if n not in slots}
            results = [slots[n] for n in writes]
            if isinstance(work, Stretch):
                table.splice(work.code, [*operands, *results])
            else:
                _add_host_work(table, work, operands, results)
                unknown -= set(work.node.attrs.get("names", ()))
                table.enforce(x for x in checks if unknown.isdisjoint(x.symbols))
                checks = [x for x in checks if not unknown.isdisjoint(x.symbols)]
        return table.finish([types[n] for n in made])
    return None


def batch_of_trips(work: HostWork, recipes: dict[Recipe, int]) -> Stretch | None:
    """As `Backend.repeat`."""
    if work.node.op is not control.loop:
        return None
    [body], carried = work.bodies, work.node.attrs["carried"]
    taken, results = [_NUMBER, _FLAG, *(x for _, x in body.layout.inputs)], _result_types(body)[1:]
    stacks = [TensorType(x.dtype, (symbol(BATCH), *x.shape)) for x in results[carried:]]
    made = [*results[:carried], *stacks]
    table = _Table(len(taken) + len(made), recipes)
    end, going, number, *others = (_Word("border", n) for n in range(len(taken) + len(made)))
    with contextlib.suppress(_NeedsPython):
        table.begin_part([])
        operands, homes = others[: -len(made) or None], others[len(taken) - 3 :]
        flag = _add_loop(table, body, carried, (end, going, number), operands, homes)
        if flag is not None:
            table.add(Action.COPY, going, flag, 1)
        return Stretch(table.finish(made), tuple(taken), tuple(made))
    return None


def _bytes(type: TensorType) -> Size:
    return product(type.shape) * type.dtype.itemsize


def _result_types(body: Subplan) -> list[TensorType]:
    types = [type for _, type in (*body.layout.inputs, *body.layout.outputs)]
    return [_FLAG if n is None else types[n] for n in body.results]


def _add_host_work(
    table: _Table, work: HostWork, taken: Sequence[_Slot], made: Sequence[_Slot]
) -> None:
    node, values, fresh = work.node, iter(taken), iter(made)
    if not work.bodies and node.op is not host.measure:
        raise _NeedsPython
    operands = [next(values) if x.value is None else table.constant(x) for x in node.inputs]
    homes = map(work.homes.get, range(len(node.outputs)))
    results = [next(fresh) if n is None else operands[n] for n in homes]
    if node.op is host.measure:
        for name, operand in zip(node.attrs["names"], operands, strict=True):
            table.measure(name, operand)
    elif node.op is control.branch:
        for arm in work.bodies:
            _require_types(arm, node.inputs[1:], [x.type for x in node.outputs], _result_types(arm))
        _add_branch(table, work.bodies, operands, results)
    else:
        [body], carried = work.bodies, node.attrs["carried"]
        _require_known_results(node, body, carried)
        table.add(Action.WRITE, number := table.buffer(8), 0)
        controls = operands[0], operands[1], number
        _add_loop(table, body, carried, controls, operands[2:], results)


def _require_types(
    body: Subplan, operands: Sequence[Tensor], *results: Sequence[TensorType]
) -> None:
    """Sizes that are spelled alike need no binding."""
    takes_them = [type for _, type in body.layout.inputs] == [x.type for x in operands]
    if not takes_them or any(x != results[0] for x in results):
        raise _NeedsPython


def _require_known_results(node: Node, body: Subplan, carried: int) -> None:
    trips, going, *operands = node.inputs
    results, stacks = _result_types(body)[1:], node.outputs[carried:]
    state = [x.type for x in operands[:carried]]
    rows = [TensorType(x.dtype, x.shape[1:]) for x in stacks]
    declared = [x.type for x in node.outputs[:carried]]
    _require_types(body, [trips, *operands], results, state + rows, declared + rows)
    if stacks:
        count = _size_in(trips)
        if count is None or not going.scalar or body.results[0] is not None:
            raise _NeedsPython
        if any(x.shape[0] not in (count, maximum(count, 0)) for x in stacks):
            raise _NeedsPython


def _size_in(x: Tensor) -> Size | None:
    if x.node and x.node.op.name == "copy":
        return _size_in(x.node.inputs[0])
    if x.node and x.node.op.name == "size":
        size: Size = x.node.attrs["size"]
        return size
    return None if x.scalar is None else int(x.scalar)


def _add_body(table: _Table, body: Subplan, border: Sequence[_Slot]) -> None:
    """`border` has its inputs and then its outputs."""
    layout = body.layout
    numbers = [*range(len(layout.inputs)), *(number for number, _ in layout.outputs)]
    slots = dict(zip(numbers, border, strict=True))
    table.enforce(layout.checks)
    for work, taken, made, _ in layout.parts:
        if len(layout.parts) > 1 or not isinstance(work, Stretch):
            raise _NeedsPython
        table.splice(work.code, [slots[n] for n in (*taken, *made)])


def _add_branch(
    table: _Table, arms: Sequence[Subplan], operands: Sequence[_Slot], results: Sequence[_Slot]
) -> None:
    def add_arm(arm: Subplan) -> None:
        made = [x for x, n in zip(results, arm.results, strict=True) if (n or 0) >= len(taken)]
        _add_body(table, arm, [*taken, *made])

    condition, *taken = operands
    flag = table.computed(Action.READ_FLAG, condition)
    for outcome, arm in zip((1, 0), arms, strict=True):
        with table.unless(Action.SKIP_IF_DIFFERENT, flag, outcome):
            add_arm(arm)


def _add_loop(
    table: _Table,
    body: Subplan,
    carried: int,
    controls: tuple[_Slot, _Slot, _Slot],
    operands: Sequence[_Slot],
    results: Sequence[_Slot],
) -> _Slot | None:
    """`controls` hold the trip to stop at, whether to start, and the number of the next trip.

    Gives the buffer in which trips say whether to go on, if they do.
    """
    (end, going, number), types = controls, _result_types(body)
    condition, *places = body.results
    state = _State(table, body, places[:carried], operands[:carried], results[:carried])
    rows = [table.computed(Action.ADD, stack, 0) for stack in results[carried:]]
    flag = None if condition is None else table.buffer(1)
    made = {**state.made, **dict(zip(places[carried:], rows, strict=True)), condition: flag}
    taken = [number, *state.current, *operands[carried:]]
    border = [*taken, *(made[len(taken) + n] for n in range(len(body.layout.outputs)))]

    trip, limit = table.computed(Action.READ, number), table.computed(Action.READ, end)
    table.add(Action.MULTIPLY, limit, limit, table.computed(Action.READ_FLAG, going))
    with table.unless(Action.SKIP_IF_LESS, limit, table.computed(Action.ADD, trip, 1)):
        start = len(table.entries)
        _add_body(table, body, [x for x in border if x is not None])
        state.advance()
        for row, type in zip(rows, types[1 + carried :], strict=True):
            table.add(Action.ADD, row, row, _bytes(type))
        table.add(Action.ADD, trip, trip, 1)
        table.add(Action.WRITE, number, trip)
        if flag is not None:
            table.add(Action.MULTIPLY, limit, limit, table.computed(Action.READ_FLAG, flag))
        table.add(Action.SKIP_IF_LESS, start - len(table.entries) - 1, trip, limit)
    state.settle()
    return flag


class _State:
    """A loop's state. What a trip cannot update in place goes into a spare buffer, and then
    addresses change hands. After the last trip, each result is brought to its own buffer."""

    def __init__(
        self,
        table: _Table,
        body: Subplan,
        places: Sequence[int | None],
        initial: Sequence[_Slot],
        results: Sequence[_Slot],
    ) -> None:
        self._table, self._results = table, results
        self._bytes = [_bytes(type) for _, type in body.layout.inputs[1 : 1 + len(places)]]
        # Positions count the state and then the spares. Each takes the address of its source.
        sources = {n: place - 1 for n, place in enumerate(places) if place and place <= len(places)}
        heirs = {source: n for n, source in sources.items()}
        self._homes, spares = list(results), dict[int | None, int]()
        for n in sorted(set(range(len(places))) - set(sources)):
            sources[n] = spares[places[n]] = len(self._homes)
            self._homes.append(table.buffer(self._bytes[n]))
            vacated = n
            while vacated in heirs:
                vacated = heirs[vacated]
            sources[sources[n]] = vacated
        self._rings = list(_rings(sources))
        if _can_fail(body):  # A kernel that fails writes made-up values, which no caller may get.
            for n in (n for ring in self._rings if max(ring) >= len(places) for n in ring):
                if n < len(places) and initial[n] == results[n] and isinstance(results[n], _Word):
                    self._homes[n] = table.buffer(self._bytes[n])
        for n, first in enumerate(initial):
            if first != self._homes[n]:
                table.add(Action.COPY, self._homes[n], first, self._bytes[n])
        self._addresses = list(self._homes)
        for n in itertools.chain(*self._rings):
            self._addresses[n] = table.computed(Action.ADD, self._homes[n], 0)
        self.current = self._addresses[: len(places)]
        self.made = {place: self._addresses[n] for place, n in spares.items()}

    def advance(self) -> None:
        for ring in self._rings:
            self._rotate(ring)

    def _rotate(self, ring: Sequence[int]) -> None:
        for n, source in itertools.pairwise(ring):
            self._table.add(Action.SWAP, self._addresses[n], self._addresses[source])

    def settle(self) -> None:
        table, addresses, count = self._table, self._addresses, len(self._results)
        for ring in self._rings:
            for n, other in itertools.combinations(sorted(ring), 2):
                if n < count:
                    with table.unless(Action.SKIP_IF_DIFFERENT, addresses[other], self._homes[n]):
                        move = Action.EXCHANGE if other < count else Action.COPY
                        table.add(move, addresses[other], addresses[n], self._bytes[n])
                        self._rotate([n, other])
        for result, home, nbytes in zip(self._results, self._homes, self._bytes, strict=False):
            if result != home:
                table.add(Action.COPY, result, home, nbytes)


def _rings(sources: dict[int, int]) -> Iterator[list[int]]:
    """The cycles of a permutation, without its fixed points."""
    while sources:
        ring = [next(iter(sources))]
        while (source := sources.pop(ring[-1])) != ring[0]:
            ring.append(source)
        if len(ring) > 1:
            yield ring


def _can_fail(body: Subplan) -> bool:
    works = (part.work for part in body.layout.parts)
    return any(isinstance(x, Stretch) and any(x.code.lookups) for x in works)


class _Table:
    """A stretch being put together. An instruction's operand is a slot or a size."""

    def __init__(self, border: int, recipes: dict[Recipe, int]) -> None:
        self._border, self._recipes = border, recipes
        self._constants: dict[int, int] = {}
        self._sizes: list[Size] = []
        self._grids: dict[Grid, int] = {}
        self._lookups: list[tuple[tuple[Size, str], ...]] = []
        self._buffers: dict[Tensor, Sequence[Size]] = {}
        self._uses: list[list[Tensor]] = []
        self._cells: dict[str, _Slot] = {}
        self.measured: dict[Atom, _Slot] = {}
        self.entries: list[tuple[NativeKernel | Instruction, Sequence[_Slot]]] = []
        """Each with the slots that its own numbers stand for."""

    def begin_part(self, slots: Iterable[_Slot]) -> None:
        self._uses.append([x for x in slots if isinstance(x, Tensor)])

    def buffer(self, *sizes: Size) -> Tensor:
        """As large as the largest of these. It lasts until the last part that lists it."""
        largest = max(sizes, key=_nominal)
        self._buffers[x := Tensor(TensorType(DType.UINT8, (largest,)))] = sizes
        self._uses[-1].append(x)
        return x

    def constant(self, x: Tensor) -> _Slot:
        recipe = Dense(x, tuple(range(x.rank)))
        return self._constant(self._recipes.setdefault(recipe, len(self._recipes)))

    def _constant(self, number: int) -> _Slot:
        return _Word("constants", self._constants.setdefault(number, len(self._constants)))

    def _word(self, size: Size) -> _Word:
        self._sizes.append(size)
        return _Word("sizes", len(self._sizes) - 1)

    def _slot(self, x: _Slot | Size) -> _Slot:
        """Of a size, Python works out all that no measured symbol enters, once for many calls."""
        if not isinstance(x, Size):
            return x
        outermost = {atom: None for m in terms_of(x) for atom in m}
        atom = next((atom for atom in outermost if self._varies(atom.size)), None)
        if atom is None:
            return self._word(x)
        if (value := self.measured.get(atom)) is None:
            action = Action.LEAST if isinstance(atom, Min) else Action.DIVIDE
            value = self.computed(action, *atom.operands)
        factor, rest = split_linear(x, atom)
        value = value if factor == 1 else self.computed(Action.MULTIPLY, value, factor)
        return value if rest == 0 else self.computed(Action.ADD, value, rest)

    def _varies(self, size: Size) -> bool:
        return any(atom in self.measured for atom in atoms_of(size))

    def add(self, action: Action, *operands: _Slot | Size, failure: Check | str = "") -> None:
        slots = list(map(self._slot, operands))
        instruction = Instruction(int(action), tuple(range(len(slots))), failure or None)
        self.entries.append((instruction, slots))

    def computed(self, action: Action, *operands: _Slot | Size) -> _Slot:
        self.add(action, result := self._word(0), *operands)
        return result

    @contextlib.contextmanager
    def unless(self, skip: Action, left: _Slot | Size, right: _Slot | Size) -> Iterator[None]:
        self.add(skip, distance := self._word(0), left, right)
        start = len(self.entries)
        yield
        self._sizes[distance.number] = len(self.entries) - start

    def _cell(self, name: str) -> _Slot:
        if name not in self._cells:
            self._cells[name] = self._word(0)
        return self._cells[name]

    def measure(self, name: str, source: _Slot) -> None:
        cell = self.measured[Symbol(name)] = self._cell(name)
        self.add(Action.READ, cell, source)
        with self.unless(Action.SKIP_IF_LESS, -1, cell):
            self.add(Action.FAIL, failure=name)

    def enforce(self, checks: Iterable[Check]) -> None:
        for check in checks:
            room = self._slot(check.right - check.left)
            for bounds in [(-1, room), (room, 1)][: 1 + check.equal]:
                with self.unless(Action.SKIP_IF_LESS, *bounds):
                    self.add(Action.FAIL, failure=check)

    def splice(self, code: NativeStretch, border: Sequence[_Slot]) -> None:
        slots: list[_Slot] = [_Word("head", n) for n in range(FRAME_HEAD)]
        slots += [*border, *map(self._constant, code.constants), *map(self._slot, code.sizes)]
        for bay in code.bays:
            slots += map(partial(_Place, self.buffer(*bay)), bay)
        for name, slot in code.measured:
            slots[slot] = self._cell(name)
        for x in code.kernels:
            if isinstance(x, NativeKernel):
                grid = self._grids.setdefault(code.grids[x.grid], len(self._grids))
                x = x._replace(step=x.step + len(self._lookups), grid=grid)
            self.entries.append((x, slots))
        self._lookups += code.lookups

    def finish(self, made: Sequence[TensorType]) -> NativeStretch:
        """Memory and tasks are laid out before the call, so no measured symbol may enter them."""
        fixed = [size for type in made for size in type.shape]
        fixed += itertools.chain(*self._buffers.values())
        fixed += (x for grid in self._grids for x in sizes_of(grid))
        if any(map(self._varies, fixed)):
            raise _NeedsPython
        arena = plan_arena(self._uses, _nominal)
        bays: list[dict[Size, None]] = [{} for _ in arena.bays]
        for x, bay in arena.bay_of.items():
            bays[bay].update(dict.fromkeys(self._buffers[x]))
        counts = 0, FRAME_HEAD, self._border, len(self._constants), len(self._sizes)
        sections = "head", "border", "constants", "sizes", "bays"
        starts = dict(zip(sections, itertools.accumulate(counts), strict=True))
        arena = arena._replace(bays=tuple(map(tuple, bays)))
        places = arena.places(starts["bays"])

        def number(x: _Slot) -> int:
            if isinstance(x, _Word):
                return starts[x.section] + x.number
            buffer, size = x if isinstance(x, _Place) else (x, x.nbytes)
            return places[arena.bay_of[buffer], size]

        def renumbered(
            x: NativeKernel | Instruction, slots: Sequence[_Slot]
        ) -> NativeKernel | Instruction:
            if isinstance(x, Instruction):
                return x._replace(slots=tuple(number(slots[n]) for n in x.slots))
            sweeps = ((name, tuple(number(slots[n]) for n in own)) for name, own in x.sweeps)
            return x._replace(sweeps=tuple(sweeps))

        return NativeStretch(
            tuple(self._constants),
            tuple(self._sizes),
            arena.bays,
            tuple(self._grids),
            tuple(itertools.starmap(renumbered, self.entries)),
            tuple(self._lookups),
            tuple((name, number(cell)) for name, cell in self._cells.items()),
        )


def _nominal(size: Size) -> int:
    return evaluate(size, _NOMINAL_SIZES)
