"""Windows on x86-64. The layouts of the records here are those of winnt.h."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorweld.system.interface import WORKER_STACK_BYTES, Emitter, System, start_of

assert sys.platform == "win32"
import msvcrt  # noqa: E402

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.values import Value

_THIS_PROCESS, _OWN_TOKEN, _NO_HANDLE = -1, -4, -1

_READ, _WRITE, _ALL = 0x8000_0000, 0x4000_0000, 0x1000_0000
_DELETE, _READ_RIGHTS, _WRITE_RIGHTS, _WRITE_OWNER = (0x1_0000 << n for n in range(4))
_WRITE_DATA, _APPEND, _DELETE_CHILD, _WRITE_ATTRIBUTES = 0x2, 0x4, 0x40, 0x100
_REPLACING = _ALL | _DELETE | _DELETE_CHILD | _WRITE_RIGHTS | _WRITE_OWNER
_CHANGING = _REPLACING | _WRITE | _WRITE_DATA | _APPEND

_SHARE_ALL, _CREATE_NEW, _OPEN_EXISTING = 7, 1, 3
_THE_LINK_ITSELF, _FOLDERS_TOO, _DELETE_ON_CLOSE = 0x20_0000, 0x200_0000, 0x400_0000
_OWNER, _ACCESS_LIST, _ALLOWS, _FOR_CHILDREN_ONLY = 1, 4, 0, 8
_TRUSTED = ("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4")
"""The system, administrators, and two names for a file's owner."""
_SERVICES_AND_APPS = ("S-1-5-80-", "S-1-15-")
"""Windows' installer owns the system's drive. An app needs its user's right as well as its own."""

_JOB_LIMITS, _PROCESS_MEMORY_LIMIT, _JOB_MEMORY_LIMIT = 9, 0x100, 0x200
_STACK_IS_RESERVED = 0x1_0000
_TICKS_UNTIL_1970 = 116_444_736 * 10**9
_RETRY_SECONDS = [0.001 * 2**n for n in range(11)]


@cache
def _function(name: str, library: str) -> Callable[..., int]:
    function = getattr(ctypes.WinDLL(library, use_last_error=True), name)
    function.restype = ctypes.c_ssize_t if name == "CreateFileW" else ctypes.c_int
    return function  # type: ignore[no-any-return]


def _call(name: str, *arguments: Any, library: str = "kernel32", fails: int = 0) -> int:
    """Every argument has a register or a slot of 64 bits, so numbers all pass as that."""
    passed = (ctypes.c_ssize_t(x) if isinstance(x, int) else x for x in arguments)
    if (result := _function(name, library)(*passed)) == fails:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _answer(name: str, *arguments: Any, size: int = 1 << 16) -> bytes:
    """From a function of advapi32 whose last arguments are a buffer, its size and a count."""
    buffer, used = ctypes.create_string_buffer(size), ctypes.c_uint32()
    _call(name, *arguments, buffer, size, ctypes.byref(used), library="advapi32")
    return buffer.raw[: used.value or size]


def _handle(
    path: Path, access: int, share: int = _SHARE_ALL, how: int = _OPEN_EXISTING, flags: int = 0
) -> int:
    try:
        name = os.fspath(path)
        return _call("CreateFileW", name, access, share, None, how, flags, None, fails=_NO_HANDLE)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path), error.winerror) from None


@contextmanager
def _rights_handle(file: Path | int) -> Iterator[int]:
    if isinstance(file, int):
        yield msvcrt.get_osfhandle(file)
        return
    handle = _handle(file, _READ_RIGHTS, flags=_THE_LINK_ITSELF | _FOLDERS_TOO)
    try:
        yield handle
    finally:
        _call("CloseHandle", handle)


def _security(file: Path | int, parts: int) -> bytes:
    with _rights_handle(file) as handle:
        return _answer("GetKernelObjectSecurity", handle, parts)


def _account(record: bytes, at: int) -> str:
    revision, count, authority = struct.unpack_from("BB5xB", record, at)
    numbers = struct.unpack_from(f"<{count}I", record, at + 8)
    return "-".join(map(str, ("S", revision, authority, *numbers)))


@cache
def _own_account() -> str:
    """It follows a pointer to itself and a word of flags."""
    return _account(_answer("GetTokenInformation", _OWN_TOKEN, 1), 16)


def _holders(security: bytes, rights: int) -> Iterator[str]:
    """The owner, and the accounts that are granted any of these rights."""
    owner, access_list = struct.unpack_from("<4xI8xI", security)
    yield _account(security, owner) if owner and access_list else "everybody"
    at = access_list + 8
    for _ in range(struct.unpack_from("<4xH", security, access_list)[0] if access_list else 0):
        kind, flags, size, granted = struct.unpack_from("<BBHI", security, at)
        if kind == _ALLOWS and not flags & _FOR_CHILDREN_ONLY and granted & rights:
            yield _account(security, at + 8)
        at += size


