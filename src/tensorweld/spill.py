"""Private copies of weights, which cost no memory until they are read.

They lie in temporary files that nobody else can open, so nothing can change or truncate them.
"""

import contextlib
import io
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.system import host

LARGE_BYTES = 64 << 10
CHUNK_BYTES = 256 << 10
"""Small enough to stay in the processor's cache between being read and written."""
_WINDOW_BYTES = 64 << 20
_ALIGNMENT = 64


class Spill:
    """Its arrays outlive it. What the temporary folder has no room for is kept in memory."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._free: Array = np.empty(0, np.uint8)
        """The unused end of the latest window onto a file."""
        self._window_bytes = 0
        self._close: Callable[[], object] = lambda: None

    def copy(self, source: IO[bytes], start: int, length: int) -> Array:
        """Read-only bytes. A source that ends too early raises EOFError."""
        if length >= LARGE_BYTES and not isinstance(source, io.BytesIO):  # That may be a secret.
            with contextlib.suppress(OSError):
                return self._on_disk(source, start, length)
        source.seek(start)
        return np.frombuffer(_read(source, length), np.uint8)

    def _on_disk(self, source: IO[bytes], start: int, length: int) -> Array:
        if shutil.disk_usage(tempfile.gettempdir()).free < length + _WINDOW_BYTES:
            raise OSError("others need the folder too")
        if self._file is None or length > len(self._free):
            self._next_window(max(length + -length % mmap.PAGESIZE, _WINDOW_BYTES))
        assert self._file
        self._file.seek(self._window_bytes - len(self._free))
        source.seek(start)
        for left in range(length, 0, -CHUNK_BYTES):
            if self._file.write(chunk := _read(source, min(left, CHUNK_BYTES))) < len(chunk):
                raise OSError("the folder is full")
        array, self._free = self._free[:length], self._free[length + -length % _ALIGNMENT :]
        return array

    def _next_window(self, size: int) -> None:
        """Each has a file of its own, since not every system lets a mapped file grow."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.truncate(size)
            self._free = np.frombuffer(host.map_file(file.fileno(), size), np.uint8)
            self._file, self._window_bytes = file, size
            self._close()
            self._close = weakref.finalize(self, stack.pop_all().close)


def _read(source: IO[bytes], count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise EOFError
    return data
