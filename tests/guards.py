"""A back end whose every buffer starts as NaNs, and ends at a page that faults when touched."""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from tensorweld import pipeline
from tensorweld.backends.cpu import generate, joining
from tensorweld.backends.cpu.backend import CpuBackend
from tensorweld.backends.cpu.runtime import executor
from tensorweld.backends.cpu.runtime.routine import NativeRoutine
from tensorweld.pages import address_of, map_pages
from tensorweld.plan.arena import Arena
from tensorweld.plan.backend import Routine


def _protect(address, length):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        return ctypes.windll.kernel32.VirtualProtect(address, length, no_access, before)
    return not ctypes.CDLL(None).mprotect(address, length, 0)


def guarded_bytes(count):
    page = mmap.PAGESIZE
    end = page + -(-count // page) * page
    memory = np.frombuffer(map_pages(end + page), np.uint8)
    memory[page:end] = 0xFF
    for guard in (0, end):
        address = ctypes.c_void_p(address_of(memory) + guard)
        if not _protect(address, ctypes.c_size_t(page)):
            raise MemoryError("Unable to protect a guard page.")
    return np.ndarray(count, np.uint8, memory, end - count)


def guarded_copy(array):
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class GuardedRoutine(Routine):
    def __init__(self, stretch, library, constants, threads):
        own = {number: guarded_copy(constants[number]) for number in stretch.code.constants}
        self.native = NativeRoutine(stretch, library, own, threads)
        self.kernels = len(stretch.code.kernels)

    def run(self, arrays, sizes):
        taken = list(map(guarded_copy, self.native.conforming(arrays)))
        frame = self.native.new_frame(taken, sizes, guarded_bytes)
        walk = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(executor.executor().walk_address)
        walk(address_of(frame.table), address_of(frame.words), 0, self.kernels)
        for array, copy in zip(arrays, taken, strict=True):
            if array.flags.writeable:  # Some are written in place.
                array[...] = copy
        frame.raise_any_fault()
        return frame.made


def a_bay_each(uses, value_of):
    buffers = dict.fromkeys(x for used in uses for x in used)
    return Arena({x: bay for bay, x in enumerate(buffers)}, tuple((x.nbytes,) for x in buffers))


class GuardedBackend(CpuBackend):
    routine = GuardedRoutine

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.identity = None

    def compile(self, *arguments):
        with patch.object(generate, "plan_arena", a_bay_each):
            return super().compile(*arguments)

    def join(self, *arguments):
        with patch.object(joining, "plan_arena", a_bay_each):
            return super().join(*arguments)


@contextmanager
def guard_pages():
    """For whatever is compiled inside."""
    with patch.object(pipeline, "CpuBackend", GuardedBackend):
        yield
