"""Writing a file so that it is there whole, or not at all."""

import errno
import fcntl
import glob
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
_TAG_BYTES = 6
_OPEN_FILES = "/proc/self/fd"


class Draft:
    """A new file for `path`. Where the system allows, it has no name until it is published."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._partial = path.with_name(f"{_prefix(path)}{os.urandom(_TAG_BYTES).hex()}{PARTIAL}")
        unnamed = _open_unnamed(path.parent, mode)
        self._is_named = unnamed is None
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        self.file = os.fdopen(unnamed or os.open(self._partial, flags, mode), "w+b")
        with suppress(OSError):  # Tells `_remove_abandoned` that the writer lives.
            fcntl.flock(self.file, fcntl.LOCK_EX)

    def publish(self) -> None:
        self.file.flush()
        if not self._is_named:
            # Only when given some descriptor does Python make the call that follows links.
            descriptor = self.file.fileno()
            os.link(f"{_OPEN_FILES}/{descriptor}", self._partial, src_dir_fd=descriptor)
        self._partial.replace(self._path)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        with self.file:
            self._partial.unlink(missing_ok=True)


def _prefix(path: Path) -> str:
    return f".{os.fsdecode(os.fsencode(path.name)[:64])}."


def _open_unnamed(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    return None


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but a failure or a crash leaves an ordinary file as it was."""
    try:
        with ExitStack() as stack:
            old = None
            with suppress(FileNotFoundError):
                old = stack.enter_context(os.fdopen(os.open(path, os.O_WRONLY), "wb"))
            yield stack.enter_context(_in_place_of(old, path))
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


@contextmanager
def _in_place_of(old: BinaryIO | None, path: Path) -> Iterator[BinaryIO]:
    status = old and os.fstat(old.fileno())
    if old and status and not stat.S_ISREG(status.st_mode):
        yield old
        return
    if status and not status.st_mode & 0o222:  # Root may open it, but somebody meant to keep it.
        raise PermissionError(errno.EACCES, "The file is read-only")
    _remove_abandoned(real := Path(os.path.realpath(path)))
    if old and _names_a_descriptor(path):
        old.truncate(0)
        yield old
        return
    with Draft(real, 0o600 if old else 0o666) as draft:
        yield draft.file
        draft.file.flush()
        os.fsync(draft.file.fileno())
        with suppress(FileNotFoundError):
            _inherit(draft.file.fileno(), real)
        draft.publish()


def _names_a_descriptor(path: Path) -> bool:
    """Whoever holds the descriptor would not see a file that took the place of its own."""
    return os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/"))


def _inherit(descriptor: int, path: Path) -> None:
    """Take a file's mode and access list, and its owner and group as far as this user may."""
    status = path.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(PermissionError):  # Some file systems have no modes.
        shutil.copystat(path, descriptor)  # type: ignore[arg-type]
        if os.fstat(descriptor).st_gid != status.st_gid:  # Another group must not gain by it.
            os.fchmod(descriptor, status.st_mode & 0o707)
    os.utime(descriptor)


def _remove_abandoned(path: Path) -> None:
    """Remove the drafts of killed processes, which are those that nobody has locked."""
    pattern = glob.escape(str(path.with_name(_prefix(path)))) + "[0-9a-f]" * 2 * _TAG_BYTES
    for partial in glob.glob(pattern + PARTIAL):
        with suppress(OSError), open(os.open(partial, os.O_RDWR | os.O_NOFOLLOW), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(partial)
