"""The disk cache. Whatever goes wrong with it costs only time."""

import contextlib
import hashlib
import os
from pathlib import Path

from tensorweld.runtime.files import replacing

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("TENSORWELD_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("tensorweld")


class Entry:
    """One file of the cache, named after all that its contents depend on."""

    def __init__(self, kind: str, *key: str) -> None:
        self._key = hashlib.sha256(repr(key).encode()).digest()
        self.path = folder() / kind / self._key.hex()

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return contents if digest == self._digest(contents) else None

    def write(self, contents: bytes) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(self._digest(contents) + contents)

    def _digest(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._key + contents).digest()
