"""Copies of a function and of what it captures, in which a trace can do no harm.

The user's own globals and objects are never patched, because other threads may be reading them.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tensorweld.frontends.numpy.captures.snapshot import SANDBOX
from tensorweld.frontends.numpy.captures.survey import Holder, Wrapper, is_pure_python
from tensorweld.frontends.numpy.syntax.source import cells_of, function_of
from tensorweld.frontends.numpy.tracing import tree

_METHODS = (FunctionType, staticmethod, classmethod, property, Wrapper)


def reached_from(keys: Iterable[int], holders: Mapping[int, Holder]) -> set[int]:
    found = set(keys)
    pending = [key for key in found if key in holders]
    while pending:
        for part in map(id, holders[pending.pop()].parts.values()):
            if part not in found:
                found.add(part)
                pending += [part] if part in holders else []
    return found


def _shallow_copy(value: Any) -> Any:
    """`copy.copy` runs a class's own hooks, and recurses in a `__getattr__` that delegates."""
    has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
    if isinstance(value, ModuleType):
        twin = ModuleType(value.__name__)
        setattr(twin, SANDBOX, True)
        return twin
    if isinstance(value, Wrapper) or has_slots or not is_pure_python(type(value)):
        return copy.copy(value)
    return object.__new__(type(value))


def put(target: Any, name: Any, item: Any) -> None:
    if isinstance(target, list | dict | deque) and not str(name).startswith("."):
        target[name] = item
    elif hasattr(target, "__dict__") and name != "__class__" and not hasattr(type(target), name):
        vars(target)[name] = item
    else:
        object.__setattr__(target, name, item)


class Copies:
    """`rewrite` gives the code for a function's copy, and `builtins` what it finds by default."""

    def __init__(
        self,
        holders: Mapping[int, Holder],
        stand_ins: Mapping[int, Any],
        rewrite: Callable[[CodeType], CodeType] = lambda code: code,
        builtins: Mapping[str, Any] | None = None,
        more_cells: Mapping[str, CellType] | None = None,
    ) -> None:
        self._holders, self._rewrite, self._builtins = holders, rewrite, builtins
        self._more_cells = more_cells or {}
        self.made = dict(stand_ins)
        self._subclasses: dict[type, type] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._cells: dict[int, CellType] = {}

    def of(self, value: Any) -> Any:
        """What stands in for `value`, which may be `value` itself."""
        key = id(value)
        if key not in self.made and key in self._holders and self._holders[key].can_copy:
            self.made[key] = self._copy(value, self._holders[key])
        return self.made.get(key, value)

    def _copy(self, value: Any, holder: Holder) -> Any:
        parts = holder.parts
        if isinstance(value, FunctionType):
            return self._copy_function(value, holder)
        if isinstance(value, tuple):
            return tree.sequence_of(type(value), map(self.of, parts.values()))
        if isinstance(value, MethodType):
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, partial):
            function, args, keywords = map(self.of, parts.values())
            return partial(function, *args, **dict(keywords))
        if isinstance(value, property):
            return property(*map(self.of, parts.values()))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.of(value.__func__))
        twin = self.made[id(value)] = _shallow_copy(value)  # Its parts may lead back to it.
        if hasattr(twin, "__dict__"):
            vars(twin).update(
                {name: x for name, x in vars(value).items() if name not in vars(twin)}
            )
        for name, part in parts.items():
            if name != "__class__" or part is not type(value):
                put(twin, name, self.of(part))
            elif holder.can_subclass:
                put(twin, name, self._subclass(part))
        return twin

    def _methods(self, kind: type) -> dict[str, Any]:
        own = vars(kind).items()
        return {name: x for name, x in own if id(x) in self._holders and isinstance(x, _METHODS)}

    def _subclass(self, kind: type) -> type:
        """Each base gets one too, just ahead of it in the order, so that `super()` finds copies."""
        if kind not in self._subclasses:
            bases = [x for x in kind.__bases__ if any(map(self._methods, x.__mro__))]
            disguise = {"__class__": kind, "__module__": kind.__module__, "__slots__": ()}
            twin: Any = type(kind)(kind.__name__, (kind, *map(self._subclass, bases)), disguise)
            self._subclasses[kind] = twin
            for name, part in vars(kind).items():
                if (found := self.of(part)) is not part:
                    setattr(twin, name, found)
            twin.__hash__ = twin.__hash__ or kind.__hash__
        return self._subclasses[kind]

    def _copy_function(self, value: FunctionType, holder: Holder) -> Any:
        parts, code, scope = holder.parts, value.__code__, value.__globals__
        own = {k: self._cells.setdefault(id(x), CellType()) for k, x in cells_of(value).items()}
        if is_users := "__defaults__" in parts:
            code, scope = self._rewrite(code), self._scope(scope)
        twin = self.made[id(value)] = function_of(code, scope, {**self._more_cells, **own})
        twin.__name__, twin.__module__ = value.__name__, value.__module__
        vars(twin).update(vars(value))
        twin.__defaults__ = self.of(value.__defaults__)
        twin.__kwdefaults__ = dict(self.of(parts.get("__kwdefaults__", ()))) or value.__kwdefaults__
        for name, part in parts.items():
            if name in own:  # `super()` has to find the class itself there.
                own[name].cell_contents = part if name == "__class__" else self.of(part)
            elif name.startswith("."):
                setattr(twin, name[1:], self.of(part))
            elif is_users and name in value.__globals__:
                scope[name] = self.of(part)
        return twin

    def _scope(self, real: dict[str, Any]) -> dict[str, Any]:
        if id(real) not in self._scopes:
            fixed = {name: real.get(name) for name in ("__name__", "__package__")}
            builtins = self._builtins or real.get("__builtins__", __builtins__)
            self._scopes[id(real)] = {**fixed, "__builtins__": builtins, SANDBOX: True}
        return self._scopes[id(real)]
