"""Linux. It reads cgroups itself: loky takes 35 ms to load, and sees only the outermost."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tensorweld.system.interface import Emitter
from tensorweld.system.posix import Posix, c_function

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.values import Value

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_DEVICES, _OPEN_FILES = Path("/sys/devices"), "/proc/self/fd"
_PINNING_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {
    "neon": (_HWCAP, 1),
    "lse": (_HWCAP, 8),
    "fullfp16": (_HWCAP, 10),
    "dotprod": (_HWCAP, 20),
    "i8mm": (_HWCAP2, 13),
    "bf16": (_HWCAP2, 14),
}
"""LLVM's names for bits of the auxiliary vector, from the kernel's asm/hwcap.h."""


class Linux(Posix):
    fine_clock, coarse_clock = 1, 6

    def usable_cores(self) -> int:
        allowed = self.worker_cores() or os.sched_getaffinity(0)
        quotas = [*_cgroup_settings("", "cpu.max")]
        quotas += _cgroup_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        cores = len(allowed - _efficiency_cores(allowed) or allowed)
        return min([cores, *(-(-quota // period) for quota, period in quotas if quota > 0)])

    def worker_cores(self) -> frozenset[int]:
        """With OMP_PROC_BIND and the like, loading OpenMP pins the main thread to one place."""
        if os.environ.keys().isdisjoint(_PINNING_SETTINGS):
            return frozenset()
        mapped = re.findall(r"/.*/lib[gi]?omp[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
        for path in dict.fromkeys(mapped):
            with suppress(OSError, AttributeError):
                openmp, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
                for place in range(openmp.omp_get_num_places()):
                    cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                    openmp.omp_get_place_proc_ids(place, cores)
                    places.append(set(cores))
                if places and os.sched_getaffinity(0) == places[0]:
                    return frozenset().union(*places)
        return frozenset()

    def usable_memory(self) -> int:
        limits = (
            _cgroup_settings("", "memory.max"),
            _cgroup_settings("memory", "memory.limit_in_bytes"),
        )
        return min([super().usable_memory(), *itertools.chain(*itertools.chain(*limits))])

    def features(self, reported: Mapping[str, bool]) -> Mapping[str, bool]:
        if os.uname().machine == "aarch64":
            bits = c_function("getauxval", ctypes.c_ulong, ctypes.c_ulong)
            return {name: bool(bits(word) >> n & 1) for name, (word, n) in _ARM_FEATURES.items()}
        # A process that uses AMX without asking is killed. The answer holds for its forks too.
        ask = c_function("syscall", *[ctypes.c_long] * 4)
        is_refused = reported.get("amx-tile") and ask(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)
        return {"amx-bf16": False, "amx-int8": False} if is_refused else {}

    def map_pages(self, length: int, huge_bytes: int) -> mmap.mmap:
        pages = super().map_pages(length, huge_bytes)
        if huge_bytes:
            with suppress(OSError):  # The kernel may have been built without them.
                pages.madvise(mmap.MADV_HUGEPAGE, 0, huge_bytes)
        return pages

    def open_draft(self, path: Path, mode: int) -> int:
        """Where the file system allows, it has no name until it is published."""
        if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
            with suppress(OSError):
                return self._locked(os.open(path.parent, os.O_RDWR | os.O_TMPFILE, mode))
        return super().open_draft(path, mode)

    def publish(self, descriptor: int, draft: Path, path: Path) -> None:
        if not draft.exists():
            # Only when given some descriptor does Python make the call that follows links.
            os.link(f"{_OPEN_FILES}/{descriptor}", draft, src_dir_fd=descriptor)
        super().publish(descriptor, draft, path)

    def _copy_mode(self, descriptor: int, path: Path) -> None:
        """With the access list, which is an extended attribute."""
        shutil.copystat(path, descriptor)  # type: ignore[arg-type]
        self.touch(descriptor)

    def use_cores(self, native: Emitter, mask: Value, words: int) -> None:
        native.call("sched_setaffinity", 0, 8 * words, mask)  # It refuses an empty mask.


def _efficiency_cores(cores: Set[int]) -> set[int]:
    """Intel's are listed. On Arm, they are those with less than half the largest capacity."""
    with suppress(OSError):
        spans = re.findall(r"(\d+)-?(\d*)", (_DEVICES / "cpu_atom/cpus").read_text())
        return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}
    with suppress(OSError, ValueError):
        found = {n: int((_DEVICES / f"system/cpu/cpu{n}/cpu_capacity").read_text()) for n in cores}
        largest = max(found.values())
        return {n for n, capacity in found.items() if 2 * capacity < largest}
    return set()


def _cgroup_settings(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for the process's cgroup and each above it that sets them.

    Cgroups of version 2 have no folder for each controller, so for those it is "".
    """
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controller / group.relative_to("/")
                with suppress(OSError, ValueError):  # No limit is spelled "max".
                    yield [int(x) for name in names for x in (folder / name).read_text().split()]