class Windows(System):
    """LLVM probes the pages of a large stack frame with `__chkstk`, which ntdll exports."""

    triple_suffix, has_jit_link = "-elf", False

    def usable_cores(self) -> int:
        masks = ctypes.c_uint64(), ctypes.c_uint64()
        _call("GetProcessAffinityMask", _THIS_PROCESS, *map(ctypes.byref, masks))
        own, whole = (mask.value for mask in masks)
        records, used = ctypes.create_string_buffer(1 << 17), ctypes.c_uint32()
        with suppress(OSError, AttributeError):
            _call("GetSystemCpuSetInformation", records, len(records), ctypes.byref(used), None, 0)
        classes = [
            speed
            for group, number, speed in struct.iter_unpack(
                "<12xHB3xB13x", records.raw[: used.value]
            )
            if own in (0, whole) or (not group and own >> number & 1)
        ]
        quick = [speed for speed in classes if speed > min(classes)]
        return len(quick or classes) or own.bit_count() or os.cpu_count() or 1

    def usable_memory(self) -> int:
        _call("GlobalMemoryStatusEx", status := (ctypes.c_uint64 * 8)(64))
        job = (ctypes.c_uint64 * 18)()
        with suppress(OSError):  # The process is in none.
            _call("QueryInformationJobObject", None, _JOB_LIMITS, job, ctypes.sizeof(job), None)
        limits = {_PROCESS_MEMORY_LIMIT: job[14], _JOB_MEMORY_LIMIT: job[15]}
        return int(min([status[1], *(limit for flag, limit in limits.items() if job[2] & flag)]))

    def features(self, reported: Mapping[str, bool]) -> Mapping[str, bool]:
        """LLVM has made sure that the system saves the registers."""
        return {}

    def map_pages(self, length: int, huge_bytes: int) -> mmap.mmap:
        return mmap.mmap(-1, length)

    def map_file(self, descriptor: int, size: int) -> mmap.mmap:
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)

    def release_pages(self, pages: mmap.mmap, start: int, length: int) -> None:
        with suppress(OSError):  # It removes pages that are not locked, and then fails.
            _call("VirtualUnlock", start_of(pages) + start, min(length, len(pages) - start))

    def open_shared(self, path: Path) -> int:
        return self._descriptor(_handle(path, _READ))

    def _descriptor(self, handle: int) -> int:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def open_entry(self, path: Path) -> int:
        with suppress(PermissionError):
            return self._descriptor(
                _handle(path, _READ | _WRITE_ATTRIBUTES, flags=_THE_LINK_ITSELF)
            )
        return self._descriptor(_handle(path, _READ, flags=_THE_LINK_ITSELF))

    def touch(self, descriptor: int) -> None:
        now = ctypes.byref(ctypes.c_int64(time.time_ns() // 100 + _TICKS_UNTIL_1970))
        _call("SetFileTime", msvcrt.get_osfhandle(descriptor), None, now, now)

    def changed_ns(self, descriptor: int) -> int:
        """`st_ctime` is when the file was made. FAT keeps only the time of the last write."""
        handle, times = msvcrt.get_osfhandle(descriptor), (ctypes.c_int64 * 5)()
        _call("GetFileInformationByHandleEx", handle, 0, times, ctypes.sizeof(times))
        return int(((times[3] or times[2]) - _TICKS_UNTIL_1970) * 100)

    def open_draft(self, path: Path, mode: int) -> int:
        return self._descriptor(_handle(path, _READ | _WRITE | _WRITE_RIGHTS, how=_CREATE_NEW))

    def publish(self, descriptor: int, draft: Path, path: Path) -> None:
        """A file cannot be replaced while it is open, but readers and scanners are soon done."""
        for seconds in _RETRY_SECONDS:
            with suppress(PermissionError):
                return os.replace(draft, path)
            time.sleep(seconds)
        return os.replace(draft, path)

    def remove_if_abandoned(self, draft: Path) -> None:
        with suppress(OSError):  # Sharing with nobody fails while its writer has it open.
            flags = _DELETE_ON_CLOSE | _THE_LINK_ITSELF
            _call("CloseHandle", _handle(draft, _DELETE, share=0, flags=flags))

    def inherit_rights(self, descriptor: int, path: Path) -> None:
        handle = msvcrt.get_osfhandle(descriptor)
        with suppress(OSError):  # Some file systems have none.
            rights = _security(path, _ACCESS_LIST)
            _call("SetKernelObjectSecurity", handle, _ACCESS_LIST, rights, library="advapi32")

    def is_exposed(self, file: Path | int, is_parent: bool = False) -> bool:
        rights = _REPLACING if is_parent else _CHANGING
        if isinstance(file, Path) and file == file.parent:  # Nobody can remove a drive's root.
            rights &= ~_DELETE
        try:
            security = _security(file, _OWNER | _ACCESS_LIST)
        except PermissionError:  # A user need not be allowed to look at the folders above.
            return not is_parent
        return not all(
            account in (*_TRUSTED, _own_account()) or account.startswith(_SERVICES_AND_APPS)
            for account in _holders(security, rights)
        )

    def nanoseconds(self, native: Emitter, coarse: bool) -> Value:
        if coarse:
            return native.call("GetTickCount64", bits=64) * 10**6
        native.call("QueryPerformanceCounter", counter := native.scratch(1))
        native.call("QueryPerformanceFrequency", frequency := native.scratch(1))
        ticks, rate = native.word(counter), native.word(frequency)
        return ticks // rate * 10**9 + ticks % rate * 10**9 // rate

    def start_thread(self, native: Emitter, function: Value, argument: Value) -> Value:
        how = WORKER_STACK_BYTES, function, argument, _STACK_IS_RESERVED
        return native.call("CreateThread", 0, *how, 0, bits=64).differs(0)

    def thread_identity(self, native: Emitter) -> Value:
        return native.call("PyThread_get_thread_ident") & 0xFFFF_FFFF

    def yield_core(self, native: Emitter) -> None:
        native.call("SwitchToThread")
