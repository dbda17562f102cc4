"""Large buffers, recycled once dropped: fresh pages cost more than most kernels that fill them.

A dropped block waits only briefly. If a block of its size is then wanted after all, that one
waits for as long as would have been needed. So what is kept follows what the program reuses.
"""

import contextlib
import gc
import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.pages import map_pages, usable_memory

Request: TypeAlias = tuple[Callable[..., Array], tuple[Any, ...]]
"""A function that allocates an array, and its arguments."""

LARGE_BYTES = 256 << 10
_MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_BLOCKS = 128
_FIRST_PATIENCE, _MOST_PATIENCE = 8, 4096
"""In ticks of a clock that counts every loan and every return."""


@dataclass(eq=False, slots=True)
class _Block:
    pages: mmap.mmap
    patience: int = 0
    """None has been earned while this is 0."""
    returned: int = 0


# Most recently used last. Each change is one operation on a list or dict, so no lock is needed,
# which matters because blocks come back from inside the garbage collector.
_idle: list[_Block] = []
_lent: dict[_Block, weakref.ref[Array]] = {}
_given_up: deque[tuple[int, int]] = deque(maxlen=_MOST_IDLE_BLOCKS)
"""The length of each, and when it was returned."""
_clock = itertools.count()


def request(shape: tuple[int, ...], dtype: np.dtype[Any], brief: bool = False) -> Request:
    """How to allocate an array. A `brief` one comes back soon, so it may take a larger block."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE_BYTES:
        return np.empty, (shape, dtype)
    return _lend, (shape, dtype, nbytes, (8 if brief else 2) * nbytes)


def release_idle() -> None:
    _give_up(*_idle)


def _give_up(*blocks: _Block) -> None:
    for block in blocks:
        with contextlib.suppress(ValueError):  # Another thread was quicker.
            _idle.remove(block)
            _given_up.append((len(block.pages), block.returned))


def _after_collection(phase: str, collection: dict[str, int]) -> None:
    """A program may never ask again, so this follows Python's own lists of free objects."""
    if phase == "stop" and collection["generation"] == 2:
        release_idle()


gc.callbacks.append(_after_collection)


def _lend(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int, most: int) -> Array:
    now = next(_clock)
    block = _take_idle(nbytes, most) or _new_block(nbytes, most, now)
    # Every view of this array keeps it alive, since NumPy shortens chains of bases only so far.
    array = np.ndarray(shape, dtype, block.pages)
    _lent[block] = weakref.ref(array, partial(_take_back, block))
    return array


def _take_idle(least: int, most: int) -> _Block | None:
    for block in _idle[::-1]:
        if least <= len(block.pages) <= most:
            with contextlib.suppress(ValueError):
                _idle.remove(block)
                return block
    return None


def _new_block(nbytes: int, most: int, now: int) -> _Block:
    """A little larger than asked for, so that sizes that creep upwards keep fitting."""
    missed = next((x for x in list(_given_up)[::-1] if nbytes <= x[0] <= most), None)
    if missed:
        with contextlib.suppress(ValueError):
            _given_up.remove(missed)
    patience = min(2 * (now - missed[1]), _MOST_PATIENCE) if missed else 0
    _give_up(*[block for block in _idle[:] if not block.patience])
    step = 1 << nbytes.bit_length() - 3
    try:
        return _Block(map_pages(-(-nbytes // step) * step), patience)
    except MemoryError:
        release_idle()
        return _Block(map_pages(nbytes))


def _take_back(block: _Block, _: object) -> None:
    del _lent[block]
    now = block.returned = next(_clock)
    _idle.append(block)
    room, count = min(_MOST_IDLE_BYTES, usable_memory() // 4), 0
    for other in _idle[::-1]:
        expired = now - other.returned > _FIRST_PATIENCE + other.patience
        if expired or len(other.pages) > room or count == _MOST_IDLE_BLOCKS:
            _give_up(other)
        else:
            room, count = room - len(other.pages), count + 1
