"""Copies of a function and of what it captures, with stand-ins in place of some of the values.

The user's own globals and objects are never patched, because other threads may be reading them.
"""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensorweld.frontends.numpy import tree
from tensorweld.frontends.numpy.captures import Holder
from tensorweld.frontends.numpy.scalars import plain
from tensorweld.frontends.numpy.tracer import Tracer


def out_of_reach(holders: dict[int, Holder]) -> set[int]:
    """The values that the function can also get at through something that cannot be copied."""
    found = {key for key, holder in holders.items() if not holder.can_copy}
    pending = list(found)
    while pending:
        for part in map(id, holders[pending.pop()].parts.values()):
            if part not in found:
                found.add(part)
                pending += [part] if part in holders else []
    return found


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | dict):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {name: filled[name] for name in filled if name[:2] != "__"} | getattr(
        value, "__dict__", {}
    )


def _put(target: Any, items: Iterable[tuple[Any, Any]]) -> None:
    for name, item in items:
        if isinstance(target, list):
            target[name : name + 1] = [item]
        elif isinstance(target, dict):
            target[name] = item
        else:
            object.__setattr__(target, name, item)


def _restore_arrays(holder: Holder) -> Iterator[str]:
    """Undo a function's assignments of traced arrays to `global` and `nonlocal` arrays."""
    function = holder.value
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, before in holder.parts.items():
        if not isinstance(before, np.ndarray):
            continue
        if name in cells and type(cells[name].cell_contents) is Tracer:
            cells[name].cell_contents = before
            yield name
        elif type(function.__globals__.get(name)) is Tracer:
            function.__globals__[name] = before
            yield name


class Copies:
    def __init__(self, holders: dict[int, Holder], stand_ins: dict[int, Any]) -> None:
        self._holders = holders
        self._made = dict(stand_ins)
        self._written: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._changing = set(stand_ins)
        count = -1
        while count != len(self._changing):
            count = len(self._changing)
            for key, holder in reversed(holders.items()):
                if holder.can_copy and self._changing & set(map(id, holder.parts.values())):
                    self._changing.add(key)

    def of(self, value: Any) -> Any:
        """`value`, or a copy of it if it leads to anything that has a stand-in."""
        if id(value) in self._changing and id(value) not in self._made:
            self._made[id(value)] = self._copy(value, self._holders[id(value)].parts)
        return self._made.get(id(value), value)

    def _copy(self, value: Any, parts: dict[Any, Any]) -> Any:
        names = [name for name, part in parts.items() if id(part) in self._changing]
        if isinstance(value, FunctionType):
            return self._copy_function(value, parts, names)
        if isinstance(value, tuple):
            return tree.sequence_of(type(value), map(self.of, parts.values()))
        if isinstance(value, MethodType):
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, partial):
            function, args, keywords = map(self.of, parts.values())
            return partial(function, *args, **dict(keywords))
        if isinstance(value, ModuleType):
            twin = ModuleType(value.__name__)
            vars(twin).update(vars(value))
        else:
            twin = copy.copy(value)
        self._made[id(value)] = twin  # Before its parts, which may lead back to it.
        _put(twin, [(name, self.of(parts[name])) for name in names])
        self._written.append((value, twin, _contents(twin)))
        return twin

    def _copy_function(self, value: FunctionType, parts: dict[str, Any], names: list[str]) -> Any:
        code = value.__code__
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        cells |= {name: CellType() for name in names if name in cells}
        scope = dict(value.__globals__)
        twin = FunctionType(code, scope, value.__name__, None, tuple(cells.values()))
        self._made[id(value)] = twin
        vars(twin).update(vars(value))
        twin.__defaults__ = self.of(value.__defaults__)
        twin.__kwdefaults__ = dict(self.of(parts.get("__kwdefaults__", ()))) or value.__kwdefaults__
        for name in names:
            if name in cells:
                cells[name].cell_contents = self.of(parts[name])
            else:
                scope[name] = self.of(parts[name])
        return twin

    def write_back(self) -> str | None:
        """Repeat on the originals what the function did to the copies.

        A traced array cannot be kept. If one was stored, gives the name that it was stored under.
        """
        functions = [x for x in self._holders.values() if isinstance(x.value, FunctionType)]
        if rebound := [name for holder in functions for name in _restore_arrays(holder)]:
            return repr(rebound[0])
        for original, twin, before in self._written:
            now = _contents(twin)
            changed = {k: v for k, v in now.items() if k not in before or before[k] is not v}
            for name, item in changed.items():
                if any(type(leaf) is Tracer for leaf in tree.leaves_of(item)):
                    return f"{type(original).__name__}'s {name!r}"
            _put(original, tree.map_leaves(plain, changed).items())
        return None
