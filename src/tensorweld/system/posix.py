"""What Linux and macOS share."""

from __future__ import annotations

import ctypes
import fcntl
import grp
import mmap
import os
import pwd
import resource
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorweld.system.interface import Emitter, System, start_of

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.values import Value

_MAP_FIXED = 0x10


@cache
def c_function(name: str, *signature: Any) -> Callable[..., Any]:
    """The first type is the result's."""
    return ctypes.CFUNCTYPE(*signature)((name, ctypes.CDLL(None)))


class Posix(System):
    fine_clock: int
    coarse_clock: int

    def usable_memory(self) -> int:
        machine = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
        return machine if address_space == resource.RLIM_INFINITY else min(machine, address_space)

    def on_fork(self, **handlers: Callable[[], object]) -> None:
        os.register_at_fork(**handlers)

    def map_pages(self, length: int, huge_bytes: int) -> mmap.mmap:
        return mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)

    def map_file(self, descriptor: int, size: int) -> mmap.mmap:
        """Python's own mapping of a file holds a descriptor, so this lays one over blank pages."""
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        address, number, long = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
        map_at = c_function("mmap", address, address, long, number, number, number, long)
        start, flags = start_of(pages), mmap.MAP_SHARED | _MAP_FIXED
        if map_at(start, size, mmap.PROT_READ, flags, descriptor, 0) != start:
            raise OSError("the file cannot be mapped")
        return pages

    def release_pages(self, pages: mmap.mmap, start: int, length: int) -> None:
        pages.madvise(mmap.MADV_DONTNEED, start, length)

    def open_entry(self, path: Path) -> int:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)

    def touch(self, descriptor: int) -> None:
        os.utime(descriptor)

    def changed_ns(self, descriptor: int) -> int:
        return os.fstat(descriptor).st_ctime_ns

    def await_writers(self, descriptor: int) -> None:
        with suppress(OSError):  # This seek needs the lock that a write holds.
            os.lseek(descriptor, 0, os.SEEK_DATA)
        os.lseek(descriptor, 0, os.SEEK_SET)

    def open_draft(self, path: Path, mode: int) -> int:
        return self._locked(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode))

    def _locked(self, descriptor: int) -> int:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def publish(self, descriptor: int, draft: Path, path: Path) -> None:
        draft.replace(path)

    def remove_if_abandoned(self, draft: Path) -> None:
        with suppress(OSError), open(os.open(draft, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()

    def inherit_rights(self, descriptor: int, path: Path) -> None:
        """The owner and the group too, as far as this user may."""
        status = path.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.fchown(descriptor, owner, group)
        with suppress(PermissionError):  # Some file systems have no modes.
            self._copy_mode(descriptor, path)
            if os.fstat(descriptor).st_gid != status.st_gid:  # Another group must not gain by it.
                os.fchmod(descriptor, status.st_mode & 0o707)

    def _copy_mode(self, descriptor: int, path: Path) -> None:
        os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))

    def names_a_descriptor(self, path: Path) -> bool:
        return os.path.abspath(path).startswith(
            ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
        )

    def is_exposed(self, file: Path | int, is_parent: bool = False) -> bool:
        """Others may add to a sticky parent, such as /tmp, but cannot replace what is ours."""
        status = os.fstat(file) if isinstance(file, int) else file.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return True
        if is_parent and status.st_mode & stat.S_ISVTX:
            return False
        shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid, os.geteuid())
        return bool(shared or status.st_mode & stat.S_IWOTH)

    def nanoseconds(self, native: Emitter, coarse: bool) -> Value:
        clock = self.coarse_clock if coarse else self.fine_clock
        native.call("clock_gettime", clock, time := native.scratch(2))
        return native.word(time) * 10**9 + native.word(time, 1)

    def start_thread(self, native: Emitter, function: Value, argument: Value) -> Value:
        return native.call("pthread_create", native.scratch(1), 0, function, argument).equals(0)

    def thread_identity(self, native: Emitter) -> Value:
        return native.call("PyThread_get_thread_ident", bits=64)

    def yield_core(self, native: Emitter) -> None:
        native.call("sched_yield")


@cache
def _is_own_group(group_id: int, user_id: int) -> bool:
    """Many systems give each user a group of that name, and make new folders writable by it."""
    with suppress(KeyError):
        user, group = pwd.getpwuid(user_id).pw_name, grp.getgrgid(group_id)
        return user_id != 0 and group.gr_name == user and set(group.gr_mem) <= {user}
    return False
