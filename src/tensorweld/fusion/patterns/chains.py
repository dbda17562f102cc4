"""The ways to read an element as a sum of terms, or as a product of powers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorweld.fusion.patterns.elements import Element
from tensorweld.ir.size import Size, product

# How many operations beyond the fewest possible a chain may be spelled with.
_SLACK = 4


class Part(NamedTuple):
    value: Element | float
    weight: float
    """A term's sign, or a factor's exponent."""

    @property
    def number(self) -> float | None:
        return self.value.scalar if isinstance(self.value, Element) else self.value

    @property
    def size(self) -> Size | None:
        return self.value.size if isinstance(self.value, Element) else None


class Algebra(NamedTuple):
    identity: float
    fold: Callable[[float, float, float], float]
    """Takes a weighted constant into a running one."""
    split: Callable[[Element], Sequence[Part]]

    def constant_of(self, parts: Sequence[Part]) -> float | None:
        total = self.identity
        for part in parts:
            if part.number is None:
                return None
            total = self.fold(total, part.number, part.weight)
        return total


def split_power(power: float) -> list[float]:
    """A small whole power as repeated factors, which is how it is often spelled."""
    return [math.copysign(1, power)] * int(abs(power)) if abs(power) in (2, 3, 4) else [power]


def _terms(x: Element) -> Sequence[Part]:
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(x.name)
    return list(map(Part, x.operands, signs)) if signs else ()


def _factors(x: Element) -> Sequence[Part]:
    if exponents := {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,)}.get(x.name):
        return list(map(Part, x.operands, exponents))
    if x.name == "neg":
        return [Part(x.operands[0], 1), Part(-1.0, 1)]
    if x.name == "pow" and (power := x.operands[1].scalar):
        return [Part(x.operands[0], exponent) for exponent in split_power(power)]
    return ()


def _times_power(total: float, base: float, exponent: float) -> float:
    try:
        return total * math.pow(base, exponent)
    except (ValueError, OverflowError):
        return math.nan


SUM = Algebra(0, lambda total, value, sign: total + value * sign, _terms)
PRODUCT = Algebra(1, _times_power, _factors)


def readings(x: Element, algebra: Algebra, most: int, anywhere: bool) -> list[tuple[Part, ...]]:
    """Each way to take `x` apart that leaves at most `most` parts which are not constants."""

    def extend(
        done: tuple[Part, ...], pending: tuple[Part, ...], room: int, splits_left: int
    ) -> Iterator[tuple[Part, ...]]:
        if not pending:
            yield done
            return
        first, rest = pending[0], pending[1:]
        if (left := room - (first.number is None and first.size is None)) >= 0:
            yield from extend((*done, first), rest, left, splits_left)
        value = first.value
        if not (splits_left and isinstance(value, Element)):
            return
        # Arithmetic on a lone number, such as 1/count, is often done ahead of the kernel.
        opens = value.inside or anywhere or (value is not x and value.tensor.size == 1)
        if opens and (parts := algebra.split(value)):
            weighted = (Part(part.value, part.weight * first.weight) for part in parts)
            yield from extend(done, (*weighted, *rest), room, splits_left - 1)

    key = (algebra.identity, most, anywhere)
    if key not in x.cache:
        # The first reading is `x` whole, which is no chain.
        x.cache[key] = list(extend((), (Part(x, 1),), most, most - 1 + _SLACK))[1:]
    found: list[tuple[Part, ...]] = x.cache[key]
    return found


def divides_by(factors: Sequence[Part], count: Size) -> bool:
    """Whether the factors come to 1/count, to within float32's rounding of that."""
    sizes = [part.size for part in factors if part.size is not None and part.weight == -1]
    scale = PRODUCT.constant_of([x for x in factors if x.size is None or x.weight != -1])
    if not scale or not 0.5 < 1 / scale < math.inf:
        return False
    divisor = round(1 / scale)
    return math.isclose(scale * divisor, 1, rel_tol=1e-7) and product(sizes) * divisor == count
