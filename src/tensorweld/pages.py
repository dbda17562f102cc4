"""Memory by the page. Weights that are mapped from a file count only while they are read."""

import mmap
from collections.abc import Iterator
from functools import cache

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.limits import OutOfMemory
from tensorweld.system import host

HUGE_PAGE = 2 << 20
_PIECE_BYTES = 4 << 20
_FAULT_BYTES = 2 << 20
"""Touching one page can map its neighbours too, up to an aligned block of this size."""

usable_memory = cache(host.usable_memory)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def map_pages(nbytes: int, whole_pages: bool = True) -> mmap.mmap:
    """Zeroed memory of this process alone, on huge pages where there are any."""
    huge = nbytes >= HUGE_PAGE
    length = -(-nbytes // HUGE_PAGE) * HUGE_PAGE if huge else max(nbytes, 1)
    huge_bytes = length if whole_pages else nbytes - nbytes % HUGE_PAGE
    try:
        return host.map_pages(length, huge_bytes if huge else 0)
    except OSError as error:
        raise OutOfMemory(f"Unable to allocate {nbytes:,} bytes.") from error


def aligned_bytes(count: int, alignment: int) -> Array:
    """An array that its views have for their base, so a weak reference to it lasts as they do."""
    if count >= HUGE_PAGE:
        return np.ndarray(count, np.uint8, map_pages(count, whole_pages=False))
    memory = bytearray(count + alignment)
    return np.ndarray(
        count, np.uint8, memory, -address_of(np.frombuffer(memory, np.uint8)) % alignment
    )


def release_mapped_pages(array: Array) -> None:
    """If the array is a view of a file that is mapped for reading, hand its pages back."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and array.size:
        whole = np.frombuffer(owner, np.uint8)
        if not whole.flags.writeable:
            start, end = (x - whole.ctypes.data for x in np.lib.array_utils.byte_bounds(array))
            start, end = start - start % _FAULT_BYTES, end + -end % _FAULT_BYTES
            host.release_pages(owner, start, end - start)


def pieces(array: Array, axis: int = 0) -> Iterator[tuple[slice, Array]]:
    """Slices of a few megabytes along an axis, each released once the next is asked for."""
    count = array.shape[axis]
    step = max(count * _PIECE_BYTES // max(array.nbytes, 1), 1)
    for start in range(0, count, step):
        span = slice(start, start + step)
        yield span, (piece := array[(*[slice(None)] * axis, span)])
        release_mapped_pages(piece)


def copy_in_pieces(target: Array, source: Array) -> None:
    """`target[...] = source`, walking the source in the order in which it lies in memory."""
    axis = max(range(source.ndim), key=lambda n: abs(source.strides[n]) * (source.shape[n] > 1))
    for span, piece in pieces(source, axis):
        target[(*[slice(None)] * axis, span)] = piece
