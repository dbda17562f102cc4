"""Element expressions as instructions, at one point of a loop nest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from tensorweld.backends.cpu import arithmetic, pixels
from tensorweld.backends.cpu.code import Code
from tensorweld.backends.cpu.program import FAULT, FAULT_EXTENT, FAULT_INDEX
from tensorweld.backends.cpu.shuffles import transposed, woven
from tensorweld.backends.cpu.storage import CACHE_LINE, LANE, SweepCode
from tensorweld.backends.cpu.values import Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Apply, Axis, Expr, Guard, Index, Literal, Load, Lookup, Position
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import (
    Atom,
    FloorDiv,
    Min,
    Size,
    Symbol,
    atoms_of,
    from_terms,
    provably_at_most,
    split_linear,
    substitute,
    terms_of,
)
from tensorweld.kernel.traverse import axes_in
from tensorweld.ops.shapes import replace_at

INT32, INT64 = DType.INT32, DType.INT64
_SMALL = 2**30
LONGEST_SHUFFLED_STRIDE = 4


class Strided(NamedTuple):
    """An index that is `first` in lane 0 and rises by `step` a lane."""

    first: Value
    step: Value


class Store(NamedTuple):
    base: Value
    offset: Size
    dtype: DType
    value: Value


@dataclass(frozen=True)
class Point:
    """Where code is being emitted: the loops around it, and which one runs in vectors."""

    sweep: SweepCode
    bindings: tuple[Mapping[Atom, Size], ...] = ()
    """Applied in order, they turn a stage's axes into loop variables."""
    loops: Mapping[Atom, Value] = field(default_factory=dict)
    vector: Axis | None = None
    lanes: int = 1
    mask: Value | None = None
    """The lanes that count, of which there is always one."""
    is_full: Value | None = None
    held: dict[Tensor, Value] = field(default_factory=dict)
    """Results of earlier stages at this point, which are still in registers."""
    memo: dict[Expr | tuple[Atom, DType], Value] = field(default_factory=dict)
    fetched: dict[tuple[Expr, frozenset[tuple[Axis, Size]]], Value] | None = None
    """What the copies of an unrolled body have read, by position, so that they can share it."""
    deferred: list[Store] | None = None
    """The stores of an unrolled body, which wait here in case they fill each other's gaps."""
    square: tuple[Axis, int] | None = None
    """The body runs once a lane for neighbours along this axis, and this is the n-th run."""
    spared: frozenset[Guard] = frozenset()
    """Guards that a branch around this point has shown to hold."""

    @property
    def code(self) -> Code:
        return self.sweep.code

    def bind(self, *bindings: Mapping[Atom, Size]) -> Point:
        return replace(self, bindings=(*bindings, *self.bindings), memo={})

    def unrolling(self) -> Point:
        return replace(self, fetched={}) if self.fetched is None else self

    def fix(self, axis: Atom, position: Size) -> Point:
        bindings = (*self.bindings, {axis: position})
        return replace(self, bindings=bindings, held=dict(self.held), memo={})

    def at(self, atom: Atom, value: Value) -> Point:
        loops = {**self.loops, atom: value}
        return replace(self, loops=loops, held=dict(self.held), memo={}, fetched=None)

    def resolve(self, size: Size) -> Size:
        return reduce(substitute, self.bindings, size)

    # Indices

    def index(self, size: Size) -> Value:
        return self._sum(self.resolve(size), INT64)

    def _sum(self, size: Size, dtype: DType) -> Value:
        """Terms are added from the outermost loop in, so that partial sums leave inner loops."""
        if isinstance(size, int):
            return self.code.constant(size, Type(dtype))
        terms = []
        for monomial, coefficient in size.ordered_terms:
            factors = sorted((self._atom(atom, dtype) for atom in monomial), key=_innermost_last)
            terms.append(reduce(Value.__mul__, factors, self._sum(coefficient, dtype)))
        return reduce(Value.__add__, sorted(terms, key=_innermost_last))

    def _atom(self, atom: Atom, dtype: DType) -> Value:
        if (value := self.memo.get((atom, dtype))) is not None:
            return value
        if atom is LANE:
            value = self.lane_numbers(dtype)
        elif atom in self.loops:
            value = self.loops[atom].to(dtype)
            value = value + self.lane_numbers(dtype) if atom == self.vector else value
        elif isinstance(atom, Lookup):
            value = self._look_up(atom).to(dtype)
        elif all(isinstance(x, Symbol | FloorDiv | Min) for x in atoms_of(atom.size)):
            value = self.sweep.size(atom.size).to(dtype)
        elif isinstance(atom, FloorDiv):
            value = self._floor_div(atom).to(dtype)
        else:
            assert isinstance(atom, Min), f"{atom} is not bound"
            value = self.code.minimum(*(self._sum(x, INT64) for x in atom.operands)).to(dtype)
        self.memo[atom, dtype] = value
        return value

    def lane_numbers(self, dtype: DType) -> Value:
        if self.lanes == 1:
            return self.code.constant(0, Type(dtype))
        return self.code.vector(range(self.lanes), dtype)

    def _floor_div(self, atom: FloorDiv) -> Value:
        top, bottom = atom.operands
        small = all(provably_at_most(x, _SMALL) for x in (top, -top, bottom))
        dividend, divisor = (self._sum(x, INT32 if small else INT64) for x in (top, bottom))
        if isinstance(bottom, int) and bottom.bit_count() == 1:
            return dividend >> bottom.bit_length() - 1
        if not isinstance(bottom, int):
            divisor = self.code.maximum(divisor, 1)
        if not atom.nonnegative:
            dividend = dividend - self.code.select(dividend < 0, divisor - 1, 0)
        return dividend // divisor

    def _look_up(self, atom: Lookup) -> Value:
        code, given = self.code, self.value(atom.source)
        narrow = given.dtype.bits < 32 or given.dtype is INT32
        dtype = INT32 if narrow and provably_at_most(atom.extent, _SMALL) else INT64
        given, extent = given.to(dtype), self._sum(atom.extent, dtype)
        if atom.clamp:
            return code.maximum(code.minimum(given, extent - 1), 0)
        index = code.select(given < 0, given + extent, given)
        bad = (index < 0) | (index >= extent)
        counted = bad if self.mask is None or bad.lanes == 1 else bad & self.mask
        with code.when(code.any(counted)):
            self._report(code.select(counted, given, 0).to(INT64), extent.to(INT64))
        return code.select(bad, 0, index)

    def _report(self, index: Value, extent: Value) -> None:
        def word(position: int) -> Value:
            return self.code.offset(self.sweep.frame, position, INT64)

        worst = self.code.variable(0)
        if index.lanes == 1:
            worst.set(index)
        else:  # A loop, rather than a lane at a time, because this code should stay small.
            lanes = self.code.allocate(index.type)
            self.code.store(lanes, index)
            with self.code.loop(0, index.lanes) as lane:
                one = self.code.load(self.code.offset(lanes, lane, INT64), Type(INT64))
                worst.set(self.code.select(one.equals(0), worst.get(), one))
        self.code.store(word(FAULT_INDEX), worst.get())
        self.code.store(word(FAULT_EXTENT), extent)
        self.code.store(word(FAULT), self.code.constant(1))

    def strided(self, size: Size) -> Strided | None:
        """A resolved index, if it moves evenly across the lanes."""
        if self.vector is None:
            return Strided(self._sum(size, INT64), self.code.constant(0))
        step, rest = split_linear(size, self.vector)
        own, rest = split_linear(rest, LANE)
        start, stride = self._sum(rest, INT64), self._sum(step, INT64)
        if start.lanes > 1 or stride.lanes > 1:
            return None
        return Strided(start + stride * self.loops[self.vector], self._sum(step + own, INT64))

    def _holds(self, margin: Size) -> Value:
        margin = self.resolve(margin)
        strided = self.strided(margin)
        if strided is None or strided.step.constant is None or abs(strided.step.constant) > 1024:
            return self._sum(margin, INT64) >= 0
        if strided.step.constant == 0:
            return strided.first >= 0
        first = self.code.maximum(self.code.minimum(strided.first, _SMALL), -_SMALL).to(INT32)
        return self.lane_numbers(INT32) * -int(strided.step.constant) <= first

    # Memory

    def load(self, x: Tensor, index: Index) -> Value:
        if (channel := self._channel(x, index)) is not None:
            return channel
        offset = self.sweep.storage.offset(x, index)
        base, frozen = self.sweep.base(x), self.sweep.is_frozen(x)
        return self.read(base, offset, x.dtype, frozen, self._is_small(x))

    def _channel(self, x: Tensor, index: Index) -> Value | None:
        """A gather from a pixel whose channels fit one word, if this load is one."""
        storage = self.sweep.storage
        if self.lanes == 1 or not x.rank or x in storage.scratch or x.dtype is DType.BOOL:
            return None
        axis = storage.layouts.order(x)[-1]
        channels = x.shape[axis]
        if not isinstance(channels, int) or not 1 < channels * x.dtype.itemsize <= 4:
            return None
        pixel = self.resolve(storage.offset(x, replace_at(index, axis, 0)))
        if channels == 1 or self.strided(pixel) or (channel := self.index(index[axis])).lanes > 1:
            return None
        places = self._parted(pixel, self._is_small(x))
        base, frozen = self.sweep.base(x), self.sweep.is_frozen(x)
        words = pixels.gather_pixels(self, base, places, x.size, channels, x.dtype, frozen)
        return pixels.channel_of(words, channel, x.dtype)

    def _parted(self, offset: Size, small: bool) -> tuple[Value, Value]:
        """An offset as a scalar that all lanes share, and a vector of the rest."""
        terms = terms_of(offset)
        own = from_terms(
            {m: c for m, c in terms.items() if any(self._atom(a, INT64).lanes > 1 for a in m)}
        )
        rest = self._sum(own, INT32 if small else INT64)
        return self._sum(offset - own, INT64), self.code.splat(rest, self.lanes)

    def store(self, x: Tensor, index: Index, value: Value) -> None:
        offset = self.resolve(self.sweep.storage.offset(x, index))
        store = Store(self.sweep.base(x), offset, x.dtype, value)
        if self.deferred is None:
            return self.write(*store)
        return self.deferred.append(store)

    @contextmanager
    def interleaving(self) -> Iterator[Point]:
        """Strided stores made inside, such as one for each channel, become one dense store."""
        stores: list[Store] = []
        yield replace(self, deferred=stores) if self.lanes > 1 and self.mask is None else self
        runs: dict[tuple[str, Size], list[Store]] = defaultdict(list)
        for store in stores:
            runs[store.base.text, store.offset - terms_of(store.offset).get((), 0)].append(store)
        for run in runs.values():
            base, first, dtype, _ = run[0]
            strided = self.strided(first)
            dense = [store.offset - first for store in run] == list(range(len(run)))
            if not (strided and dense and strided.step.constant == len(run)):
                for store in run:
                    self.write(*store)
                continue
            parts = [
                self.code.splat(arithmetic.to_storage(x.value, dtype), self.lanes) for x in run
            ]
            self.code.store(self.code.offset(base, strided.first, dtype), woven(parts))

    def prefetch(self, x: Tensor, offset: Size) -> None:
        """Ask for the cache lines of a vector that is read or written in order."""
        strided = self.strided(self.resolve(offset))
        if strided and strided.step.constant == 1 and self.mask is None:
            for lane in range(0, self.lanes, CACHE_LINE // x.dtype.itemsize):
                address = self.code.offset(self.sweep.base(x), strided.first + lane, x.dtype)
                self.code.prefetch(address)

    def _is_small(self, x: Tensor) -> bool:
        return x not in self.sweep.storage.scratch and provably_at_most(x.size, _SMALL)

    def read(
        self, base: Value, offset: Size, dtype: DType, frozen: bool = False, small: bool = False
    ) -> Value:
        """`small` says that offsets fit 32 bits."""
        code, offset, kept = self.code, self.resolve(offset), arithmetic.storage(dtype)
        type, strided = Type(kept, self.lanes), self.strided(offset)
        step = strided.step.constant if strided else None
        if strided and step == 0:
            value = code.load(code.offset(base, strided.first, kept), Type(kept), None, frozen)
        elif strided and step == 1:
            value = code.load(code.offset(base, strided.first, kept), type, self.mask, frozen)
        elif strided and step and abs(step) <= LONGEST_SHUFFLED_STRIDE and self.mask is None:
            reach = int(step) * (self.lanes - 1)
            lowest = code.offset(base, strided.first + min(reach, 0), kept)
            span = code.load(lowest, Type(kept, abs(reach) + 1), None, frozen)
            picks = [int(step) * lane - min(reach, 0) for lane in range(self.lanes)]
            value = code.shuffle(span, None, picks)
        elif frozen and self.square and self.mask is None and (turned := self._turned(offset)):
            lines = [
                code.load(x, type, None, True) for x in self._lane_addresses(base, turned, kept)
            ]
            value = transposed(lines)[self.square[1]]
        elif strided and self.mask is None:
            value = code.constant(0, type)
            for lane, address in enumerate(self._lane_addresses(base, strided, kept)):
                value = code.insert(value, lane, code.load(address, Type(kept), None, frozen))
        else:
            value = code.load(self._addresses(base, offset, kept, small), type, self.mask, frozen)
        return arithmetic.from_storage(value, dtype)

    def _turned(self, offset: Size) -> Strided | None:
        """Where the square starts, if memory runs along its other side. All its lines share it."""
        assert self.square
        axis, line = self.square
        step, rest = split_linear(offset, axis)
        if step != 1 or any(x == axis or isinstance(x, Lookup) for x in atoms_of(rest)):
            return None
        return self.strided(offset - line)

    def write(self, base: Value, offset: Size, dtype: DType, value: Value) -> None:
        code, offset = self.code, self.resolve(offset)
        value = code.splat(arithmetic.to_storage(value, dtype), self.lanes)
        strided = self.strided(offset)
        apart = strided is not None and self.lanes > 1 and strided.step.constant != 1
        if strided and apart and self.mask is None:
            for lane, address in enumerate(self._lane_addresses(base, strided, dtype)):
                code.store(address, code.shuffle(value, None, [lane]))
            return None
        if not strided or apart:
            return code.store(self._addresses(base, offset, dtype, False), value, self.mask)
        address = code.offset(base, strided.first, dtype)
        if self.is_full is None:
            return code.store(address, value, self.mask)
        with code.when(self.is_full):  # Masked stores are slow on some processors.
            code.store(address, value)
        with code.when(~self.is_full):
            return code.store(address, value, self.mask)

    def _lane_addresses(self, base: Value, offset: Strided, dtype: DType) -> list[Value]:
        first = self.code.offset(base, offset.first, dtype)
        return [self.code.offset(first, offset.step * lane, dtype) for lane in range(self.lanes)]

    def _addresses(self, base: Value, offset: Size, dtype: DType, small: bool) -> Value:
        if strided := self.strided(offset):
            base = self.code.offset(base, strided.first, dtype)
            steps = self.lane_numbers(INT64) * strided.step
        else:
            shared, steps = self._parted(offset, small)
            base = self.code.offset(base, shared, dtype)
        return self.code.offset(base, self.code.splat(steps, self.lanes), dtype)

    # Expressions

    def value(self, expr: Expr) -> Value:
        """A scalar if it is the same in every lane."""
        if (value := self.memo.get(expr)) is not None:
            return value
        match expr:
            case Apply(op, operands, dtype):
                values = [self.value(x) for x in operands]
                value = arithmetic.apply(op.name, values, operands[0].dtype, dtype)
            case Load(tensor) if tensor in self.held:
                value = self.held[tensor]
            case Literal(number, dtype):
                value = self.code.constant(number, Type(dtype.widened))
            case Position(size):
                value = self.index(size)
            case Load() | Guard():
                value = self._fetch(expr)
        self.memo[expr] = value
        return value

    def _fetch(self, expr: Load | Guard) -> Value:
        def fetch() -> Value:
            if isinstance(expr, Guard):
                return self._guarded(expr)
            return self.load(expr.tensor, expr.index)

        if self.fetched is None:
            return fetch()
        key = expr, frozenset((axis, self.resolve(axis.size)) for axis in axes_in(expr))
        if key not in self.fetched:
            self.fetched[key] = fetch()
        return self.fetched[key]

    def _guarded(self, expr: Guard) -> Value:
        tests = []
        for margin in () if expr in self.spared else expr.margins:
            resolved = self.resolve(margin)
            if provably_at_most(resolved, -1):
                return self.value(expr.outside)
            if not provably_at_most(0, resolved):
                tests.append(self._holds(margin))
        if not tests:
            return self.value(expr.inside)
        holds = reduce(Value.__and__, sorted(tests, key=_innermost_last))
        arms = [(expr.inside, holds), (expr.outside, ~holds)]
        default = next((arm.value for arm, _ in arms if isinstance(arm, Literal)), 0)
        if isinstance(expr.inside, Literal):
            del arms[0]
        elif isinstance(expr.outside, Literal):
            del arms[1]
        result = self.code.variable(default, Type(expr.dtype.widened, self.lanes))
        for arm, chosen in arms:
            inner = replace(self, memo=dict(self.memo), fetched=None, square=None)
            if chosen.lanes > 1:
                mask = chosen if self.mask is None else chosen & self.mask
                with self.code.when(self.code.any(mask)):
                    value = replace(inner, mask=mask).value(arm)
                    result.set(self.code.select(chosen, value, result.get()))
            else:
                with self.code.when(chosen):
                    result.set(inner.value(arm))
        return result.get()


def _innermost_last(value: Value) -> tuple[int, int]:
    return value.lanes, value.depth
