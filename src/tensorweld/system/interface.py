"""Everything that tensorweld asks of an operating system, from Python and from generated code."""

from __future__ import annotations

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.values import Number, Value

WORKER_STACK_BYTES = 8 << 20
"""As on Linux. Only the pages that are touched cost memory."""


def start_of(pages: mmap.mmap) -> int:
    import numpy as np  # The command's help does without it.

    return int(np.frombuffer(pages, np.uint8).ctypes.data)


class Emitter(Protocol):
    """Writes calls of the system's C functions into generated code."""

    def call(self, name: str, *arguments: Number, bits: int = 32) -> Value:
        """Its result, of so many bits, as an int64. A number also serves as an int or a null."""

    def scratch(self, words: int) -> Value:
        """The address of 64-bit words on the stack."""

    def word(self, address: Value, position: int = 0) -> Value: ...


class System(ABC):
    triple_suffix = ""
    """Chooses the format of objects. The rest of LLVM's triple chooses the calling convention."""
    has_jit_link = True
    """LLVM's older linker may put an object's sections far apart, so needs addresses of 64 bits."""

    # Processors and memory

    @abstractmethod
    def usable_cores(self) -> int:
        """Those that the process may use, less the efficiency cores of a mixed processor."""

    def worker_cores(self) -> frozenset[int]:
        """Where workers should run, if not where the thread that starts them does."""
        return frozenset()

    @abstractmethod
    def usable_memory(self) -> int:
        """The machine's bytes, or any lower limit on the process."""

    @abstractmethod
    def features(self, reported: Mapping[str, bool]) -> Mapping[str, bool]:
        """Corrections to what LLVM has found out about the processor."""

    def on_fork(self, **handlers: Callable[[], object]) -> None:  # noqa: B027
        """As `os.register_at_fork`, where a process can fork."""

    # Pages

    @abstractmethod
    def map_pages(self, length: int, huge_bytes: int) -> mmap.mmap:
        """Zeroed and private. So many bytes at its start are worth huge pages."""

    @abstractmethod
    def map_file(self, descriptor: int, size: int) -> mmap.mmap:
        """Read-only. It shows later writes to the file, and outlasts the descriptor."""

    @abstractmethod
    def release_pages(self, pages: mmap.mmap, start: int, length: int) -> None:
        """Hand back part of what `map_file` gave, until it is read again."""

    # Files

    def open_shared(self, path: Path) -> int:
        """For reading. Others may rename or remove the file meanwhile."""
        return os.open(path, os.O_RDONLY)

    @abstractmethod
    def open_entry(self, path: Path) -> int:
        """For reading and for `touch`, without following a link or waiting for a pipe."""

    @abstractmethod
    def touch(self, descriptor: int) -> None: ...

    @abstractmethod
    def changed_ns(self, descriptor: int) -> int:
        """When a file last changed in any way. Unlike its modification time, nobody sets it."""

    def await_writers(self, descriptor: int) -> None:  # noqa: B027
        """Wait for the end of a write that is under way. It leaves the file at its start."""

    @abstractmethod
    def open_draft(self, path: Path, mode: int) -> int:
        """A new file, which `remove_if_abandoned` spares while it is open."""

    @abstractmethod
    def publish(self, descriptor: int, draft: Path, path: Path) -> None:
        """Put an open draft in the place of `path`, in one step."""

    @abstractmethod
    def remove_if_abandoned(self, draft: Path) -> None: ...

    @abstractmethod
    def inherit_rights(self, descriptor: int, path: Path) -> None:
        """Give a draft the access that `path` allows, and no more."""

    def names_a_descriptor(self, path: Path) -> bool:
        """Whoever holds the descriptor would not see a file that took the place of its own."""
        return False

    @abstractmethod
    def is_exposed(self, file: Path | int, is_parent: bool = False) -> bool:
        """Could another user change it? In a parent folder, only replacing what is there counts."""

    # Generated code. It sleeps and wakes with CPython's locks, and hears of Ctrl-C from CPython.

    @abstractmethod
    def nanoseconds(self, native: Emitter, coarse: bool) -> Value:
        """From a steady clock. A coarse one costs a few nanoseconds to read."""

    @abstractmethod
    def start_thread(self, native: Emitter, function: Value, argument: Value) -> Value:
        """Whether it has started. It knows nothing of Python, so it never delays the exit."""

    @abstractmethod
    def thread_identity(self, native: Emitter) -> Value:
        """What `threading.get_ident` gives."""

    @abstractmethod
    def yield_core(self, native: Emitter) -> None: ...

    def use_cores(self, native: Emitter, mask: Value, words: int) -> None:  # noqa: B027
        """Move this thread to the `worker_cores`, given as bits, unless there are none."""
