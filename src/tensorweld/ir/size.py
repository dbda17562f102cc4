"""Integer algebra for sizes and indices: sums of products of atoms.

There is no remainder atom. `a % b` is `a - b * (a // b)`, so splitting an index and putting it
together again cancels by plain addition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import TypeAlias, cast

from tensorweld.concurrency import cached_property

_PROOF_DEPTH = 12
_MOST_TERMS = 32
"""A longer product is not multiplied out. Its factors stay whole, as quotients by 1."""
_HUGE = (1 << 40) - 1
_key = attrgetter("key")

Samples: TypeAlias = tuple[int, int] | None
"""Values in two cases that can happen: huge sizes, with all loops at their start or their end."""


class Atom:
    """An integer that the algebra cannot take apart. Two atoms with one key are equal."""

    key: str
    operands: tuple[Size, ...] = ()
    nonnegative: bool = True
    samples: Samples = (0, _HUGE)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @property
    def size(self) -> Poly:
        return Poly({(self,): 1})

    def rebuild(self, *operands: Size) -> Size:
        """The same function of other operands."""
        raise NotImplementedError

    def relax(self, factor: Size, rest: Size, rising: bool) -> Iterable[Size]:
        """Sizes free of this atom, any of which being >= 0 proves `factor * self + rest >= 0`."""
        return (rest,) if rising and self.nonnegative else ()


class Symbol(Atom):
    """A size that is known only at the call."""

    samples = _HUGE, _HUGE

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = repr(name)

    def __repr__(self) -> str:
        return self.name if self.name.isidentifier() else self.key


class FloorDiv(Atom):
    """A quotient rounded down. The divisor is not negative, and a zero divisor counts as one."""

    def __init__(self, dividend: Size, divisor: Size) -> None:
        self.operands = (dividend, divisor)
        self.key = f"(({key_of(dividend)})//({key_of(divisor)}))"
        self.samples = _pairwise(lambda a, b: a // max(b, 1), dividend, divisor)
        self.nonnegative = provably_nonnegative(dividend)

    def __repr__(self) -> str:
        left, right = (f"{x}" if _is_bare(x) else f"({x})" for x in self.operands)
        return f"({left} // {right})"

    def rebuild(self, *operands: Size) -> Size:
        return floor_div(*operands)

    def relax(self, factor: Size, rest: Size, rising: bool) -> Iterator[Size]:
        yield from super().relax(factor, rest, rising)
        dividend, divisor = self.operands
        worst = dividend - divisor + 1 if rising else dividend
        yield factor * worst + rest * divisor + divisor - 1


class Min(Atom):
    """The smaller of two sizes. A maximum is written as their sum less this."""

    def __init__(self, left: Size, right: Size) -> None:
        self.operands = tuple(sorted((left, right), key=key_of))
        self.key = f"min({','.join(map(key_of, self.operands))})"
        self.samples = _pairwise(min, left, right)
        self.nonnegative = all(map(provably_nonnegative, self.operands))

    def __repr__(self) -> str:
        return f"min{self.operands}"

    def rebuild(self, *operands: Size) -> Size:
        return minimum(*operands)

    def relax(self, factor: Size, rest: Size, rising: bool) -> Iterable[Size]:
        cases = [factor * operand + rest for operand in self.operands]
        if not rising:
            return cases
        return cases[1:] if provably_nonnegative(cases[0]) else ()


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A size that is not a literal. `==` compares structure; order needs `provably_*`."""

    __array_ufunc__ = None

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        return sorted(self.terms.items(), key=lambda t: (-len(t[0]), *map(_key, t[0])))

    @cached_property
    def key(self) -> str:
        return "+".join(["*".join([str(c), *map(_key, m)]) for m, c in self.ordered_terms])

    @cached_property
    def atoms(self) -> dict[Atom, None]:
        """Every atom in it, nested ones too, as an ordered set."""
        found: dict[Atom, None] = {}
        for monomial, _ in self.ordered_terms:
            for atom in monomial:
                found[atom] = None
                for operand in atom.operands:
                    found.update(atoms_of(operand))
        return found

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.ordered_terms, key=lambda term: term[1] < 0):
            scale = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
            text += (" - " if coefficient < 0 else " + ") + "*".join([*scale, *map(repr, monomial)])
        return text[3:] if text.startswith(" +") else "-" + text[3:]

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Poly):
            return NotImplemented
        return self._plus(other, 1)

    def _plus(self, other: Size, factor: int) -> Size:
        if not other:
            return self
        terms = self.terms.copy()
        _accumulate(terms, other, factor)
        return Poly(terms) if any(terms) else terms.get((), 0)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Poly({m: c * other for m, c in self.terms.items()})
        if not isinstance(other, Poly):
            return NotImplemented
        if (
            min(len(self.terms), len(other.terms)) > 1
            and len(self.terms) * len(other.terms) > _MOST_TERMS
        ):
            return FloorDiv(self, 1).size * FloorDiv(other, 1).size
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1) if isinstance(other, int | Poly) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floor_div(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floor_div(other, self)


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str) -> Poly:
    return Symbol(name).size


