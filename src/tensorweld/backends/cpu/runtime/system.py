"""Everything that the runtime asks of the operating system, from Python and from native code."""

import contextlib
import itertools
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Value
from tensorweld.backends.cpu.runtime.words import address_of
from tensorweld.errors import InputError
from tensorweld.ir.dtype import Array
from tensorweld.limits import OutOfMemory

HUGE_PAGE = 2 << 20
# Identifiers of the monotonic clock, and of a coarse one that costs a few nanoseconds to read.
_FINE_CLOCK, _COARSE_CLOCK = (4, 5) if sys.platform == "darwin" else (1, 6)
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def setting(name: str, least: int) -> int | None:
    """A whole number from the environment."""
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise InputError(f"{name} must be a whole number from {least} up, not {text!r}.")
    return int(text) if text else None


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


@cache
def _usable_cores() -> int:
    """loky counts these too, but takes 35 ms to load and sees only the outermost cgroup."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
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


def map_pages(nbytes: int, whole_pages: bool = True) -> mmap.mmap:
    """Zeroed memory of this process alone, on huge pages where there are any."""
    huge = nbytes >= HUGE_PAGE
    length = -(-nbytes // HUGE_PAGE) * HUGE_PAGE if huge else max(nbytes, 1)
    try:
        pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemory(f"Unable to allocate {nbytes:,} bytes.") from error
    if huge and sys.platform == "linux":
        advised = length if whole_pages else nbytes - nbytes % HUGE_PAGE
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE, 0, advised)
    return pages


def aligned_bytes(count: int, alignment: int) -> Array:
    """An array that its views have for their base, so a weak reference to it lasts as they do."""
    if count >= HUGE_PAGE:
        return np.ndarray(count, np.uint8, map_pages(count, whole_pages=False))
    memory = bytearray(count + alignment)
    return np.ndarray(
        count, np.uint8, memory, -address_of(np.frombuffer(memory, np.uint8)) % alignment
    )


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
