"""A site in a loop nest, and indices as instructions there."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Self

from tensorweld.backends.cpu.elements.storage import LANE, SweepCode
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import SMALL, Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis, Expr, Guard, Lookup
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
)

INT32, INT64 = DType.INT32, DType.INT64
_MOST_TERMS = 8
"""A longer sum of the call's sizes is worked out before the call, like each size."""


class Strided(NamedTuple):
    """An index that is `first` in lane 0 and rises by `step` a lane."""

    first: Value
    step: Value


class Tail(NamedTuple):
    """A vector near the end of its loop."""

    is_full: Value
    short: int | None
    """How many lanes count if it is not full, where that is known."""


class Store(NamedTuple):
    base: Value
    offset: Size
    dtype: DType
    value: Value


@dataclass(frozen=True)
class Site(ABC):
    """Where code is being emitted: the loops around it, and which one runs in vectors."""

    sweep: SweepCode
    bindings: tuple[Mapping[Atom, Size], ...] = ()
    """Applied in order, they turn a stage's axes into loop variables."""
    loops: Mapping[Atom, Value] = field(default_factory=dict)
    vector: Axis | None = None
    lanes: int = 1
    mask: Value | None = None
    """The lanes that count, of which there is always one."""
    tail: Tail | None = None
    held: dict[Tensor, Value] = field(default_factory=dict)
    """Results of earlier stages at this point, which are still in registers."""
    memo: dict[Expr | tuple[Atom, DType | None], Value] = field(default_factory=dict)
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

    def bind(self, *bindings: Mapping[Atom, Size]) -> Self:
        return replace(self, bindings=(*bindings, *self.bindings), memo={})

    def unrolling(self) -> Self:
        return replace(self, fetched={}) if self.fetched is None else self

    def fix(self, axis: Atom, position: Size) -> Self:
        bindings = (*self.bindings, {axis: position})
        return replace(self, bindings=bindings, held=dict(self.held), memo={})

    def at(self, atom: Atom, value: Value) -> Self:
        loops = {**self.loops, atom: value}
        return replace(self, loops=loops, held=dict(self.held), memo={}, fetched=None)

    def resolve(self, size: Size) -> Size:
        return reduce(self.sweep.substitute, self.bindings, size)

    def index(self, size: Size) -> Value:
        return self.evaluate(self.resolve(size), INT64)

    def evaluate(self, size: Size, dtype: DType) -> Value:
        """A resolved size. Terms are added from the outermost loop in, so that they hoist."""
        if isinstance(size, int):
            return self.code.constant(size, Type(dtype))
        terms = []
        if len(size.terms) > _MOST_TERMS:
            fixed = {m: c for m, c in size.terms.items() if all(map(self._is_given, m))}
            if len(fixed) > _MOST_TERMS:
                rest = self.evaluate(size - from_terms(fixed), dtype)
                return self.sweep.size(from_terms(fixed)).to(dtype) + rest
        for monomial, coefficient in size.ordered_terms:
            factors = sorted((self.atom(atom, dtype) for atom in monomial), key=innermost_last)
            terms.append(reduce(Value.__mul__, factors, self.evaluate(coefficient, dtype)))
        return reduce(Value.__add__, sorted(terms, key=innermost_last))

    def atom(self, atom: Atom, dtype: DType) -> Value:
        if (value := self.memo.get((atom, dtype))) is not None:
            return value
        if atom is LANE:
            value = self.lane_numbers(dtype)
        elif atom in self.loops:
            value = self.loops[atom].to(dtype)
            value = value + self.lane_numbers(dtype) if atom == self.vector else value
        elif isinstance(atom, Lookup):
            if (atom, None) not in self.memo:  # It is checked once, whatever the dtype.
                self.memo[atom, None] = self.look_up(atom)
            value = self.memo[atom, None].to(dtype)
        elif self._is_given(atom):
            value = self.sweep.size(atom.size).to(dtype)
        elif isinstance(atom, FloorDiv):
            value = self._floor_div(atom).to(dtype)
        else:
            assert isinstance(atom, Min), f"{atom} is not bound"
            value = self.code.minimum(*(self.evaluate(x, INT64) for x in atom.operands)).to(dtype)
        self.memo[atom, dtype] = value
        return value

    def _is_given(self, atom: Atom) -> bool:
        return all(map(self._is_fixed_for_call, atoms_of(atom.size)))

    def _is_fixed_for_call(self, atom: Atom) -> bool:
        return isinstance(atom, Symbol | FloorDiv | Min) and atom not in self.loops

    @abstractmethod
    def look_up(self, atom: Lookup) -> Value:
        """An index that comes from data."""

    def lane_numbers(self, dtype: DType) -> Value:
        if self.lanes == 1:
            return self.code.constant(0, Type(dtype))
        return self.code.vector(range(self.lanes), dtype)

    def _floor_div(self, atom: FloorDiv) -> Value:
        top, bottom = atom.operands
        small = all(provably_at_most(x, SMALL) for x in (top, -top, bottom))
        dividend, divisor = (self.evaluate(x, INT32 if small else INT64) for x in (top, bottom))
        if isinstance(bottom, int) and bottom.bit_count() == 1:
            return dividend >> bottom.bit_length() - 1
        if not isinstance(bottom, int):
            divisor = self.code.maximum(divisor, 1)
        if not atom.nonnegative:
            dividend = dividend - self.code.select(dividend < 0, divisor - 1, 0)
        return dividend // divisor

    def strided(self, size: Size) -> Strided | None:
        """A resolved index, if it moves evenly across the lanes."""
        if self.vector is None:
            return Strided(self.evaluate(size, INT64), self.code.constant(0))
        step, rest = split_linear(size, self.vector)
        own, rest = split_linear(rest, LANE)
        start, stride = self.evaluate(rest, INT64), self.evaluate(step, INT64)
        if start.lanes > 1 or stride.lanes > 1:
            return None
        return Strided(start + stride * self.loops[self.vector], self.evaluate(step + own, INT64))


def innermost_last(value: Value) -> tuple[int, int]:
    return value.lanes, value.depth
