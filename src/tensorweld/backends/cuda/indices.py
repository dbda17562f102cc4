"""Indices as Triton values: 32 bits wide where they fit, and in forms that Triton can vectorise."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from math import prod
from typing import NamedTuple

from tensorweld.backends.cuda.arithmetic import BOOL, INT32, INT64, cast, literal
from tensorweld.backends.cuda.code import Code, Value
from tensorweld.backends.cuda.launch import Parameters
from tensorweld.backends.cuda.target import Ceilings
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis
from tensorweld.ir.size import (
    Atom,
    FloorDiv,
    Min,
    Monomial,
    Poly,
    Size,
    atoms_of,
    ceil_div,
    from_terms,
    maximum,
    split_linear,
    terms_of,
)

# This leaves room for the lanes that lie past the end of an axis.
_MOST_IN_32_BITS = 2**31 - 2**17


def index_type(bound: int) -> DType:
    return INT32 if bound <= _MOST_IN_32_BITS else INT64


def _is_fixed(size: Size) -> bool:
    return not any(isinstance(atom, Axis) for atom in atoms_of(size))


class Span(NamedTuple):
    """`block` neighbouring positions on an axis. `start` is a multiple of `block`."""

    start: Size
    block: int
    extent: Size


class Lanes(NamedTuple):
    """A span, laid along the rows or the columns of a tile."""

    position: Size
    real: frozenset[Value]
    """Conditions that hold in the lanes that lie on the axis."""


class Indices:
    """Evaluates sizes whose axes all stand for values of the code."""

    def __init__(self, code: Code, ceiling: Ceilings, parameters: Parameters) -> None:
        self._code, self._ceiling, self._parameters = code, ceiling, parameters
        self._values: dict[Atom, Value] = {}

    def name(self, value: Value, extent: Size) -> Size:
        """An axis that stands for a value, which is from 0 up to `extent` in the real lanes."""
        axis = Axis(value.name, extent)
        self._values[axis] = value
        return axis.size

    def opaque(self, size: Size, extent: Size) -> Size:
        return size if isinstance(size, int) else self.name(self.value(size), extent)

    def values_in(self, sizes: Iterable[Size]) -> list[Value]:
        return [self._values[a] for size in sizes for a in atoms_of(size) if isinstance(a, Axis)]

    def down(self, span: Span) -> Lanes:
        if span.block == 1:  # As a scalar, what the row shares is read once for each thread.
            return Lanes(self.opaque(span.start, span.extent), frozenset())
        return self._lanes(span, "[:, None]", (span.block, 1), False)

    def across(self, span: Span, overruns: bool = False) -> Lanes:
        """With `overruns`, the whole span may lie past the end of its axis."""
        return self._lanes(span, "[None, :]", (1, span.block), overruns)

    def _lanes(self, span: Span, subscript: str, shape: tuple[int, int], overruns: bool) -> Lanes:
        code, (start, block, extent) = self._code, span
        value = code.let(f"tl.arange(0, {block}){subscript}", INT32, shape=shape)
        if start != 0:
            first = self.value(start)
            value = code.let("{} + {}", first.dtype, first, value)
        if overruns or not isinstance(extent, int) or extent % block:
            real = code.let("{} < {}", BOOL, value, self.value(extent))
            value = replace(value, needs=frozenset([real]))
        return Lanes(self.name(value, extent), value.needs)

    @contextmanager
    def counting(self, count: Size, enough: Value | None = None) -> Iterator[Size]:
        """A loop, unless there is only one pass. It may stop after `enough` passes."""
        if self._ceiling(count) == 1:
            yield 0
            return
        with self._code.loop(enough or self.value(count), self._ceiling(count)) as counter:
            yield self.name(counter, count)

    @contextmanager
    def sweeping(self, extent: Size, block: int, enough: Value | None = None) -> Iterator[Span]:
        """A loop over an axis, a block at a time."""
        with self.counting(self.blocks(extent, block), enough) as number:
            yield Span(number * block, block, extent)

    def blocks(self, extent: Size, block: int) -> Size:
        return 1 if self._ceiling(extent) <= block else ceil_div(extent, block)

    def value(self, size: Size, bound: int | None = None) -> Value:
        """`bound`, if given, limits the result wherever it is used. Its terms may wrap round."""
        if isinstance(size, int):
            return literal(self._code, size, index_type(abs(size)))
        if _is_fixed(size):
            return self._parameters.size(size, index_type(self._ceiling.magnitude(size)))
        terms = self._terms(self._with_remainder(size))
        factors = [self._ceiling.magnitude(factor) for factor in terms.values()]
        dtype = index_type(max(self._bound(size) if bound is None else bound, *factors))
        values = sorted(self._term(monomial, factor, dtype) for monomial, factor in terms.items())
        return reduce(lambda x, y: self._code.let("{} + {}", dtype, x, y), values)

    def _terms(self, size: Size) -> dict[Monomial, Size]:
        """Each product of varying atoms, with its factor, which the host works out."""
        terms: dict[Monomial, Size] = defaultdict(int)
        for monomial, coefficient in size.ordered_terms if isinstance(size, Poly) else [((), size)]:
            fixed = tuple(atom for atom in monomial if _is_fixed(atom.size))
            terms[tuple(a for a in monomial if a not in fixed)] += from_terms({fixed: coefficient})
        return terms

    def _term(self, monomial: Monomial, factor: Size, dtype: DType) -> Value:
        values = [self._atom(atom) for atom in monomial]
        values += [self.value(factor)] if factor != 1 or not monomial else []
        converted = sorted(cast(self._code, x, dtype) for x in values)
        return reduce(lambda x, y: self._code.let("{} * {}", dtype, x, y), converted)

    def _bound(self, size: Size) -> int:
        return sum(
            self._ceiling.magnitude(factor) * prod(map(self._atom_bound, monomial))
            for monomial, factor in self._terms(size).items()
        )

    def _atom_bound(self, atom: Atom) -> int:
        if isinstance(atom, Axis):
            return max(self._ceiling(atom.extent), 1)
        if isinstance(atom, Min):
            return max(map(self._bound, atom.operands))
        top, bottom = atom.operands
        least = bottom if isinstance(bottom, int) else self._ceiling(bottom) // 2
        return self._bound(top) // max(least if _is_fixed(bottom) else 1, 1) + 1

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis):
            return self._values[atom]
        if isinstance(atom, Min):
            return self._binary("tl.minimum({}, {})", *atom.operands)
        top, bottom = atom.operands[0], maximum(atom.operands[1], 1)
        if atom.nonnegative:
            return self._binary("{} // {}", top, bottom)
        return self._binary("tl.where({0} < 0, ({0} + 1) // {1} - 1, {0} // {1})", top, bottom)

    def _binary(self, template: str, left: Size, right: Size) -> Value:
        x, y = self.value(left), self.value(right)
        return self._code.let(template, INT64 if INT64 in (x.dtype, y.dtype) else INT32, x, y)

    def _with_remainder(self, size: Poly) -> Size:
        """Triton sees that `i % n` is contiguous, but not that `i - n * (i // n)` is."""
        quotients = [
            atom
            for monomial, _ in size.ordered_terms
            for atom in monomial
            if isinstance(atom, FloorDiv) and atom.nonnegative and _is_fixed(atom.operands[1])
        ]
        for atom in sorted(quotients, key=lambda atom: self._ceiling(atom.operands[1])):
            top, bottom = atom.operands
            plain = [m[0] for m, c in terms_of(top).items() if c == 1 and len(m) == 1]
            for axis in (x for x in plain if isinstance(x, Axis)):
                factor, _ = split_linear(size, axis)
                if factor != 0 and _is_fixed(factor):
                    rest = self.name(self._binary("{} % {}", top, maximum(bottom, 1)), bottom)
                    return size + factor * (rest + bottom * atom.size - top)
        return size
