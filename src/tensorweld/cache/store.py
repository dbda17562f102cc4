"""The disk cache. Whatever goes wrong with it costs only time.

An entry appears by an atomic rename and is never changed, so nobody needs a lock.
"""

import contextlib
import hashlib
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tensorweld.cache import privacy
from tensorweld.formats.files import PARTIAL, Draft
from tensorweld.options import setting
from tensorweld.system import host

KERNELS, PLANS = KINDS = "kernels", "plans"
_DEFAULT_MEGABYTES = 8192
_DIGEST_BYTES = 32
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}|\.[0-9a-f]{{64}}\.[0-9a-f]+\{PARTIAL}")
_ABANDONED_SECONDS = 3600
_TRIMS_PER_FILL = 2000
_warned_of: set[Path] = set()


def folder() -> Path:
    if chosen := os.environ.get("TENSORWELD_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tensorweld")


def capacity() -> int:
    """In bytes. With none, nothing is written."""
    megabytes = setting("TENSORWELD_CACHE_MB", least=0)
    return (_DEFAULT_MEGABYTES if megabytes is None else megabytes) << 20


class Entry:
    """One file of the cache, named after all that its contents depend on."""

    def __init__(self, kind: str, *key: object) -> None:
        self._key = repr(key).encode()
        self._name = hashlib.sha256(self._key).digest()
        self.path = Path(os.path.realpath(folder() / kind), self._name.hex())

    def open(self) -> BinaryIO:
        """Raises OSError if there is no such entry, or if somebody else could have written it."""
        self._refuse(privacy.exposed_part(self.path.parent))
        file = os.fdopen(host.open_entry(self.path), "rb")
        if host.is_exposed(file.fileno()):
            file.close()
            self._refuse(self.path)
        with contextlib.suppress(OSError):
            host.touch(file.fileno())  # Marks it as used.
        return file

    def _refuse(self, exposed: Path | None) -> None:
        if exposed is None:
            return
        if folder() not in _warned_of:
            _warned_of.add(folder())
            warnings.warn(
                f"tensorweld does not use what is cached at {str(exposed)!r}, because other users "
                "own it or can write to it, and could have it run their code. Make it yours alone, "
                "or set TENSORWELD_CACHE_DIR to a private folder.",
                stacklevel=1,
            )
        raise PermissionError(exposed)

    def read(self) -> bytes | None:
        try:
            with self.open() as file:
                stored = file.read()
        except OSError:
            return None
        digest, masked = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return self._masked(masked) if digest == self._digest(masked) else None

    def write(self, contents: bytes) -> None:
        if capacity():
            with contextlib.suppress(OSError), self.writing() as file:
                file.write(self._digest(masked := self._masked(contents)) + masked)

    def _masked(self, contents: bytes) -> bytes:
        """Code holds a model's single numbers, so it is legible only with the key, never stored."""
        mask = hashlib.shake_256(self._key).digest(len(contents))
        return (np.frombuffer(contents, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()

    def _digest(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._key + contents).digest()

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """For contents that carry their own checksums."""
        self._refuse(privacy.exposed_part(self.path.parent))
        privacy.make_private(self.path.parent)
        self._refuse(privacy.exposed_part(self.path.parent))  # Another may have made it first.
        with Draft(self.path, 0o600) as draft:
            yield draft.file
            size = draft.file.tell()
            draft.publish()
        # Listing the cache takes a while, so a write does it with a chance that grows with its
        # size. The key serves as the dice.
        if int.from_bytes(self._name[:8]) / 2**64 * capacity() <= size * _TRIMS_PER_FILL:
            trim(capacity())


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
