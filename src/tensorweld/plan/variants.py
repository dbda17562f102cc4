"""The compilations of one program, for whichever front end it came from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensorweld.concurrency import ProcessLock

V = TypeVar("V")

_MOST_ALIKE = 64
_clock = itertools.count()


@dataclass(eq=False)
class _Kept(Generic[V]):
    variant: V
    used: int


class Variants(Generic[V]):
    """Keeps the `most` that were used last. A key narrows the search, and `fits` ends it.

    Looking takes no lock, so a call that has its variant never waits for another's compilation.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._by_key: dict[Hashable, tuple[_Kept[V], ...]] = {}
        self.making = ProcessLock()

    def under(self, key: Hashable) -> Iterator[V]:
        """The newest first."""
        return (kept.variant for kept in self._by_key.get(key, ()))

    def find(self, key: Hashable, fits: Callable[[V], object] | None = None) -> V | None:
        for kept in self._by_key.get(key, ()):
            if fits is None or fits(kept.variant):
                kept.used = next(_clock)
                return kept.variant
        return None

    def obtain(
        self, key: Hashable, make: Callable[[], V], fits: Callable[[V], object] | None = None
    ) -> V:
        """Threads that want the same new variant wait for one to make it."""
        if (variant := self.find(key, fits)) is None:
            with self.making():
                if (variant := self.find(key, fits)) is None:
                    self.add(key, variant := make())
        return variant

    def add(self, key: Hashable, variant: V) -> None:
        alike = self._by_key.get(key, ())[: _MOST_ALIKE - 1]
        self._by_key[key] = _Kept(variant, next(_clock)), *alike
        everything = [(x.used, at, x) for at, group in self._by_key.copy().items() for x in group]
        if len(everything) > self._most:
            _, at, oldest = min(everything, key=lambda entry: entry[0])
            if others := tuple(x for x in self._by_key.get(at, ()) if x is not oldest):
                self._by_key[at] = others
            else:
                self.discard(at)

    def discard(self, key: Hashable) -> bool:
        return self._by_key.pop(key, None) is not None
