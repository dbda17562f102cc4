"""The state of a match: which element each variable is, and which axes are one and the same."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from tensorweld.fusion.patterns.elements import Element, Summed, axes_in
from tensorweld.ir.element import Axis, Index
from tensorweld.ir.size import Atom, Size, as_atom, substitute


@dataclass(frozen=True)
class Match:
    """What a pattern has found so far."""

    bound: Mapping[Hashable, Element] = field(default_factory=dict)
    tied: Mapping[Atom, Size] = field(default_factory=dict)
    """For a variable that is summed over, the position along that axis outside the sum."""
    reductions: tuple[Element, ...] = ()
    anywhere: bool = False

    def __getitem__(self, variable: Hashable) -> Element:
        return self.bound[variable]

    def opens(self, element: Element, name: str) -> bool:
        return element.name == name and (element.inside or self.anywhere)

    def span(self, summing: Element) -> frozenset[Axis]:
        """The axes that a reduction or a matrix product runs along."""
        return axes_in(*(self._resolve(axis.position) for axis in summing.over))

    def varies(self, element: Element) -> frozenset[Axis]:
        return axes_in(*map(self._resolve, element.index))

    @property
    def rows_agree(self) -> bool:
        return len({self.span(reduction) for reduction in self.reductions}) < 2

    def _resolve(self, size: Size) -> Size:
        for atom, value in self.tied.items():
            size = substitute(size, {atom: value})
        return size

    def unify(self, first: Element, second: Element) -> Match | None:
        """Take two elements for one, if they differ only in where they stand along a sum."""
        if first is second or (first.scalar is not None and first.scalar == second.scalar):
            return self
        for tensor, index in first.aliases.items():
            if tensor in second.aliases:
                return self._tie(index, second.aliases[tensor], tensor.shape)
        return None

    def _tie(self, first: Index, second: Index, shape: Index) -> Match | None:
        first, second = (tuple(map(self._resolve, index)) for index in (first, second))
        one_sided = axes_in(*first) ^ axes_in(*second)
        tied = dict(self.tied)
        for a, b, extent in zip(first, second, shape, strict=True):
            if a == b:
                continue
            for free, value in ((as_atom(b), a), (as_atom(a), b)):
                if isinstance(free, Summed) and free in one_sided and _spans(extent, a, b):
                    tied[free] = value
                    break
            else:
                return None
        return replace(self, tied=tied)


def _spans(extent: Size, *positions: Size) -> bool:
    """False if a loop variable covers only a slice of the axis."""
    return all(x.extent == extent for x in map(as_atom, positions) if isinstance(x, Axis))
