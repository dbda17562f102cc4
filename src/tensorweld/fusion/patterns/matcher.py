"""Patterns, written as formulas, and how they match.

Sums and products match in any order and grouping, so `x / sqrt(v)`, `x * (1 / sqrt(v))` and
`v**-0.5 * x` are one formula. Every search is bounded by the size of the pattern.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensorweld.errors import InputError
from tensorweld.fusion.patterns.chains import (
    PRODUCT,
    SUM,
    Algebra,
    Part,
    divides_by,
    readings,
    split_power,
)
from tensorweld.fusion.patterns.elements import Element
from tensorweld.fusion.patterns.match import Match
from tensorweld.ir.node import PRIMITIVES, Kind
from tensorweld.ir.size import product

_COMMUTATIVE = {"maximum", "minimum", "equal", "not_equal", "and", "or", "xor"}


class Pattern:
    """A formula. Operators, NumPy's ufuncs and `call` combine patterns and numbers."""

    needs: frozenset[str] = frozenset()
    """Ops without which a kernel cannot match."""

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        raise NotImplementedError

    def matches(self, element: Element, anywhere: bool = False) -> bool:
        return any(found.rows_agree for found in self.match(element, Match(anywhere=anywhere)))

    def only_if(self, test: Callable[[Match], bool]) -> Pattern:
        return _Guarded(self, test)

    def __add__(self, other: Formula) -> Pattern:
        return _join(SUM, (self, 1), (other, 1))

    def __sub__(self, other: Formula) -> Pattern:
        return _join(SUM, (self, 1), (other, -1))

    def __rsub__(self, other: Formula) -> Pattern:
        return _join(SUM, (other, 1), (self, -1))

    def __mul__(self, other: Formula) -> Pattern:
        return _join(PRODUCT, (self, 1), (other, 1))

    def __truediv__(self, other: Formula) -> Pattern:
        return _join(PRODUCT, (self, 1), (other, -1))

    def __rtruediv__(self, other: Formula) -> Pattern:
        return _join(PRODUCT, (other, 1), (self, -1))

    def __pow__(self, power: Formula) -> Pattern:
        if isinstance(power, Pattern):
            return call("pow", self, power)
        return _join(PRODUCT, *((self, part) for part in split_power(power)))

    def __neg__(self) -> Pattern:
        return self * -1

    def __matmul__(self, other: Pattern) -> Pattern:
        return call("matmul", self, other)

    def __lt__(self, other: Formula) -> Pattern:
        return call("less", self, other)

    def __le__(self, other: Formula) -> Pattern:
        return call("less_equal", self, other)

    def __gt__(self, other: Formula) -> Pattern:
        return call("less", other, self)

    def __ge__(self, other: Formula) -> Pattern:
        return call("less_equal", other, self)

    def __abs__(self) -> Pattern:
        return call("abs", self)

    __radd__, __rmul__ = __add__, __mul__

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Formula, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        return call(_UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__), *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Pattern:
        """A pattern's reductions match along any axes, so `axis` and `keepdims` say nothing."""
        name = function.__name__
        return call(name, *(args if name == "where" else args[:1]))


Formula: TypeAlias = Pattern | float

_UFUNC_NAMES = {
    "absolute": "abs",
    "arctan2": "atan2",
    "divide": "div",
    "expit": "sigmoid",
    "multiply": "mul",
    "negative": "neg",
    "power": "pow",
    "rint": "round",
    "subtract": "sub",
}


def _close(found: float, wanted: float) -> bool:
    """People and 16-bit floats write √(2/π) to three or four figures, but a half exactly."""
    return math.isclose(found, wanted, rel_tol=1e-6 if float(wanted * 16).is_integer() else 1e-3)


class Variable(Pattern):
    """Any element, or any that fits a pattern, and the same one wherever it appears."""

    def __init__(self, fits: Pattern | None = None) -> None:
        self.fits = fits
        self.needs = fits.needs if fits else frozenset()

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        if self in found.bound:
            if unified := found.unify(found[self], element):
                yield unified
        else:
            found = Match(
                {**found.bound, self: element}, found.tied, found.reductions, found.anywhere
            )
            yield from self.fits.match(element, found) if self.fits else [found]


class Such(Pattern):
    """Any element that passes a test."""

    def __init__(self, test: Callable[[Element], bool]) -> None:
        self.test = test

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        if self.test(element):
            yield found


class Either(Pattern):
    def __init__(self, *options: Pattern) -> None:
        self.options: list[Pattern] = [
            inner for x in options for inner in (x.options if isinstance(x, Either) else [x])
        ]
        self.needs = frozenset.intersection(*(option.needs for option in self.options))

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        for option in self.options:
            if found.anywhere or option.needs <= element.scope.op_names:
                yield from option.match(element, found)


class Anywhere(Pattern):
    """A pattern whose work may be done before the kernel."""

    def __init__(self, inner: Pattern) -> None:
        self.inner = inner

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        for result in self.inner.match(element, replace(found, anywhere=True)):
            yield replace(result, anywhere=found.anywhere)


