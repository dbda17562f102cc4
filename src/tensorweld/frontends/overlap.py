"""Which arrays of a call share memory with one that the call writes to."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.pages import address_of

_MOST_WORK: Any = 100_000
"""Exact overlap is a hard problem. Arrays that take more steps than this count as overlapping."""
_FEW_PAIRS = 32
"""Comparing so many pairs is quicker than finding the arrays' addresses and sorting them."""


class Pattern(NamedTuple):
    """Where an array's elements lie, in bytes from its first one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    low: int
    high: int
    may_repeat: bool
    """Whether two elements could be in one place. No slice or transpose makes that so."""


class Region(NamedTuple):
    address: int
    pattern: Pattern


class Overlap(Enum):
    IDENTICAL = auto()
    WHOLE_ELEMENTS = auto()
    """All the arrays are views of one vector, which no other array reaches into."""
    UNEVEN = auto()


class Group(NamedTuple):
    members: tuple[int, ...]
    overlap: Overlap


@lru_cache(maxsize=4096)
def _pattern(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Pattern:
    strides = tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
    low, high, may_repeat = 0, itemsize, False
    for step, size in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        may_repeat |= size > 1 and abs(step) < high - low
        low, high = low + min(step, 0) * (size - 1), high + max(step, 0) * (size - 1)
    extent = (0, 0, False) if 0 in shape else (low, high, may_repeat)
    return Pattern(shape, strides, itemsize, *extent)


def region_of(x: Any) -> Region:
    if isinstance(x, np.ndarray):
        return Region(address_of(x), _pattern(x.shape, x.strides, x.itemsize))
    x = x if hasattr(x, "data_ptr") else import_module("torch").from_dlpack(x)
    strides = tuple(step * x.itemsize for step in x.stride())
    return Region(x.data_ptr(), _pattern(tuple(x.shape), strides, x.itemsize))


def array_at(region: Region, keeping: object = None) -> Array:
    """An array of raw elements there, which keeps `keeping` alive."""
    address, pattern = region
    interface = {"version": 3, "data": (address, False), "typestr": f"|V{pattern.itemsize}"}
    layout = {"shape": pattern.shape, "strides": pattern.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | layout, keeping=keeping))


def span_of(regions: Sequence[Region]) -> Region:
    """The shortest vector that holds them all."""
    low = min(address + pattern.low for address, pattern in regions)
    high = max(address + pattern.high for address, pattern in regions)
    itemsize = regions[0].pattern.itemsize
    return Region(low, _pattern(((high - low) // itemsize,), (itemsize,), itemsize))


def groups_among(arrays: Sequence[Any], written: Collection[int]) -> list[Group]:
    """By position. An array that is in no group is apart from every other that is written."""
    if _have_distinct_owners(arrays) or _are_few_and_apart(arrays, written):
        return []
    regions = list(map(region_of, arrays))
    groups = []
    for run in _runs(regions):
        if len(run) > 1 and any(n in written for n in run):
            # Moved to a fixed address, so that arrays which lie alike are compared only once.
            shift = regions[run[0]].address - (1 << 48)
            moved = [(Region(regions[n].address - shift, regions[n][1]), n in written) for n in run]
            for members, overlap in _exact_groups(tuple(moved)):
                groups.append(Group(tuple(run[n] for n in members), overlap))
    return sorted(groups)


def _have_distinct_owners(arrays: Sequence[Any]) -> bool:
    owners = set()
    for x in arrays:
        if type(x) is np.ndarray and x.base is not None:
            x = x.base
        if type(x) is not np.ndarray or not x.flags.owndata:
            return False
        owners.add(id(x))
    return len(owners) == len(arrays)


def _are_few_and_apart(arrays: Sequence[Any], written: Collection[int]) -> bool:
    is_quick = len(arrays) * len(written) <= _FEW_PAIRS and set(map(type, arrays)) == {np.ndarray}
    return is_quick and not _any_share(arrays, written)


def _any_share(arrays: Sequence[Array], written: Collection[int]) -> bool:
    pairs = ((arrays[n], x) for n in written for other, x in enumerate(arrays) if other != n)
    return any(np.may_share_memory(a, b, _MOST_WORK) for a, b in pairs)


def _runs(regions: Sequence[Region]) -> Iterator[list[int]]:
    """The positions of each set of regions whose extents lap over one another."""
    extents = [(at + x.low, at + x.high, n) for n, (at, x) in enumerate(regions) if x.high]
    run: list[int] = []
    end = 0
    for low, high, position in sorted(extents):
        if low >= end:
            yield sorted(run)
            run = []
        run.append(position)
        end = max(end, high)
    yield sorted(run)


@lru_cache(maxsize=1024)
def _exact_groups(run: tuple[tuple[Region, bool], ...]) -> list[Group]:
    alike: dict[Region, list[int]] = {}
    for position, (region, _) in enumerate(run):
        alike.setdefault(region, []).append(position)
    written = {region for region, is_written in run if is_written}
    if not _any_share(list(map(array_at, alike)), [n for n, x in enumerate(alike) if x in written]):
        return [Group(tuple(alike[x]), Overlap.IDENTICAL) for x in written if len(alike[x]) > 1]
    first = next(iter(alike))
    itemsize = first.pattern.itemsize
    is_even = all(
        pattern.itemsize == itemsize
        and not any(step % itemsize for step in (address - first.address, *pattern.strides))
        for address, pattern in alike
    )
    return [Group(tuple(range(len(run))), Overlap.WHOLE_ELEMENTS if is_even else Overlap.UNEVEN)]
