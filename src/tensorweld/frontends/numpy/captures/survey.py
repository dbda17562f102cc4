"""What a function reads besides its array arguments: globals, closures and objects' attributes.

A survey walks these at each call. Arrays that it finds become hidden arguments, and everything
else goes into a key, so that a change is never missed.
"""

import builtins
import dataclasses
import weakref
from abc import ABCMeta
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum, StrEnum
from functools import partial
from itertools import chain
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.captures.bytecode import facts_of
from tensorweld.frontends.numpy.captures.purity import (
    is_library,
    is_library_class,
    is_pure,
    is_pure_name,
)
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.operands import PLAIN_ARRAYS, TRACEABLE
from tensorweld.limits import MOST_VALUES

_ATOMS = frozenset({type(None), bool, str, bytes, range, np.bool_})
_UNCHANGING = (BuiltinMethodType, np.ufunc, type(np.sum), np.dtype, frozenset)
_REFLECTION = frozenset({"getattr", "vars", "__dict__"})
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_SEQUENCES = (list, deque, UserList)
_HOOKS = frozenset({"__init_subclass__", "__del__"})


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


class Root(NamedTuple):
    label: str
    value: Any
    is_static: bool = False
    """Then the numbers in it are never read at each call."""


class _Label(StrEnum):
    """How to spell a part, from its holder's label and its own name."""

    ATTRIBUTE = "{0}.{1}"
    ITEM = "{0}[{1!r}]"
    HOLDER = "{0}"
    VARIABLE = "{1}"


class _Opened(NamedTuple):
    identity: object
    parts: dict[Any, Any] | None = None
    label: _Label = _Label.ATTRIBUTE
    can_copy: bool = True


class Holder(NamedTuple):
    value: Any
    parts: dict[Any, Any]
    can_copy: bool
    """Whether a copy with other parts behaves as the original would."""
    can_subclass: bool = False


class Restless(NamedTuple):
    """A number that is read at each call. Equal numbers can be one object, so it needs a box."""

    number: Any


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, complex) or issubclass(type(value), np.number)


def _is_pure_scope(module: str) -> bool:
    return is_pure(ModuleType(module))