class _Guarded(Pattern):
    def __init__(self, inner: Pattern, test: Callable[[Match], bool]) -> None:
        self.inner, self.test, self.needs = inner, test, inner.needs

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        return filter(self.test, self.inner.match(element, found))


class _Call(Pattern):
    def __init__(self, name: str, operands: Sequence[Pattern]) -> None:
        self.name, self.operands = name, operands
        self.needs = frozenset([name]).union(*(operand.needs for operand in operands))

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        if not found.opens(element, self.name) or len(element.operands) != len(self.operands):
            return
        if PRIMITIVES[self.name].kind is Kind.REDUCE:
            found = replace(found, reductions=(*found.reductions, element))
        yield from _match_each(self.operands, element.operands, found)
        if self.name in _COMMUTATIVE:
            yield from _match_each(self.operands, element.operands[::-1], found)


def _match_each(
    patterns: Sequence[Pattern], elements: Sequence[Element], found: Match
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for partial in patterns[0].match(elements[0], found):
        yield from _match_each(patterns[1:], elements[1:], partial)


class _Chain(Pattern):
    """A sum or a product of weighted parts and a constant."""

    def __init__(
        self, algebra: Algebra, parts: Sequence[tuple[Pattern, float]], constant: float
    ) -> None:
        self.algebra, self.parts, self.constant = algebra, parts, constant
        self.needs = frozenset().union(*(part.needs for part, _ in parts))

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        for reading in readings(element, self.algebra, len(self.parts), found.anywhere):
            yield from self._assign(self.parts, reading, found)

    def _assign(
        self, wanted: Sequence[tuple[Pattern, float]], given: Sequence[Part], found: Match
    ) -> Iterator[Match]:
        if not wanted:
            constant = self.algebra.constant_of(given)
            if constant is not None and _close(constant, self.constant):
                yield found
            return
        pattern, weight = wanted[0]
        for position, part in enumerate(given):
            if part.weight == weight and isinstance(part.value, Element):
                rest = (*given[:position], *given[position + 1 :])
                for partial in pattern.match(part.value, found):
                    yield from self._assign(wanted[1:], rest, partial)


def _join(algebra: Algebra, *operands: tuple[Formula, float]) -> Pattern:
    """Chains inside a chain of their own kind are merged into it, in each alternative."""

    def same_kind(x: Formula) -> bool:
        return isinstance(x, _Chain) and x.algebra is algebra

    parts: list[tuple[Pattern, float]] = []
    constant = algebra.identity
    for position, (operand, weight) in enumerate(operands):
        if isinstance(operand, Either) and any(map(same_kind, operand.options)):
            before, after = operands[:position], operands[position + 1 :]
            return Either(*(_join(algebra, *before, (x, weight), *after) for x in operand.options))
        if isinstance(operand, _Chain) and same_kind(operand):
            parts += [(part, inner * weight) for part, inner in operand.parts]
            constant = algebra.fold(constant, operand.constant, weight)
        elif isinstance(operand, Pattern):
            parts.append((operand, weight))
        else:
            constant = algebra.fold(constant, float(operand), weight)
    return _Chain(algebra, parts, constant)


class _Mean(Pattern):
    """A sum over exactly its own count, which may be symbolic."""

    def __init__(self, inner: Pattern) -> None:
        self.total = _Call("sum", [inner])
        self.needs = self.total.needs

    def match(self, element: Element, found: Match) -> Iterator[Match]:
        for reading in readings(element, PRODUCT, 1, found.anywhere):
            for total, weight in reading:
                if isinstance(total, Element) and weight == 1 and found.opens(total, "sum"):
                    rest = [part for part in reading if part.value is not total]
                    if divides_by(rest, product(axis.extent for axis in total.over)):
                        yield from self.total.match(total, found)


_SPELLED_OUT: dict[str, Callable[..., Pattern]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "fma": lambda x, y, z: x * y + z,
    "sqrt": lambda x: x**0.5,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "mean": _Mean,
}


def call(name: str, *operands: Formula) -> Pattern:
    """The pattern of a map, a reduction or "matmul", by the op's name."""
    operands = tuple(x if isinstance(x, Pattern) else float(x) for x in operands)
    if name in _SPELLED_OUT and (name != "pow" or not isinstance(operands[1], Pattern)):
        return _SPELLED_OUT[name](*operands)
    kind = PRIMITIVES[name].kind if name in PRIMITIVES else None
    if kind not in (Kind.MAP, Kind.REDUCE) and name != "matmul":
        raise InputError(
            f"A pattern cannot use {name!r}. Spell it in maps, reductions and matmul, "
            "as print(graph) shows them."
        )
    return _Call(name, [x if isinstance(x, Pattern) else _number(x) for x in operands])


def _number(value: float) -> Pattern:
    return Such(lambda element: element.scalar is not None and _close(element.scalar, value))