def key_of(size: Size) -> str:
    return str(size) if isinstance(size, int) else size.key


def terms_of(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): size}


def from_terms(terms: dict[Monomial, int]) -> Size:
    if 0 in terms.values():
        terms = {monomial: c for monomial, c in terms.items() if c}
    return Poly(terms) if any(terms) else terms.get((), 0)


def _accumulate(terms: dict[Monomial, int], size: Size, factor: int) -> None:
    for monomial, coefficient in terms_of(size).items():
        if total := terms.get(monomial, 0) + factor * coefficient:
            terms[monomial] = total
        else:
            terms.pop(monomial, None)


def samples_of(size: Size) -> Samples:
    first = last = 0
    for monomial, coefficient in terms_of(size).items():
        a = b = coefficient
        for atom in monomial:
            if (own := atom.samples) is None:
                return None
            a, b = a * own[0], b * own[1]
        first, last = first + a, last + b
    return first, last


def _pairwise(function: Callable[[int, int], int], left: Size, right: Size) -> Samples:
    a, b = samples_of(left), samples_of(right)
    return (function(a[0], b[0]), function(a[1], b[1])) if a and b else None


def samples_below(extent: Size) -> Samples:
    """Of an index. If its range is empty there, the case cannot happen."""
    ends = samples_of(extent)
    return (0, ends[1] - 1) if ends and min(ends) > 0 else None


def atoms_of(size: Size) -> dict[Atom, None]:
    return size.atoms if isinstance(size, Poly) else {}


def as_atom(size: Size) -> Atom | None:
    """The atom that this size is, if it is nothing more."""
    if isinstance(size, Poly) and len(size.terms) == 1:
        [(monomial, coefficient)] = size.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def symbols_of(*sizes: Size) -> list[str]:
    return list({a.name: None for size in sizes for a in atoms_of(size) if isinstance(a, Symbol)})


