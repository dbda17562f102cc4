"""Keeps what Triton compiles for us in our cache.

Its own shows each kernel's source to other users, and runs whatever is put there.
"""

import marshal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from tensorweld.cache import store

_SCRATCH: ContextVar[str | None] = ContextVar("scratch", default=None)
_USUAL = knobs.cache.manager_class or FileCacheManager


class _Manager(FileCacheManager):  # type: ignore[misc]
    """Triton works on files, so they pass through a scratch folder."""

    def __init__(self, key: str, scratch: str) -> None:
        self.key, self.cache_dir, self.lock_path = key, scratch, scratch
        self._entry = store.Entry(store.KERNELS, "triton", key, marshal.version)

    def get_group(self, filename: str) -> dict[str, str] | None:
        if (stored := self._entry.read()) is None:
            return None
        return {name: self.put(data, name) for name, data in marshal.loads(stored).items()}

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self._entry.write(marshal.dumps({name: Path(x).read_bytes() for name, x in group.items()}))


def _manager(key: str, **purpose: bool) -> Any:
    """The setting is for the whole process, whose other users of Triton must see no change."""
    scratch = _SCRATCH.get()
    return _Manager(key, scratch) if scratch and not purpose else _USUAL(key, **purpose)


knobs.cache.manager_class = _manager


@contextmanager
def in_our_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="tensorweld-") as scratch:
        token = _SCRATCH.set(scratch)
        try:
            yield
        finally:
            _SCRATCH.reset(token)
