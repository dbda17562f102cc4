"""Writing a file so that it is there whole, or not at all."""

import errno
import glob
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tensorweld.system import host

PARTIAL = ".partial"
_TAG_BYTES = 6


class Draft:
    """A new file for `path`, which takes its place when it is published."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._partial = path.with_name(f"{_prefix(path)}{os.urandom(_TAG_BYTES).hex()}{PARTIAL}")
        self.file = os.fdopen(host.open_draft(self._partial, mode), "w+b")

    def publish(self) -> None:
        self.file.flush()
        host.publish(self.file.fileno(), self._partial, self._path)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        with self.file:
            self._partial.unlink(missing_ok=True)


def _prefix(path: Path) -> str:
    return f".{os.fsdecode(os.fsencode(path.name)[:64])}."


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
    if old and host.names_a_descriptor(path):
        old.truncate(0)
        yield old
        return
    if old:
        old.close()
    with Draft(real, 0o600 if old else 0o666) as draft:
        yield draft.file
        draft.file.flush()
        os.fsync(draft.file.fileno())
        with suppress(FileNotFoundError):
            host.inherit_rights(draft.file.fileno(), real)
        draft.publish()


def _remove_abandoned(path: Path) -> None:
    """Remove the drafts of killed processes."""
    pattern = glob.escape(str(path.with_name(_prefix(path)))) + "[0-9a-f]" * 2 * _TAG_BYTES
    for partial in glob.glob(pattern + PARTIAL):
        host.remove_if_abandoned(Path(partial))
