"""Where a call's buffers and its threads' scratch lie.

To write a line that another core's cache holds takes a message to that core, which is slow where
the two share no cache. So each thread's scratch is at one address in all kernels. And threads cut
a buffer in proportion to its size, so buffers of different sizes lie apart while that is cheap.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.grid import Launch
from tensorweld.backends.cpu.target import CACHE_LINE

_STAGGER = 5 * CACHE_LINE
"""Between buffers, so that those of round sizes do not fall on the same sets of the cache."""
_LARGEST_APART, _MOST_APART, _WIDEST_PITCH = 16 << 20, 64 << 20, 4 << 20


class Scratch(NamedTuple):
    """What a grid's launches need."""

    shared_bytes: int
    own_bytes: int
    threads: int

    @staticmethod
    def of(launches: Iterable[Launch]) -> "Scratch":
        needs = [(x.shared * x.tile_bytes, x.own_bytes, x.threads) for x in launches]
        return Scratch(*map(max, zip((0, 0, 1), *needs, strict=True)))

    def of_all_threads(self, pitch: int) -> int:
        return (self.threads - 1) * max(pitch, self.own_bytes) + self.own_bytes


class Workspace(NamedTuple):
    places: list[int]
    """An offset for each size of each bay."""
    scratch: int
    pitch: int
    nbytes: int


def lay_out(head: int, bays: Sequence[Sequence[int]], grids: Sequence[Scratch]) -> Workspace:
    """The first `head` bytes are the frame's."""
    shared_out = [x.own_bytes for x in grids if x.threads > 1]
    spare, places, end = _MOST_APART if shared_out else 0, [], _spaced(head)
    for sizes in bays:
        start, largest = end, max(0, *sizes)
        end += _spaced(largest)
        for size in sizes:
            is_apart = 0 < size < largest and size <= min(spare, _LARGEST_APART)
            places.append(end if is_apart else start)
            if is_apart:
                spare, end = spare - size, end + _spaced(size)
    pitch = _spaced(min(max(shared_out, default=0), _WIDEST_PITCH))
    scratch = end + max([x.shared_bytes for x in grids], default=0)
    own = max([x.of_all_threads(pitch) for x in grids], default=0)
    return Workspace(places, scratch, pitch, scratch + _spaced(own))


def _spaced(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE + _STAGGER
