"""Large buffers, recycled once dropped: fresh pages cost more than most kernels that fill them."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.backends.cpu.runtime import system
from tensorweld.ir.dtype import Array

Request: TypeAlias = tuple[Callable[..., Array], tuple[Any, ...]]
"""A function that allocates an array, and its arguments."""

LARGE_BYTES = 256 << 10
_IDLE_BYTES = 1 << 30
_IDLE_BLOCKS = 128

# Most recently used last. Each change is one operation on a list or dict, so no lock is needed,
# which matters because blocks come back from inside the garbage collector.
_idle: list[mmap.mmap] = []
_lent: dict[int, weakref.ref[Array]] = {}


def request(shape: tuple[int, ...], dtype: np.dtype[Any], brief: bool = False) -> Request:
    """How to allocate an array. A `brief` one comes back soon, so it may take any larger block."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE_BYTES:
        return np.empty, (shape, dtype)
    return _lend, (shape, dtype, nbytes, math.inf if brief else 2 * nbytes)


def release_idle() -> None:
    _idle.clear()


def _lend(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int, most: float) -> Array:
    block = _take_idle(nbytes, most) or _new_block(nbytes)
    # Every view of this array keeps it alive, since NumPy shortens chains of bases only so far.
    array = np.ndarray(shape, dtype, block)
    _lent[id(block)] = weakref.ref(array, partial(_take_back, block))
    return array


def _take_idle(least: int, most: float) -> mmap.mmap | None:
    for block in _idle[::-1]:
        if least <= len(block) <= most:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                _idle.remove(block)
                return block
    return None


def _new_block(nbytes: int) -> mmap.mmap:
    """A little larger than asked for, so that sizes that creep upwards keep fitting."""
    step = 1 << nbytes.bit_length() - 3
    return system.map_pages(-(-nbytes // step) * step)


def _take_back(block: mmap.mmap, _: object) -> None:
    del _lent[id(block)]
    if len(block) > _IDLE_BYTES:
        return
    _idle.append(block)
    while len(_idle) > _IDLE_BLOCKS or sum(map(len, _idle)) > _IDLE_BYTES:
        del _idle[:1]
