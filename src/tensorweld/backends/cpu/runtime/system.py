"""Everything that the runtime asks of the operating system, from Python and from native code."""

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import resource
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Value
from tensorweld.ir.dtype import Array, DType
from tensorweld.options import setting

# Identifiers of the monotonic clock, and of a coarse one that costs a few nanoseconds to read.
_FINE_CLOCK, _COARSE_CLOCK = (4, 5) if sys.platform == "darwin" else (1, 6)
_PINNING_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_STICKY_FLAGS = 0x3F
"""The bits of x86's control word that only record what has happened."""
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_threads() -> int:
    """TENSORWELD_NUM_THREADS, or else the cores that affinity and the cgroup's quota allow."""
    return setting("TENSORWELD_NUM_THREADS", least=1) or _usable_cores()


def _cgroup_settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's cgroup and each above it that sets them.

    Cgroups of version 2 have no folder for each controller, so for those it is "".
    """
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
                    yield [int(x) for name in names for x in (folder / name).read_text().split()]


def _cores_before_pinning() -> frozenset[int]:
    """With OMP_PROC_BIND and the like, loading OpenMP pins the main thread to its first place."""
    if sys.platform != "linux" or os.environ.keys().isdisjoint(_PINNING_SETTINGS):
        return frozenset()
    mapped = re.findall(r"/.*/lib[gi]?omp[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
    for path in dict.fromkeys(mapped):
        with contextlib.suppress(OSError, AttributeError):
            openmp, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
            for place in range(openmp.omp_get_num_places()):
                cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cores)
                places.append(set(cores))
            if places and os.sched_getaffinity(0) == places[0]:
                return frozenset().union(*places)
    return frozenset()


@cache
def _usable_cores() -> int:
    """loky counts these too, but takes 35 ms to load and sees only the outermost cgroup."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = max(cores, len(_cores_before_pinning()))
    quotas = [*_cgroup_settings("", "cpu.max")]
    quotas += _cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *(-(-quota // period) for quota, period in quotas if quota > 0)])


os.register_at_fork(after_in_child=_usable_cores.cache_clear)


@cache
def usable_memory() -> int:
    """The least of the machine's memory, the cgroup's quota and the address space limit."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        bounds.append(address_space)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        bounds += itertools.chain(*_cgroup_settings(controller, name))
    return min(bounds)


def nanoseconds(code: Code, coarse: bool = False) -> Value:
    time = code.allocate(INT64, 2)
    clock = code.constant(_COARSE_CLOCK if coarse else _FINE_CLOCK, INT32)
    code.call_for(INT32, "clock_gettime", clock, time)
    return code.load(time, INT64) * 10**9 + code.load(code.offset(time, 8), INT64)


def pause(code: Code) -> None:
    """Tell the core that this is a spin loop."""
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause")
    else:
        code.call("llvm.aarch64.hint", code.constant(1, INT32))


def yield_core(code: Code) -> None:
    code.call_for(INT32, "sched_yield")


def arithmetic_mode(code: Code) -> Value:
    """How this thread rounds, and whether it flushes denormals."""
    if not code.target.is_x86:
        return code.call_for(INT64, "llvm.aarch64.get.fpcr")
    code.call("llvm.x86.sse.stmxcsr", word := code.allocate(INT32))
    return code.load(word, INT32).to(DType.INT64) & ~_STICKY_FLAGS


def set_arithmetic_mode(code: Code, mode: Value) -> None:
    if not code.target.is_x86:
        return code.call("llvm.aarch64.set.fpcr", mode)
    code.store(word := code.allocate(INT32), mode.to(DType.INT32))
    return code.call("llvm.x86.sse.ldmxcsr", word)


def write_core_mask(words: Array) -> None:
    """For `use_cores`. It stays empty unless OpenMP has pinned this thread."""
    for core in _cores_before_pinning():
        if core < 64 * len(words):
            words.view(np.uint8)[core // 8] |= 1 << core % 8


def use_cores(code: Code, mask: Value, words: int) -> None:
    """A new thread inherits its maker's cores. The system refuses an empty mask."""
    if sys.platform == "linux":
        code.call_for(INT32, "sched_setaffinity", code.constant(0, INT32), 8 * words, mask)


def start_thread(code: Code, function: Value, argument: Value) -> Value:
    """Whether a thread has started. It knows nothing of Python, so it never delays the exit."""
    handle, defaults = code.allocate(INT64), code.constant(0, POINTER)
    return code.call_for(INT32, "pthread_create", handle, defaults, function, argument).equals(0)


# CPython's locks are portable semaphores, which any thread may use without the GIL.


def new_bell(code: Code) -> Value:
    bell = code.call_for(POINTER, "PyThread_allocate_lock")
    await_bell(code, bell)
    return bell


def await_bell(code: Code, bell: Value) -> None:
    code.call_for(INT32, "PyThread_acquire_lock", bell, code.constant(1, INT32))


def ring_bell(code: Code, bell: Value) -> None:
    code.call("PyThread_release_lock", bell)
