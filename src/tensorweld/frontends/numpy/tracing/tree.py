"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from tensorweld.limits import MOST_VALUES

Structure: TypeAlias = tuple[type, tuple[Hashable, ...] | None, tuple["Structure", ...]] | None
"""A container's type, its keys if it has any, and its items' structures. None is a leaf."""

_CONTAINERS = frozenset({tuple, list, dict, OrderedDict})


def is_container(value: Any) -> bool:
    kind = type(value)
    return kind in _CONTAINERS or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def flatten(value: Any, leaves: list[Any], records: bool = False) -> Structure:
    """Append the leaves of `value`. With `records`, a dataclass is a container too."""
    kind = type(value)
    if kind is np.ndarray:
        leaves.append(value)
        return None
    if is_container(value):
        keys, items = (tuple(value), value.values()) if isinstance(value, dict) else (None, value)
    elif records and dataclasses.is_dataclass(kind):
        kind = value.__class__  # Not the subclass that a trace may have given it.
        keys = tuple(field.name for field in dataclasses.fields(value))
        items = [getattr(value, name) for name in keys]
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([flatten(item, leaves, records) for item in items])


def is_huge(value: Any) -> bool:
    """Whether it holds too many Python values to go through at every call."""
    pending, count, seen = [value], 0, set()
    while pending and count <= MOST_VALUES:
        if issubclass(type(x := pending.pop()), list | tuple | dict | set | deque):
            if id(x) in seen:
                continue
            seen.add(id(x))
            items = x.values() if isinstance(x, dict) else x
            pending += islice(items, 4 * MOST_VALUES)
        else:
            count += not issubclass(type(x), np.ndarray)
    return count > MOST_VALUES


def items_of(value: Any) -> Iterable[Any]:
    """Of a container or a dataclass."""
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value.values() if isinstance(value, dict) else list(value)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return sequence_of(kind, items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    record: Any = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, str(name), item)
    return record


def sequence_of(kind: Any, items: Iterable[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_fields") else kind(items)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(value, leaves, records=True)
    return leaves


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    leaves: list[Any] = []
    structure = flatten(value, leaves, records=True)
    return unflatten(structure, map(function, leaves))


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How Python would spell each leaf."""
    if structure is None:
        yield root
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from paths(child, f"{root}[{key!r}]")
