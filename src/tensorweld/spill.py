"""Private copies of weights, which cost no memory until they are read.

They lie in a temporary file that has no name, so nothing can change or truncate them.
"""

import contextlib
import ctypes
import io
import mmap
import os
import tempfile
import weakref
from typing import IO

import numpy as np

from tensorweld.ir.dtype import Array

LARGE_BYTES = 64 << 10
CHUNK_BYTES = 256 << 10
"""Small enough to stay in the processor's cache between being read and written."""
_WINDOW_BYTES = 64 << 20
_ALIGNMENT = 64
_MAP_FIXED = 0x10


class Spill:
    """Its arrays outlive it. What the temporary folder has no room for is kept in memory."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._free: Array = np.empty(0, np.uint8)
        """The unused end of the latest window onto the file."""
        self._mapped_bytes = 0

    def copy(self, source: IO[bytes], start: int, length: int) -> Array:
        """Read-only bytes. A source that ends too early raises EOFError."""
        if length >= LARGE_BYTES and not isinstance(source, io.BytesIO):  # That may be a secret.
            with contextlib.suppress(OSError):
                return self._on_disk(source, start, length)
        source.seek(start)
        return np.frombuffer(_read(source, length), np.uint8)

    def _on_disk(self, source: IO[bytes], start: int, length: int) -> Array:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        descriptor = self._file.fileno()
        disk = os.fstatvfs(descriptor)
        if disk.f_bavail * disk.f_frsize < length + _WINDOW_BYTES:
            raise OSError("others need the folder too")
        if length > len(self._free):
            size = max(length + -length % mmap.ALLOCATIONGRANULARITY, _WINDOW_BYTES)
            os.ftruncate(descriptor, self._mapped_bytes + size)
            self._free = _window(descriptor, self._mapped_bytes, size)
            self._mapped_bytes += size
        self._file.seek(self._mapped_bytes - len(self._free))
        source.seek(start)
        for left in range(length, 0, -CHUNK_BYTES):
            if self._file.write(chunk := _read(source, min(left, CHUNK_BYTES))) < len(chunk):
                raise OSError("the folder is full")
        array, self._free = self._free[:length], self._free[length + -length % _ALIGNMENT :]
        return array


def _read(source: IO[bytes], count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise EOFError
    return data


def _window(descriptor: int, offset: int, size: int) -> Array:
    """Python's own mapping of a file holds a descriptor, so this lays one over blank pages."""
    window = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    address, number = ctypes.c_void_p, ctypes.c_int
    map_at = ctypes.CFUNCTYPE(address, address, ctypes.c_size_t, *[number] * 3, ctypes.c_int64)(
        ("mmap", ctypes.CDLL(None))
    )
    start, flags = window.ctypes.data, mmap.MAP_SHARED | _MAP_FIXED
    if map_at(start, size, mmap.PROT_READ, flags, descriptor, offset) != start:
        raise OSError("the temporary file cannot be mapped")
    return window
