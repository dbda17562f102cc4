"""What is known of the symbols that a nest defines, for proofs and for the room of its arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tensorweld.ir.element import Axis
from tensorweld.ir.node import Node
from tensorweld.ir.size import (
    Atom,
    Min,
    Size,
    Symbol,
    atoms_of,
    maximum,
    minimum,
    product,
    provably_at_most,
    provably_nonnegative,
    substitute,
    symbols_of,
    terms_of,
)
from tensorweld.kernel.nest import ENDLESS


def if_positive(size: Size) -> Size:
    """A simpler size that equals this one whenever it is above zero: `n - 1` for its clamp at 0."""
    for atom in atoms_of(size):
        if isinstance(atom, Min):
            for taken, other in (atom.operands, atom.operands[::-1]):
                if provably_at_most(substitute(size, {atom: other}), 0):
                    return if_positive(substitute(size, {atom: taken}))
    return size


@dataclass(frozen=True)
class Ranges:
    trips: Mapping[str, Size | None] = field(default_factory=dict)
    """For each local symbol, outermost first, what it stays below, if that is known."""
    limits: Mapping[Size, Size] = field(default_factory=dict)
    """The length of each slice that is taken here, and that of its source."""

    def within(self, name: str, trips: Size | None) -> Ranges:
        if isinstance(trips, int) and trips >= ENDLESS:
            trips = None
        return replace(self, trips={**self.trips, name: trips and if_positive(trips)})

    def slicing(self, nodes: Iterable[Node]) -> Ranges:
        limits = dict(self.limits)
        for node in nodes:
            if node.op.name in ("slice", "place"):
                part = node.output if node.op.name == "slice" else node.inputs[1]
                pairs = zip(part.shape, node.inputs[0].shape, strict=True)
                limits = {count: whole for count, whole in pairs if count != whole} | limits
        return replace(self, limits=limits)

    def is_local(self, size: Size) -> bool:
        return any(name in self.trips for name in symbols_of(size))

    def as_axes(self, axes: Iterable[Axis] = ()) -> dict[Atom, Size]:
        """Atoms that know their ranges, for the trip numbers and for `axes`."""
        values: dict[Atom, Size] = {}
        for name, trips in self.trips.items():
            if trips is not None:
                values[Symbol(name)] = Axis(f"'{name}", substitute(trips, values)).size
        for axis in axes:
            values[axis] = Axis(axis.name, if_positive(substitute(axis.extent, values))).size
        return values

    def proves(self, margin: Size, axes: Iterable[Axis] = ()) -> bool:
        """Is it at least zero in every trip, and at every point of `axes`?"""
        return provably_nonnegative(margin) or provably_nonnegative(
            substitute(margin, self.as_axes(axes))
        )

    def highest(self, size: Size) -> Size | None:
        """A bound that holds none of the local symbols, if one can be found."""
        if not self.is_local(size):
            return size
        if size in self.limits:
            rest = {x: limit for x, limit in self.limits.items() if x != size}
            if (limit := replace(self, limits=rest).highest(self.limits[size])) is not None:
                return limit
        total: Size = 0
        for monomial, coefficient in terms_of(size).items():
            if len(monomial) > 1 and not all(atom.nonnegative for atom in monomial):
                return None
            ends = [self._end(atom, coefficient > 0) for atom in monomial]
            if None in ends:
                return None
            total += coefficient * product(end for end in ends if end is not None)
        return total

    def _end(self, atom: Atom, upper: bool) -> Size | None:
        if not self.is_local(atom.size):
            return atom.size
        if isinstance(atom, Symbol):
            if not upper:
                return 0
            if atom.size in self.limits:
                rest = {x: limit for x, limit in self.limits.items() if x != atom.size}
                return replace(self, limits=rest).highest(self.limits[atom.size])
            trips = self.trips[atom.name]
            return None if trips is None else self.highest(trips - 1)
        sign = 1 if upper else -1
        left, right = (
            None if (end := self.highest(sign * x)) is None else sign * end for x in atom.operands
        )
        if isinstance(atom, Min):
            if left is None or right is None:
                return (right if left is None else left) if upper else None
            return minimum(left, right)
        if left is None or not self.is_local(atom.operands[1]):
            return left and left // atom.operands[1]
        return maximum(left, 0) if upper else minimum(left, 0)
