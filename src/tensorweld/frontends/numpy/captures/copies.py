"""Copies of a function and of what it captures, with stand-ins in place of some of the values.

The user's own globals and objects are never patched, because other threads may be reading them.
"""

import copy
from abc import ABCMeta
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.captures.bytecode import facts_of
from tensorweld.frontends.numpy.captures.survey import Holder, Wrapper, content_of, is_pure_python
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.scalars import plain
from tensorweld.frontends.numpy.tracing.tracer import Tracer

_METHODS = (FunctionType, staticmethod, classmethod, property, Wrapper)
_HOOKS = frozenset({"__init_subclass__", "__del__"})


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


def _can_subclass(kind: type) -> bool:
    """Whether a subclass, and a second instance, can come and go unnoticed."""
    hooked = any(_HOOKS & vars(base).keys() for base in kind.__mro__[:-1])
    return type(kind) in (type, ABCMeta) and is_pure_python(kind) and not hooked


def _is_instance(holder: Holder) -> bool:
    """Whether it is an object of a class of the user's."""
    return holder.parts.get("__class__") is type(holder.value)


def _shallow_copy(value: Any) -> Any:
    """`copy.copy` runs a class's own hooks, and recurses in a `__getattr__` that delegates."""
    has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
    if isinstance(value, ModuleType):
        twin = ModuleType(value.__name__)
    elif isinstance(value, Wrapper) or has_slots or not is_pure_python(type(value)):
        return copy.copy(value)
    else:
        twin = object.__new__(type(value))
    getattr(twin, "__dict__", {}).update(getattr(value, "__dict__", {}))
    return twin


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, FunctionType):
        cells = _cells(value)
        return {
            name: content_of(cells[name]) if name in cells else value.__globals__.get(name)
            for name in facts_of(value.__code__).augmented
        }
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
        elif isinstance(target, FunctionType) and name in _cells(target):
            _cells(target)[name].cell_contents = item
        elif isinstance(target, FunctionType):
            target.__globals__[name] = item
        else:
            object.__setattr__(target, name, item)


def _restore_arrays(holder: Holder) -> Iterator[str]:
    """Undo a function's assignments of traced arrays to `global` and `nonlocal` arrays."""
    function = holder.value
    cells = _cells(function)
    for name, before in holder.parts.items():
        if not isinstance(before, np.ndarray):
            continue
        if name in cells and type(cells[name].cell_contents) is Tracer:
            cells[name].cell_contents = before
            yield name
        elif type(function.__globals__.get(name)) is Tracer:
            function.__globals__[name] = before
            yield name


def _changes(value: Any, before: dict[Any, Any]) -> dict[Any, Any]:
    return {k: v for k, v in _contents(value).items() if k not in before or before[k] is not v}


def _holds_tracer(value: Any) -> bool:
    return any(type(leaf) is Tracer for leaf in tree.leaves_of(value))


def _restore_attributes(value: Any, before: dict[str, Any]) -> Iterator[str]:
    """Undo assignments of traced arrays to the attributes of an object that was not copied."""
    for name, item in _changes(value, before).items():
        if _holds_tracer(item):
            if name in before:
                object.__setattr__(value, name, before[name])
            else:
                object.__delattr__(value, name)
            yield f"{type(value).__name__}'s {name!r}"


class Copies:
    def __init__(
        self, holders: dict[int, Holder], stand_ins: dict[int, Any], methods: bool = False
    ) -> None:
        """With `methods`, an object's copy is of a subclass, which has copies of the methods."""
        self._holders, self._methods = holders, methods
        self._made = dict(stand_ins)
        self._subclasses: dict[type, type] = {}
        self._written: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._changing = set(stand_ins)
        count = -1
        while count != len(self._changing):
            count = len(self._changing)
            for key, holder in reversed(holders.items()):
                if not isinstance(holder.value, type) and self._changing_parts(holder):
                    self._changing.add(key)
        self._exposed = [
            (holder.value, _contents(holder.value))
            for holder in holders.values()
            if _is_instance(holder) or type(holder.value) is SimpleNamespace
        ]

    def _changing_parts(self, holder: Holder) -> list[Any]:
        if not holder.can_copy:
            return []
        names = [name for name, part in holder.parts.items() if id(part) in self._changing]
        kind = type(holder.value)
        if self._methods and _is_instance(holder) and _can_subclass(kind):
            names += ["__class__"] if any(map(self._changing_methods, kind.__mro__)) else []
        return names

    def _changing_methods(self, kind: type) -> dict[str, Any]:
        own = vars(kind).items()
        return {name: x for name, x in own if id(x) in self._changing and isinstance(x, _METHODS)}

    def of(self, value: Any) -> Any:
        """`value`, or a copy of it if it leads to anything that has a stand-in."""
        if id(value) in self._changing and id(value) not in self._made:
            self._made[id(value)] = self._copy(value, self._holders[id(value)])
        return self._made.get(id(value), value)

    def _copy(self, value: Any, holder: Holder) -> Any:
        parts, names = holder.parts, self._changing_parts(holder)
        if isinstance(value, FunctionType):
            return self._copy_function(value, parts, names)
        if isinstance(value, tuple):
            return tree.sequence_of(type(value), map(self.of, parts.values()))
        if isinstance(value, MethodType):
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, partial):
            function, args, keywords = map(self.of, parts.values())
            return partial(function, *args, **dict(keywords))
        if isinstance(value, property):
            return value.getter(self.of(value.fget))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.of(value.__func__))
        twin = self._made[id(value)] = _shallow_copy(value)  # Its parts may lead back to it.
        for name in names:
            retypes = name == "__class__" and _is_instance(holder)
            _put(twin, [(name, (self._subclass if retypes else self.of)(parts[name]))])
        self._written.append((value, twin, _contents(twin)))
        return twin

    def _subclass(self, kind: type) -> type:
        """Each base gets one too, just ahead of it in the order, so that `super()` finds copies."""
        if kind not in self._subclasses:
            bases = [x for x in kind.__bases__ if any(map(self._changing_methods, x.__mro__))]
            disguise = {"__class__": kind, "__module__": kind.__module__, "__slots__": ()}
            twin = type(kind)(kind.__name__, (kind, *map(self._subclass, bases)), disguise)
            self._subclasses[kind] = twin
            for name, method in self._changing_methods(kind).items():
                setattr(twin, name, self.of(method))
        return self._subclasses[kind]

    def _copy_function(self, value: FunctionType, parts: dict[str, Any], names: list[str]) -> Any:
        code, cells = value.__code__, _cells(value)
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
        self._written.append((value, twin, _contents(twin)))
        return twin

    def write_back(self) -> str | None:
        """Repeat on the originals what the function did to the copies.

        A traced array cannot be kept. If one was stored, gives the name that it was stored under.
        """
        functions = [x for x in self._holders.values() if isinstance(x.value, FunctionType)]
        if rebound := [name for holder in functions for name in _restore_arrays(holder)]:
            return repr(rebound[0])
        stored = [name for exposed in self._exposed for name in _restore_attributes(*exposed)]
        if stored:
            return stored[0]
        for original, twin, before in self._written:
            changed = _changes(twin, before)
            for name, item in changed.items():
                if _holds_tracer(item):
                    is_variable = isinstance(original, FunctionType)
                    return repr(name) if is_variable else f"{type(original).__name__}'s {name!r}"
            _put(original, tree.map_leaves(plain, changed).items())
        return None