def _frozen(keywords: dict[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    return tuple(keywords.items()) if keywords else ()


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def is_pure_python(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def _can_subclass(kind: type) -> bool:
    """Whether a subclass, and a second instance, can come and go unnoticed."""
    hooked = any(_HOOKS & vars(base).keys() for base in kind.__mro__[:-1])
    return type(kind) in (type, ABCMeta) and is_pure_python(kind) and not hooked


def is_traceable(array: Any) -> bool:
    return type(array) in PLAIN_ARRAYS and array.dtype.name in TRACEABLE


def is_held_weakly(kind: type) -> bool:
    """Whether a survey's bindings let instances die, and so can be kept for a method's `self`."""
    return bool(kind.__weakrefoffset__) and is_pure_python(kind) and not issubclass(kind, Wrapper)


def _items(value: Any) -> tuple[Iterable[Any], Iterable[Any]]:
    return (value, value.values()) if isinstance(value, _MAPPINGS) else ((), value)


def _class_items(kind: type) -> tuple[Iterable[Any], Iterable[Any]]:
    return (), [part for base in kind.__mro__[:-1] for part in vars(base).values()]


def _instance_items(names: Iterable[str], value: Any) -> tuple[Iterable[Any], Iterable[Any]]:
    own = vars(value)
    return (type(value), *own), map(own.get, names)


class _Unchanged:
    """Whether `read` still finds the very same keys and parts in a value."""

    def __init__(self, value: Any, read: Callable[[Any], tuple[Iterable[Any], ...]]) -> None:
        self._value = weakref.ref(value) if is_held_weakly(type(value)) else lambda: value
        self._read = read
        keys, parts = map(list, read(value))
        self._ids = list(map(id, keys + parts))
        # So that no id is reused. The other parts have a check each, which fails once they die.
        self._kept = keys + [part for part in parts if not is_held_weakly(type(part))]

    def __call__(self) -> bool:
        value = self._value()
        return value is not None and list(map(id, chain(*self._read(value)))) == self._ids


class Survey:
    def __init__(
        self,
        roots: Sequence[Root],
        home: str,
        names: set[str],
        restless: set[str],
        is_bounded: bool = False,
    ) -> None:
        """`names` gathers the attributes that the code mentions. Only those are followed.

        A number whose label is in `restless` has changed before, and is read at each call.
        If it `is_bounded`, a huge collection counts as impure.
        """
        self._is_bounded = is_bounded
        self._home, self._names, self._restless = home, names, restless
        known = -1
        while known != len(names):
            known = len(names)
            self.leaves: list[Any] = []
            self.found: list[Any] = []
            """Each leaf as it appears among its holder's parts."""
            self.labels: list[str] = []
            self.holders: dict[int, Holder] = {}
            self.others: list[Any] = []
            self.settings: dict[str, Any] = {}
            """The keys of plain values, by label, to say what changed."""
            self.impure: dict[int, str] = {}
            """The label of each value that a trace must not use."""
            self.catches = False
            self.bindings: list[tuple[Callable[[], Any], Any]] = []
            self.guarded = True
            """Whether the survey still holds for as long as its `bindings` do."""
            self.compares_identity = self._reads_classes = False
            self._seen: dict[int, int] = {}
            self.keys = [self._visit(x.value, x.label, x.is_static) for x in roots]

    @property
    def compares_classes(self) -> bool:
        """Then it might tell a class from its stand-in: `x.dtype.type is np.float32`."""
        return self.compares_identity and self._reads_classes

    def tainted(self) -> dict[int, str]:
        """The impure values, and all that would run real code which can get at one of them."""
        real = dict(self.impure)
        for key, holder in self.holders.items():
            if type(holder.value) is FunctionType:
                facts = facts_of(holder.value.__code__)
                has_modules = any(type(x) is ModuleType for x in holder.parts.values())
                if facts.escapes or (has_modules and not all(map(is_pure_name, facts.attributes))):
                    real[key] = holder.value.__qualname__
        count = -1
        while count != len(real):
            count = len(real)
            for key, holder in reversed(self.holders.items()):
                parts = [x for x in holder.parts.values() if id(x) in real]
                if parts and key not in real:
                    real[key] = real[id(parts[0])]
        found = dict(self.impure)
        for key, holder in self.holders.items():
            keeps_class = id(holder.parts.get("__class__")) in real and not holder.can_subclass
            is_instance = keeps_class and holder.parts["__class__"] is type(holder.value)
            if key in real and (is_instance or not holder.can_copy):
                kind = holder.value if isinstance(holder.value, type) else type(holder.value)
                found[key] = f"{kind.__name__}, through {real[key]},"
        return found

    def _visit(self, value: Any, label: str, is_static: bool) -> object:
        kind = type(value)
        if kind in _ATOMS or issubclass(kind, Enum):
            return self._setting(label, (kind, value))
        if _is_number(value) or kind is slice:
            return self._setting(label, (kind, repr(value)))
        if issubclass(kind, Traced):
            return self._setting(label, kind)
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if issubclass(kind, np.ndarray) and not is_traceable(value):
            what = (
                f"has the dtype {value.dtype}" if kind in PLAIN_ARRAYS else f"is a {kind.__name__}"
            )
            self.impure[id(value)] = f"{label} {what}, which kernels cannot take."
            return self._setting(label, (kind, value.dtype))
        if self._is_bounded and tree.is_huge(value):
            self.impure[id(value)] = f"{label} holds over {MOST_VALUES:,} values. Use an array."
            self.guarded = False
            return self._setting(label, kind)
        if kind is Restless or issubclass(kind, np.ndarray):
            self.found.append(value)
            self.leaves.append(value.number if kind is Restless else value)
            self.labels.append(label)
            return kind
        opened = self._open(value)
        if (parts := opened.parts) is None:
            self.others.append(value)
            if kind is not set and not is_pure(value):
                self.impure[id(value)] = label
                return self._setting(label, kind)
            return self._setting(label, opened.identity)
        can_subclass = parts.get("__class__") is kind and _can_subclass(kind)
        self.holders[id(value)] = Holder(value, parts, opened.can_copy, can_subclass)
        is_static &= kind is not FunctionType
        keys = []
        for name, part in parts.items():
            inner = opened.label.format(label, name)
            if _is_number(part) and inner in self._restless and not is_static:
                part = parts[name] = Restless(part)
            keys.append(self._visit(part, inner, is_static))
        return opened.identity, tuple(parts), tuple(keys)

    def _setting(self, label: str, key: object) -> object:
        self.settings[label] = key
        return key

    def _open(self, value: Any) -> _Opened:
        kind = type(value)
        if kind is FunctionType:
            return self._open_function(value)
        if kind is MethodType:
            return _Opened(kind, {"__func__": value.__func__, "__self__": value.__self__})
        if kind is partial:
            parts = {"func": value.func, "args": value.args, "keywords": _frozen(value.keywords)}
            return _Opened(kind, parts)
        if kind in (staticmethod, classmethod, property):
            own = (value.fget, value.fset, value.fdel) if kind is property else (value.__func__,)
            return _Opened(kind, dict(enumerate(own)), _Label.HOLDER)
        if isinstance(value, Wrapper):
            parts = {"__wrapped__": value.__wrapped__, **self._own_attributes(value)}
            return _Opened((kind, vars(value).get("_static")), parts, _Label.HOLDER)
        if isinstance(value, tuple):
            can_copy = kind is tuple or hasattr(kind, "_make")
            return _Opened(kind, dict(enumerate(value)), _Label.ITEM, can_copy)
        if isinstance(value, ModuleType):
            if is_library(value.__name__, self._home):
                return _Opened(value)
        elif isinstance(value, type):
            if is_library_class(value, self._home):
                return _Opened(value)
        elif kind is BuiltinMethodType and isinstance(value.__self__, np.ndarray | list | dict):
            return _Opened(
                value.__name__, {"__self__": value.__self__}, _Label.HOLDER, can_copy=False
            )
        elif isinstance(value, _UNCHANGING):
            return _Opened(value)
        if isinstance(value, (*_MAPPINGS, *_SEQUENCES)):
            return self._open_collection(value)
        if isinstance(value, set):
            self.guarded = False
            return _Opened(frozenset(value))
        bases = (base for base in kind.__mro__[1:] if is_library_class(base, self._home))
        is_users = not is_library_class(kind, self._home) and all(map(is_pure, bases))
        if is_users or isinstance(value, SimpleNamespace | ModuleType | type):
            identity = value if isinstance(value, type) else kind
            can_copy = not isinstance(value, type) and not hasattr(kind, "__del__")
            return _Opened(identity, dict(self._attributes(value)), can_copy=can_copy)
        by_value = isinstance(value, Hashable) and not hasattr(value, "__dict__")
        return _Opened((kind, value) if by_value else Identity(value))

    def _open_collection(self, value: Any) -> _Opened:
        parts = dict(value.items() if isinstance(value, _MAPPINGS) else enumerate(value))
        kind = type(value)
        self.bindings.append((_Unchanged(value, _items), True))
        if kind is not list and kind is not dict:
            parts |= {f".{name}": part for name, part in self._attributes(value)}
        # A copy's attributes would still lead to the original's items.
        can_copy = isinstance(value, list | dict) and not getattr(value, "__dict__", None)
        return _Opened(kind, parts, _Label.ITEM, can_copy)

    def _open_function(self, function: FunctionType) -> _Opened:
        code = function.__code__
        parts: dict[str, Any] = {}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        readers = {name: partial(content_of, cell) for name, cell in cells}
        module = function.__globals__.get("__name__") or ""
        library = is_library(module, self._home)
        # A library's closure is walked because it may be a decorator around the user's function.
        is_ours = module.startswith("tensorweld.")
        if library and (not readers or is_ours or not _is_pure_scope(module)):
            return _Opened(function)
        if not library:
            facts = facts_of(code)
            self._names |= facts.attributes
            self.compares_identity |= facts.compares_identity
            self._reads_classes |= facts.reads_classes
            self.catches |= facts.catches
            for name in facts.globals:
                if name in function.__globals__:
                    readers[name] = partial(function.__globals__.get, name)
                elif not is_pure(getattr(builtins, name, None)):
                    parts[name] = getattr(builtins, name)
            parts["__defaults__"] = function.__defaults__
            parts["__kwdefaults__"] = _frozen(function.__kwdefaults__)
        for name, read in readers.items():
            value = parts[name] = read()
            if not (library or isinstance(value, ModuleType)):
                self.bindings.append((read, value))
            if isinstance(value, type) and name != "__class__" and not library:
                self._names.add("__init__")  # It may make an instance.
        own = {f".{name}": part for name, part in self._own_attributes(function).items()}
        return _Opened(code, parts | own, _Label.VARIABLE)

    def _own_attributes(self, function: Any) -> dict[str, Any]:
        """What the user has stored on a function."""
        own = {k: v for k, v in vars(function).items() if k in self._names and k[0] != "_"}
        self.guarded &= not own
        return own

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        everything = dataclasses.is_dataclass(value) or not self._names.isdisjoint(_REFLECTION)
        if isinstance(value, type):
            self.bindings.append((_Unchanged(value, _class_items), True))
            for base in value.__mro__:
                if not is_library_class(base, self._home):
                    for name, part in vars(base).items():
                        special = name.startswith("__") and callable(part)
                        if name in self._names or (special and name != "__init__"):
                            yield f"{base.__name__}.{name}", part
            return
        own = {
            name: part
            for name, part in getattr(value, "__dict__", {}).items()
            if name in self._names or name == "__wrapped__" or (everything and name[:2] != "__")
        }
        yield from own.items()
        if hasattr(value, "__dict__"):
            self.bindings.append((_Unchanged(value, partial(_instance_items, tuple(own))), True))
        else:
            self.guarded = False
        if not is_library_class(type(value), self._home):
            for base in type(value).__mro__:
                for name in vars(base).get("__slots__", ()):
                    self.guarded = False
                    if name[:2] != "__" and hasattr(value, name):
                        yield name, getattr(value, name)
            yield "__class__", type(value)