def _is_bare(size: Size) -> bool:
    return isinstance(size, int) or as_atom(size) is not None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def split_linear(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(factor, rest)` with `size == factor * atom + rest`. Nested uses stay where they are."""
    factor, rest = {}, {}
    for monomial, coefficient in terms_of(size).items():
        if atom.key in (keys := [*map(_key, monomial)]):
            place = keys.index(atom.key)
            factor[monomial[:place] + monomial[place + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return (from_terms(factor), from_terms(rest)) if factor else (0, size)


def _remove(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def provably_nonnegative(size: Size, depth: int = _PROOF_DEPTH) -> bool:
    """True only if `size >= 0` always holds. False means that no proof was found."""
    if isinstance(size, int):
        return size >= 0
    if min(size.terms.values()) > 0 and all(atom.nonnegative for m in size.terms for atom in m):
        return True
    if (samples := samples_of(size)) and min(samples) < 0:
        return False  # Most questions end here, and spare the search.
    bounded = [atom for m in size.terms for atom in m if not isinstance(atom, Symbol)]
    if not bounded or not depth:
        return False
    # An atom's key holds the keys of those inside it, so the longest is outermost.
    atom = max(bounded, key=lambda atom: (len(atom.key), atom.key))
    factor, rest = split_linear(size, atom)
    rising = provably_nonnegative(factor, depth - 1)
    if not rising and not provably_nonnegative(-factor, depth - 1):
        return False
    return any(provably_nonnegative(case, depth - 1) for case in atom.relax(factor, rest, rising))


def provably_at_most(left: Size, right: Size) -> bool:
    return provably_nonnegative(right - left)


def minimum(left: Size, right: Size) -> Size:
    if provably_at_most(left, right):
        return left
    if provably_at_most(right, left):
        return right
    for first, second in ((left, right), (right, left)):
        if (flatter := _without_inner_min(first, second)) is not None:
            return flatter
    # Taking out what the two share gives min(n - 1, 0) and min(n, 1) one atom, so they can cancel.
    excess = from_terms({m: c for m, c in terms_of(left - right).items() if c > 0})
    shared = left - excess
    return shared + Min(excess, right - shared).size


def _without_inner_min(left: Size, right: Size) -> Size | None:
    """`min(rest + min(a, b), right)` is `min(rest + b, right)` if `rest + a` is never the least.

    Left nested, the size of a slice of a slice would double in length with each one.
    """
    for monomial, coefficient in terms_of(left - right).items():
        if coefficient == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Min):
            rest = left - inner.size
            for a, b in (inner.operands, inner.operands[::-1]):
                if provably_at_most(right, rest + a):
                    return minimum(rest + b, right)
    return None


def maximum(left: Size, right: Size) -> Size:
    return left + right - minimum(left, right)


def ceil_div(dividend: Size, divisor: Size) -> Size:
    return floor_div(dividend + divisor - 1, divisor)


def floor_div(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, int):
        if divisor < 0:
            return floor_div(-dividend, -divisor)
        if divisor <= 1:
            return dividend
        if isinstance(dividend, int):
            return dividend // divisor
    whole, rest = _take_multiples(dividend, divisor)
    if rest == 0 or (provably_nonnegative(rest) and provably_at_most(rest + 1, divisor)):
        return whole
    if isinstance(inner := as_atom(rest), FloorDiv):
        return whole + floor_div(inner.operands[0], inner.operands[1] * divisor)
    # (g*a + b) // (g*d) is a // d when 0 <= b < g.
    for common in _common_factors(rest, divisor):
        coarse, fine = _take_multiples(rest, common)
        if provably_nonnegative(fine) and provably_at_most(fine + 1, common):
            return whole + floor_div(coarse, _take_multiples(divisor, common)[0])
    return whole + FloorDiv(rest, divisor).size


def _take_multiples(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`(whole, rest)` with `dividend == whole * divisor + rest`, and `rest` no longer."""
    lead, scale = divisor.ordered_terms[0] if isinstance(divisor, Poly) else ((), divisor)
    quotient = {}
    for monomial, coefficient in terms_of(dividend).items():
        without = _remove(monomial, lead)
        if without is not None and (coefficient % scale == 0 or not monomial):
            quotient[without] = coefficient // scale
    whole = from_terms(quotient)
    rest = dividend - whole * divisor
    if len(terms_of(divisor)) > 1 and rest != 0 and len(terms_of(rest)) >= len(terms_of(dividend)):
        return 0, dividend
    return whole, rest


def _common_factors(dividend: Size, divisor: Size) -> Iterator[Size]:
    if len(terms_of(divisor)) > 1:
        return
    [(factors, scale)] = terms_of(divisor).items()
    for monomial, coefficient in terms_of(dividend).items():
        shared = tuple(atom for atom in dict.fromkeys(factors) if atom in monomial)
        common = from_terms({shared: math.gcd(coefficient, scale)})
        if monomial and common not in (1, divisor):
            yield common


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    """Replace atoms, all at once, and simplify."""
    if isinstance(size, int) or size.atoms.keys().isdisjoint(values.keys()):
        return size

    def replace(atom: Atom) -> Size:
        if (value := values.get(atom)) is not None:
            return value
        operands = tuple([substitute(operand, values) for operand in atom.operands])
        return atom.size if operands == atom.operands else atom.rebuild(*operands)

    return fold(size, replace)


def fold(size: Poly, value_of: Callable[[Atom], Size]) -> Size:
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in size.terms.items():
        _accumulate(terms, product(map(value_of, monomial)), coefficient)
    return from_terms(terms)


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """The value of a size, given every symbol in it."""
    if isinstance(size, int):
        return size
    total = 0  # Each call at new sizes comes here hundreds of times, so this does not use `fold`.
    for monomial, term in size.terms.items():
        for atom in monomial:
            if type(atom) is Symbol:
                term *= symbols[atom.name]
            else:
                term *= cast(int, atom.rebuild(*[evaluate(x, symbols) for x in atom.operands]))
        total += term
    return total


def evaluate_shape(shape: Shape, symbols: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([evaluate(size, symbols) for size in shape])
