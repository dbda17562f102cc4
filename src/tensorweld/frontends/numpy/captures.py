"""What a function reads besides its array arguments: globals, closures and objects' attributes.

A survey walks these at each call. Arrays that it finds become hidden arguments, and everything
else goes into a key, so that a change is never missed.
"""

import dataclasses
import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.dispatch import Traced

_ATOMS = frozenset({type(None), bool, str, bytes, range})
_REFLECTION = frozenset({"getattr", "vars", "__dict__"})
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class CodeFacts(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    rebinds: bool
    """Whether it assigns to a `global` or `nonlocal` name."""


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    inner = [facts_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    uses = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    loaded = [name for op, name in uses if op in ("LOAD_GLOBAL", "LOAD_NAME")]
    return CodeFacts(
        tuple(dict.fromkeys([*loaded, *(name for facts in inner for name in facts.globals)])),
        frozenset(code.co_names).union(*(facts.attributes for facts in inner)),
        any(facts.rebinds for facts in inner)
        or any(op == "STORE_GLOBAL" for op, _ in uses)
        or any(op == "STORE_DEREF" and name in code.co_freevars for op, name in uses),
    )


@lru_cache(maxsize=4096)
def is_library(module: str | None, home: str) -> bool:
    """Whether a module is installed code, other than the package `home` of the jitted function."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in ("tensorweld", "numpy") or (not file and package in sys.stdlib_module_names):
        return True
    return package != home and bool(file) and str(file).startswith(_INSTALLED)


class Identity:
    """A key that is equal only for the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Wrapper:
    """A callable of ours, whose `__wrapped__` a copy may replace."""

    __wrapped__: Callable[..., Any]


class Holder(NamedTuple):
    value: Any
    parts: dict[Any, Any]
    can_copy: bool
    """Whether a copy with other parts behaves as the original would."""


def _frozen(keywords: dict[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    return tuple(keywords.items()) if keywords else ()


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class Survey:
    def __init__(
        self, roots: Sequence[tuple[str, Any]], home: str, names: set[str], restless: set[str]
    ) -> None:
        """`names` gathers the attributes that the code mentions. Only those are followed.

        A number whose label is in `restless` has changed before, and is read at each call.
        """
        self._home, self._names, self._restless = home, names, restless
        known = -1
        while known != len(names):
            known = len(names)
            self.leaves: list[Any] = []
            self.labels: list[str] = []
            self.holders: dict[int, Holder] = {}
            self.others: list[Any] = []
            self.settings: dict[str, Any] = {}
            """The keys of plain values, by label, to say what changed."""
            self.bindings: list[tuple[Callable[[], Any], Any]] = []
            self.shallow = True
            """Whether the survey still holds for as long as its `bindings` do."""
            self._seen: dict[int, int] = {}
            self.keys = [self._visit(value, label) for label, value in roots]

    def _visit(self, value: Any, label: str) -> Hashable:
        kind = type(value)
        if issubclass(kind, Traced):
            self.settings[label] = kind
            return kind
        is_number = kind in (int, float) or issubclass(kind, np.number)
        if kind in _ATOMS or issubclass(kind, Enum) or (is_number and label not in self._restless):
            key = self.settings[label] = (kind, repr(value) if is_number else value)
            return key
        if not is_number:
            if id(value) in self._seen:
                return self._seen[id(value)]
            self._seen[id(value)] = len(self._seen)
        if is_number or issubclass(kind, np.ndarray):
            self.leaves.append(value)
            self.labels.append(label)
            return kind
        identity, parts, spelling, can_copy = self._open(value)
        if parts is None:
            self.others.append(value)
            self.settings[label] = identity
            return identity
        self.holders[id(value)] = Holder(value, parts, can_copy)
        keys = [self._visit(part, spelling.format(label, name)) for name, part in parts.items()]
        return identity, tuple(parts), tuple(keys)

    def _open(self, value: Any) -> tuple[Hashable, dict[Any, Any] | None, str, bool]:
        """What identifies a value, its parts, how to label them, and if a copy can stand in."""
        kind = type(value)
        if kind is FunctionType:
            return self._open_function(value)
        if kind is MethodType:
            return kind, {"__func__": value.__func__, "__self__": value.__self__}, "{}.{}", True
        if kind is partial:
            parts = {"func": value.func, "args": value.args, "keywords": _frozen(value.keywords)}
            return kind, parts, "{}.{}", True
        if kind in (staticmethod, classmethod, property):
            return kind, {"": value.fget if kind is property else value.__func__}, "{}{}", False
        if isinstance(value, Wrapper):
            return kind, {"__wrapped__": value.__wrapped__}, "{}", True
        if isinstance(value, tuple):
            return kind, dict(enumerate(value)), "{}[{}]", kind is tuple or hasattr(kind, "_make")
        if isinstance(value, ModuleType | type):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if is_library(module, self._home):
                return value, None, "", False
        elif not hasattr(value, "__dict__") and callable(value):
            return Identity(getattr(value, "__self__", None) or value), None, "", False
        self.shallow = False
        if isinstance(value, list | deque | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return kind, dict(items), "{}[{!r}]", isinstance(value, list | dict)
        if isinstance(value, set):
            return frozenset(value), None, "", False
        parts = dict(self._attributes(value))
        if kind is SimpleNamespace or not is_library(kind.__module__, self._home):
            return kind, parts, "{}.{}", not isinstance(value, type)
        identity = (kind, value) if isinstance(value, Hashable) else Identity(value)
        return identity, parts or None, "{}.{}", kind is ModuleType

    def _open_function(self, function: FunctionType) -> tuple[Hashable, Any, str, bool]:
        code, parts = function.__code__, {}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        readers = {name: partial(_content, cell) for name, cell in cells}
        module = function.__globals__.get("__name__") or ""
        library = is_library(module, self._home)
        # A library's closure is walked because it may be a decorator around the user's function.
        if library and (not readers or module.startswith("tensorweld.")):
            return function, None, "", False
        if not library:
            facts = facts_of(code)
            self._names |= facts.attributes
            for name in facts.globals:
                if name in function.__globals__:
                    readers[name] = partial(function.__globals__.get, name)
                elif name == "len":
                    parts[name] = len
            parts["__defaults__"] = function.__defaults__
            parts["__kwdefaults__"] = _frozen(function.__kwdefaults__)
        for name, read in readers.items():
            value = parts[name] = read()
            if not (library or isinstance(value, ModuleType)):
                self.bindings.append((read, value))
        return code, parts, "{1}", library or not facts.rebinds

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        everything = dataclasses.is_dataclass(value) or not self._names.isdisjoint(_REFLECTION)
        if isinstance(value, type):
            for base in value.__mro__:
                if not is_library(base.__module__, self._home):
                    for name, part in vars(base).items():
                        special = name.startswith("__") and callable(part)
                        if name in self._names or (special and name != "__init__"):
                            yield f"{base.__name__}.{name}", part
            return
        for name, part in getattr(value, "__dict__", {}).items():
            if name in self._names or name == "__wrapped__" or (everything and name[:2] != "__"):
                yield name, part
        if not is_library(type(value).__module__, self._home):
            for base in type(value).__mro__:
                for name in vars(base).get("__slots__", ()):
                    if name[:2] != "__" and hasattr(value, name):
                        yield name, getattr(value, name)
            yield "__class__", type(value)
