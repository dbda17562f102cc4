"""What a trace may use. It gets a tripwire in place of anything else, and stops before an effect.

These lists say what is known to be pure. What they lack is still right, and runs in Python.
"""

import builtins
import inspect
import sys
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from tensorweld.frontends.numpy.tracing.location import INSTALLED
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Impure, escaped

_PURE_PACKAGES = frozenset(
    {
        *("numpy", "ml_dtypes", "tensorweld", "einops", "math", "cmath", "numbers", "fractions"),
        *("operator", "itertools", "functools", "collections", "dataclasses", "typing", "types"),
        *("enum", "abc", "copy", "string", "bisect", "heapq", "__future__"),
        *("re", "statistics", "zlib"),
    }
)
_PURE_IN_SCIPY = ("", "special", "linalg", "fft", "signal", "ndimage", "constants")
_IMPURE_MODULES = ("numpy.random", "numpy.testing", "numpy.ctypeslib", "numpy.lib.format")
_IMPURE_NAMES = frozenset(
    {
        *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "frombuffer"),
        *("save", "savetxt", "savez", "savez_compressed", "info", "show_config", "show_runtime"),
        *("seterr", "geterr", "seterrcall", "set_printoptions", "printoptions", "datetime64"),
        *("compile", "generate", "set_num_threads", "register_fusion_fragment", "State"),
    }
)
_PURE_BUILTINS = frozenset(
    {
        *("abs", "all", "any", "bin", "chr", "delattr", "divmod", "format", "getattr", "hasattr"),
        *("hex", "isinstance", "issubclass", "iter", "len", "max", "min", "next", "ord", "pow"),
        *("repr", "round", "setattr", "sorted", "sum", "vars", "callable", "id", "hash"),
        "__build_class__",
    }
)
_VALUES = (bool, int, float, complex, str, bytes, range, slice, frozenset, type(None), type(...))
_NUMPY_VALUES = (np.generic, np.dtype, np.finfo, np.iinfo, type(np.r_), type(np.c_), type(np.s_))
_GRIDS = (type(np.mgrid), type(np.ogrid))


@lru_cache(maxsize=4096)
def is_library(module: str | None, home: str) -> bool:
    """Whether a module is installed code, other than the package `home` of the jitted function."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in _PURE_PACKAGES or package == "scipy" or package in sys.stdlib_module_names:
        return not file or package == "tensorweld" or str(file).startswith(INSTALLED)
    return package != home and bool(file) and str(file).startswith(INSTALLED)


def is_library_class(kind: type, home: str) -> bool:
    """A class that `exec` defines in a bare namespace claims to be built in, but is not there."""
    if kind.__module__ == "builtins" and not hasattr(builtins, kind.__name__):
        return not any({"__weakref__", "__slots__"} & vars(base).keys() for base in kind.__mro__)
    return is_library(kind.__module__, home)


def _is_pure_module(name: str) -> bool:
    package, _, rest = name.lstrip("_").partition(".")
    if package == "scipy":
        return rest.partition(".")[0] in _PURE_IN_SCIPY
    return package in _PURE_PACKAGES and not name.startswith(_IMPURE_MODULES)


def is_pure_name(name: str) -> bool:
    """For code that holds the real modules, whose attributes only its text tells."""
    return name not in _IMPURE_NAMES and name not in ("random", "errstate", "stats", "io")


def is_pure(value: Any) -> bool:
    """For a value of Python's or a library's: whether it is fixed, and using it has no effect."""
    kind = type(value)
    if kind in _VALUES or kind is np.ufunc or value is NotImplemented or kind is object:
        return True
    if issubclass(kind, (*_NUMPY_VALUES, *_GRIDS, Enum)):
        return True
    if issubclass(kind, ModuleType):
        return _is_pure_module(value.__name__)
    if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
        return is_pure(value.__self__)
    if kind in (FunctionType, BuiltinFunctionType, type(np.sum)) or issubclass(kind, type):
        if value.__module__ == "builtins":
            return issubclass(kind, type) or value.__name__ in _PURE_BUILTINS
        return _is_pure_module(str(value.__module__)) and value.__name__ not in _IMPURE_NAMES
    package = str(kind.__module__).partition(".")[0]
    is_descriptor = package == "builtins" and kind.__name__.endswith("descriptor")
    is_descriptor |= kind.__name__ == "_tuplegetter"
    is_ours = package == "tensorweld" and kind.__name__ not in _IMPURE_NAMES
    return is_descriptor or is_ours or package in ("typing", "operator", "fractions", "_abc")


class Tripwire:
    """Stands in for something that a trace must not use. Any use stops the trace."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        object.__setattr__(self, "_reason", reason)

    def _trip(self, *args: Any, **kwargs: Any) -> NoReturn:
        trace = ACTIVE.get()
        reason = object.__getattribute__(self, "_reason")
        raise trace.refuse(reason, Impure) if trace else escaped()

    __getattribute__ = __call__ = _trip


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = (
    "setattr delattr getitem setitem delitem iter next reversed len contains bool int float"
    " complex index round hash repr str format eq ne lt le gt ge neg pos abs invert enter exit"
    " instancecheck subclasscheck array array_ufunc array_function"
)
for _name in (*_PROTOCOLS.split(), *(r + x for x in _OPERATORS.split() for r in ("", "r"))):
    setattr(Tripwire, f"__{_name}__", Tripwire._trip)


class GuardedClass(Tripwire):
    """For a class with impure methods. Its attributes are read from `parts`, as stand-ins."""

    __slots__ = ("_kind", "_parts")

    def __init__(self, label: str, kind: type, parts: Callable[[Any], Any]) -> None:
        for name, value in zip(GuardedClass._NAMES, (_reason(label), kind, parts), strict=True):
            object.__setattr__(self, name, value)

    def __getattribute__(self, name: str) -> Any:
        _, kind, parts = (object.__getattribute__(self, x) for x in GuardedClass._NAMES)
        found = inspect.getattr_static(kind, name, self)
        if name.startswith("__") or found is self:
            return kind.__name__ if name == "__name__" else Tripwire._trip(self)
        found = parts(found)
        return found.__get__(None, self) if type(found) in (staticmethod, classmethod) else found

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, object.__getattribute__(self, "_kind"))

    _NAMES = ("_reason", "_kind", "_parts")


def tripwire(label: str) -> Tripwire:
    return Tripwire(_reason(label))


def _reason(label: str) -> str:
    """A label that is a sentence gives its own reason."""
    usual = f"{label} may have an effect, or give something else at the next call."
    return label if label.endswith(".") else usual
