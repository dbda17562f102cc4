"""Weights that are mapped from a file count as the process's memory only while they are read."""

import mmap
from collections.abc import Iterator

import numpy as np

from tensorweld.ir.dtype import Array

_PIECE_BYTES = 4 << 20
_FAULT_BYTES = 2 << 20
"""Touching one page can map its neighbours too, up to an aligned block of this size."""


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
            owner.madvise(mmap.MADV_DONTNEED, start, end - start)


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
