"""The contents of everything that can be changed through some values, to compare and put back."""

import operator
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.captures.purity import Tripwire, is_library_class
from tensorweld.frontends.numpy.tracing.dispatch import Traced

SANDBOX = "__tensorweld_copy__"
"""Marks the globals of a function's copy, which are few enough to follow."""
_ABSENT = object()
_INERT = (Traced, Tripwire, str, bytes, int, float, complex, np.generic, Enum, type(None), range)


def _slots(kind: type) -> list[Any]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [x for x in members if type(x).__name__ == "member_descriptor"]


def _read(getter: Any, *args: Any) -> Any:
    try:
        return getter(*args)
    except (AttributeError, ValueError):
        return _ABSENT


def _class_items(kind: type) -> list[tuple[str, Any]]:
    """Python keeps caches under special names."""
    return [item for item in vars(kind).items() if not item[0].startswith("__")]


def _contents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is CellType:
        return [_read(getattr, value, "cell_contents")]
    if issubclass(kind, dict | type):
        items = dict.items(value) if issubclass(kind, dict) else _class_items(value)
        return [part for item in items for part in item]
    if issubclass(kind, list | deque | set):
        return list(value)
    return [_read(slot.__get__, value) for slot in _slots(kind)]


def _put(value: Any, contents: list[Any]) -> None:
    kind, pairs = type(value), list(zip(contents[::2], contents[1::2], strict=False))
    if kind is CellType:
        value.cell_contents = contents[0]
        if contents[0] is _ABSENT:
            del value.cell_contents
    elif issubclass(kind, type):
        for name in dict(_class_items(value)).keys() - dict(pairs):
            delattr(value, name)
        for name, part in pairs:
            if vars(value).get(name, _ABSENT) is not part:
                setattr(value, name, part)
    elif issubclass(kind, dict | list | deque | set):
        value.clear()
        if issubclass(kind, dict):
            for key, part in pairs:
                value[key] = part
        else:
            (value.update if issubclass(kind, set) else value.extend)(contents)
    else:
        for slot, part in zip(_slots(kind), contents, strict=True):
            with suppress(AttributeError):
                slot.__delete__(value) if part is _ABSENT else slot.__set__(value, part)


def _fields(value: Any) -> Iterable[Any]:
    """What it leads to, besides its contents."""
    kind = type(value)
    if kind is FunctionType:
        scope = [value.__globals__] if SANDBOX in value.__globals__ else []
        return *scope, *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
    if kind is partial:
        return value.func, value.args, value.keywords
    if issubclass(kind, tuple):
        return value  # type: ignore[no-any-return]
    if kind is MethodType:
        return value.__func__, value.__self__
    return [value.__self__] if kind is type(len) else []


class Snapshot:
    def __init__(self, roots: Iterable[Any], skipped: Collection[Any] = (), home: str = "") -> None:
        self._kept: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self.is_partial = False
        """Whether it met state that it cannot read, such as an iterator's."""
        self.ids = seen = set(map(id, skipped))
        pending = list(roots)
        while pending:
            kind = type(value := pending.pop())
            if id(value) in seen or issubclass(kind, _INERT) or _is_fixed(value, home):
                continue
            seen.add(id(value))
            if issubclass(kind, np.ndarray):
                self._arrays += [(value, value.copy())] if value.flags.writeable else []
                continue
            self.is_partial |= hasattr(kind, "__next__") or "random" in str(kind.__module__)
            self._kept.append((value, contents := _contents(value)))
            if not issubclass(kind, type):  # A class's methods would lead everywhere.
                pending += [*contents, *_fields(value), kind]
                pending += (
                    [object.__getattribute__(value, "__dict__")] if kind.__dictoffset__ else []
                )

    def _changed(self) -> list[tuple[Any, list[Any]]]:
        def differs(value: Any, old: list[Any]) -> bool:
            new = _contents(value)
            return len(new) != len(old) or any(map(operator.is_not, new, old))

        return [kept for kept in self._kept if differs(*kept)]

    def _changed_arrays(self) -> list[tuple[Any, Any]]:
        return [(x, old) for x, old in self._arrays if x.tobytes() != old.tobytes()]

    def change(self) -> str | None:
        """Words for something that has changed."""
        for value, old in self._changed():
            if isinstance(value, dict | type):
                new = _contents(value)
                before = dict(zip(old[::2], old[1::2], strict=True))
                for name, part in zip(new[::2], new[1::2], strict=True):
                    if type(name) is str and before.get(name, _ABSENT) is not part:
                        return repr(name)
            return "a variable" if type(value) is CellType else f"a {type(value).__name__}"
        return "an array that is not traced" if self._changed_arrays() else None

    def restore(self) -> None:
        for kept in self._changed():
            _put(*kept)
        for array, old in self._changed_arrays():
            array[...] = old


def _is_fixed(value: Any, home: str) -> bool:
    """Libraries keep caches, and so do our own objects. Neither is the function's effect."""
    kind = type(value)
    if issubclass(kind, type):
        return is_library_class(value, home)
    if kind is FunctionType:
        return str(value.__module__).startswith(("tensorweld.", "numpy"))
    if issubclass(kind, ModuleType):
        return SANDBOX not in vars(value)
    return str(kind.__module__).startswith("tensorweld.") and not hasattr(value, "__wrapped__")
