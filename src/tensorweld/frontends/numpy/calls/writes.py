"""What a recording that writes to its call's arrays relies on, checked again at each call."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.frontends.overlap import Group, groups_among, region_of


class Access(Enum):
    WRITABLE = auto()
    READ_ONLY = auto()
    REPEATING = auto()
    """Its elements may overlap one another."""


def access_to(x: Any) -> Access:
    if isinstance(x, np.ndarray):
        flags = x.flags
        if not flags.writeable:
            return Access.READ_ONLY
        if flags.forc:
            return Access.WRITABLE
    elif not hasattr(x, "__iadd__"):  # Such as JAX's arrays, which never change.
        return Access.READ_ONLY
    return Access.REPEATING if region_of(x).pattern.may_repeat else Access.WRITABLE


class WriteGuard:
    def __init__(self, call: Call, targets: Collection[int]) -> None:
        """`targets` are the leaves that the function has tried to write to."""
        self._labels = call.labels
        self._access = [(slot, access_to(call.given[slot])) for slot in targets]
        self.written = {slot for slot, access in self._access if access is Access.WRITABLE}
        slots = self._slots = [n for n, x in enumerate(call.leaves) if isinstance(x, np.ndarray)]
        self._positions = {n for n, slot in enumerate(slots) if slot in self.written}
        self._groups = self._groups_in(call.given)
        self.groups = [Group(tuple(slots[n] for n in found), how) for found, how in self._groups]

    def _groups_in(self, leaves: Sequence[Any]) -> list[Group]:
        if len(self._slots) < 2 or not self.written:
            return []
        return groups_among([leaves[slot] for slot in self._slots], self._positions)

    def check(self, leaves: Sequence[Any]) -> None:
        for slot, access in self._access:
            if access_to(leaves[slot]) is not access:
                raise Stale(f"whether {self._labels[slot]!r} can be written to changed")
        if self._groups_in(leaves) != self._groups:
            raise Stale("which arrays overlap one that is written to changed")
