"""For tests: plans whose every buffer ends at a page that faults when it is touched."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tensorweld.backends.cpu.runtime import system
from tensorweld.backends.cpu.runtime.words import address_of
from tensorweld.ir.dtype import Array

GUARDING: ContextVar[bool] = ContextVar("guarding", default=False)


@contextmanager
def guard_pages() -> Iterator[None]:
    """Plans that are made inside share no buffers, and start each one as NaNs."""
    token = GUARDING.set(True)
    try:
        yield
    finally:
        GUARDING.reset(token)


def guarded_bytes(count: int) -> Array:
    page = mmap.PAGESIZE
    end = page + -(-count // page) * page
    memory = np.frombuffer(system.map_pages(end + page), np.uint8)
    memory[page:end] = 0xFF
    for guard in (0, end):
        address = ctypes.c_void_p(address_of(memory) + guard)
        if ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0):
            raise MemoryError("Unable to protect a guard page.")
    return np.ndarray(count, np.uint8, memory, end - count)


def guarded_copy(array: Array) -> Array:
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
