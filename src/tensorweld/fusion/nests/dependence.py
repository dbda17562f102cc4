"""Whether two trips of a loop can touch the same element, where one of them writes it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tensorweld.fusion.nests.ranges import Ranges, if_positive
from tensorweld.ir.element import Axis, Index, flatten
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import (
    Atom,
    Shape,
    Size,
    Symbol,
    atoms_of,
    provably_nonnegative,
    substitute,
    symbol,
)
from tensorweld.kernel.nest import Block, Define, Loop, blocks_of, reads_of, write_of
from tensorweld.kernel.traverse import lookups_in

GAP = symbol("'trips between")
_MOST_PAIRS = 400


class Access(NamedTuple):
    home: Tensor
    shape: Shape
    at: Index
    writes: bool
    inner: tuple[tuple[str, Size | None], ...]
    """The symbols that are defined on the way to it, and what each stays below."""

    def seen_from(self, side: str, given: Mapping[Atom, Size], flat: bool) -> Index:
        """Its index in one trip, with atoms of that trip's own for all that varies inside."""
        values = dict(given)
        index = (flatten(self.at, self.shape),) if flat else self.at
        for name, trips in self.inner:
            extent = None if trips is None else if_positive(substitute(trips, values))
            own = symbol(side + name) if extent is None else Axis(side + name, extent).size
            values.setdefault(Symbol(name), own)
        for atom in {atom for size in index for atom in atoms_of(size)}:
            if isinstance(atom, Axis):
                extent = if_positive(substitute(atom.extent, values))
                values[atom] = Axis(side + atom.name, extent).size
        values.update({x: symbol(side + x.key) for x in lookups_in(index)})
        return tuple(substitute(size, values) for size in index)


def accesses_in(
    block: Block, homes: Mapping[Tensor, Tensor], inner: tuple[tuple[str, Size | None], ...] = ()
) -> Iterator[Access]:
    for statement in block:
        write = write_of(statement)
        for load in (*reads_of(statement), *filter(None, [write])):
            if load.tensor in homes:
                yield Access(
                    homes[load.tensor], load.tensor.shape, load.index, load is write, inner
                )
        deeper = inner
        if isinstance(statement, Define):
            inner += ((statement.name, None),)
        elif isinstance(statement, Loop):
            deeper += ((statement.number, statement.count),)
            yield from (Access(x, (), (), True, ()) for x in statement.swaps)
        for each in blocks_of(statement):
            yield from accesses_in(each, homes, deeper)


class Trips:
    """Compares an earlier trip of a loop with a later one."""

    def __init__(self, loop: Loop, outside: Ranges) -> None:
        self._loop, self._number = loop, Symbol(loop.number)
        self._known = outside.within(loop.number, loop.count).as_axes()
        self.number = self._known.get(self._number, self._number.size)

    def clash(self, accesses: Iterable[Access]) -> Tensor | None:
        """A home in which they may meet."""
        pairs = [
            (a, b)
            for a, b in itertools.product(dict.fromkeys(accesses), repeat=2)
            if a.home is b.home and (a.writes or b.writes) and a.home not in self._loop.temporaries
        ]
        if len(pairs) > _MOST_PAIRS:
            return pairs[0][0].home
        return next((a.home for a, b in pairs if not self._are_apart(a, b)), None)

    def _are_apart(self, a: Access, b: Access) -> bool:
        if not a.shape or not b.shape:
            return False
        # A proof can use the range of only one of the two numbers, so each gets a turn.
        number, flat = self.number, a.shape != b.shape
        for numbers in ((number, number + 1 + GAP), (number - 1 - GAP, number)):
            first, second = (
                x.seen_from(side, {**self._known, self._number: trip}, flat)
                for x, side, trip in zip((a, b), "<>", numbers, strict=True)
            )
            gaps = (y - x for x, y in zip(first, second, strict=True))
            if any(provably_nonnegative(sign * gap - 1) for gap in gaps for sign in (1, -1)):
                return True
        return False
