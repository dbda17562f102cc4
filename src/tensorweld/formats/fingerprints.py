"""Reading users' files, while noting which version of each was read."""

import contextlib
import hashlib
import io
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, TypeVar

from tensorweld.errors import ModelError, TensorweldError
from tensorweld.system import host

T = TypeVar("T")
_SMALL_FILE_BYTES = 1 << 20
_ATTEMPTS = 3
_LISTED: ContextVar[set[Path] | None] = ContextVar("listed", default=None)


class SourceFiles:
    """The files that one model is read from."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, str] = {}
        """By absolute path, text that changes whenever the file does. A pipe has none."""
        self.on_disk = True
        """Whether every file was, so that the weights may be stored there again."""
        self._latest: tuple[Path, bytes] | None = None

    def open(self, path: Path) -> BinaryIO:
        """A small file, or one that is not on disk, comes as a `BytesIO`."""
        if self._latest and self._latest[0] == path:
            return io.BytesIO(self._latest[1])
        if (listed := _LISTED.get()) is not None:
            listed.add(path)
        status = path.stat()
        on_disk = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
        file = open(path, "rb", opener=lambda *_: host.open_shared(path))  # noqa: SIM115
        if on_disk and status.st_size > _SMALL_FILE_BYTES:
            self.fingerprints.setdefault(str(path.absolute()), _settled_status(file))
            return file
        with file:
            contents = b"" if stat.S_ISCHR(status.st_mode) else file.read()  # That may never end.
        if on_disk:
            self.fingerprints.setdefault(str(path.absolute()), hashlib.sha256(contents).hexdigest())
        self.on_disk &= on_disk
        self._latest = path, contents
        return io.BytesIO(contents)


@contextlib.contextmanager
def listing_sources() -> Iterator[set[Path]]:
    """Collects the files that models are read from, or that their cached plans are checked with."""
    token = _LISTED.set(listed := set[Path]())
    try:
        yield listed
    finally:
        _LISTED.reset(token)


def _settled_status(file: BinaryIO) -> str:
    status, changed = os.fstat(file.fileno()), host.changed_ns(file.fileno())
    # A second change within one tick of the file system's clock would not show, so let it pass.
    tick = 0.02 if changed % 10**9 else 2
    if 0 <= (age := time.time() - changed / 1e9) < tick:
        time.sleep(tick - age)
    host.await_writers(file.fileno())  # A long write stamps the file as it starts.
    return repr((status.st_ino, status.st_size, status.st_mtime_ns, changed))


def are_current(fingerprints: Mapping[str, str]) -> bool:
    """Whether these paths still lead to the versions that were read."""
    now = SourceFiles()
    with contextlib.suppress(OSError):
        for path in filter(os.path.isfile, fingerprints):
            now.open(Path(path)).close()
    return now.fingerprints == fingerprints


def read_steadily(read: Callable[[SourceFiles], T], name: str) -> tuple[T, SourceFiles]:
    """Read again if any file changed meanwhile, since the result may then mix two versions."""
    for _ in range(_ATTEMPTS):
        files = SourceFiles()
        try:
            result = read(files)
        except TensorweldError:
            if are_current(files.fingerprints):
                raise
        else:
            if are_current(files.fingerprints):
                return result, files
        if not files.on_disk:  # A pipe gives its contents only once.
            break
    raise ModelError(
        f"{name} or its external data kept changing while it was read. "
        "Try again once it has been written."
    )
