"""The disk cache. Whatever goes wrong with it costs only time.

An entry appears by an atomic rename and is never changed, so nobody needs a lock.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tensorweld.backends.cpu.runtime import system
from tensorweld.formats.files import PARTIAL, replacing

KERNELS, PLANS = KINDS = "kernels", "plans"
_DEFAULT_MEGABYTES = 8192
_DIGEST_BYTES = 32
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}|\.[0-9a-f]{{64}}\.[0-9a-f]+\{PARTIAL}")
_ABANDONED_SECONDS = 3600
_SMALL_FILE_BYTES = 1 << 20
_TRIMS_PER_FILL = 2000


def folder() -> Path:
    if chosen := os.environ.get("TENSORWELD_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tensorweld")


def capacity() -> int:
    """In bytes. With none, nothing is written."""
    megabytes = system.setting("TENSORWELD_CACHE_MB", least=0)
    return (_DEFAULT_MEGABYTES if megabytes is None else megabytes) << 20


class Entry:
    """One file of the cache, named after all that its contents depend on."""

    def __init__(self, kind: str, *key: object) -> None:
        self._key = hashlib.sha256(repr(key).encode()).digest()
        self.path = folder() / kind / self._key.hex()

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        self.mark_used()
        digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return contents if digest == self._digest(contents) else None

    def write(self, contents: bytes) -> None:
        if capacity():
            with contextlib.suppress(OSError), self.writing() as file:
                file.write(self._digest(contents) + contents)

    def _digest(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._key + contents).digest()

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """For contents that carry their own checksums."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(self.path) as file:
            yield file
            size = file.tell()
        # Listing the cache takes a while, so a write does it with a chance that grows with its
        # size. The key serves as the dice.
        if int.from_bytes(self._key[:8]) / 2**64 * capacity() <= size * _TRIMS_PER_FILL:
            trim(capacity())

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)


class Stored(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def contents(kind: str) -> Iterator[Stored]:
    """Only files that the cache itself would name so: its folder may be anybody's."""
    with contextlib.suppress(OSError), os.scandir(folder() / kind) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if _OWN_NAME.fullmatch(entry.name):
                    yield Stored(entry.stat().st_mtime, entry.stat().st_size, Path(entry))


def trim(most_bytes: int) -> None:
    """Keep what was used last and fits, and drop what killed processes left half written."""
    room = most_bytes
    for last_used, nbytes, path in sorted((x for k in KINDS for x in contents(k)), reverse=True):
        abandoned = path.suffix == PARTIAL and last_used < time.time() - _ABANDONED_SECONDS
        if abandoned or nbytes > room or not most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            room -= nbytes


def fingerprint(path: Path) -> str:
    """Text that changes whenever the file does. A large file is not read for it."""
    status = path.stat()
    if status.st_size <= _SMALL_FILE_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    # A second change within one tick of the file system's clock would not show, so let it pass.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if 0 <= (age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    return repr((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
