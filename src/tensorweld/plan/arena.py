"""Lets buffers take turns in memory. Sizes are symbolic, so the arena is a row of bays, each as
large as the largest buffer that stays there."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size

_BAYS_TRIED = 32


class Arena(NamedTuple):
    bay_of: dict[Tensor, int]
    bays: tuple[tuple[Size, ...], ...]
    """The byte counts of the buffers in each."""

    def places(self, first: int) -> dict[tuple[int, Size], int]:
        """A number for each bay and each of its sizes."""
        pairs = ((number, size) for number, bay in enumerate(self.bays) for size in bay)
        return {pair: place for place, pair in enumerate(pairs, first)}


def plan_arena(uses: Sequence[Iterable[Tensor]], value_of: Callable[[Size], int]) -> Arena:
    """`uses` lists the buffers of each step. `value_of` is only for comparing their sizes."""
    last_use = {x: position for position, used in enumerate(uses) for x in used}
    bay_of: dict[Tensor, int] = {}
    bays: list[dict[Size, None]] = []
    room: list[int] = []
    vacant: list[int] = []

    def occupy(nbytes: Size) -> int:
        wanted = value_of(nbytes)

        def misfit(bay: int) -> tuple[bool, int]:
            spare = room[bay] - wanted
            return spare < 0, 0 if 0 <= spare <= wanted else abs(spare)

        # Of the bays that fit well, the one vacated last is the likeliest to be in the cache.
        bay = min(vacant[: -_BAYS_TRIED - 1 : -1], key=misfit, default=len(bays))
        if bay == len(bays):
            bays.append({})
            room.append(0)
        else:
            del vacant[vacant.index(bay, -_BAYS_TRIED)]
        bays[bay][nbytes] = None
        room[bay] = max(room[bay], wanted)
        return bay

    for position, used in enumerate(map(dict.fromkeys, uses)):
        bay_of.update({x: occupy(x.nbytes) for x in used if x not in bay_of})
        vacant += [bay_of[x] for x in used if last_use[x] == position]
    return Arena(bay_of, tuple(map(tuple, bays)))
