"""What a traced function sees in place of names that pass NumPy's dispatch protocols by."""

import builtins
import sys
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.captures.purity import Tripwire, is_pure, tripwire
from tensorweld.frontends.numpy.functions import composites, python_builtins
from tensorweld.frontends.numpy.functions.applying import apply_function
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line, implements
from tensorweld.frontends.numpy.tracing.error_state import QUIET
from tensorweld.frontends.numpy.tracing.operands import (
    TRACEABLE,
    holds_traced,
    layout_of,
    promoted,
    tensor_of,
)
from tensorweld.frontends.numpy.tracing.scalars import Number, plain
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Reach
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ops import views

_RANDOM = ("random", "numpy.random")
_SEEDED = {"default_rng", "RandomState", "Random", "PCG64", "MT19937", "Philox", "SeedSequence"}


def _looking_inside(function: Any, otherwise: Any = None) -> Callable[..., Any]:
    """NumPy dispatches on an argument, but not on the items of a list, nor when making arrays."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not (ACTIVE.get() and holds_traced((args, kwargs))):
            return (otherwise or function)(*args, **kwargs)
        kwargs.pop("like", None)
        with at_user_line():
            return apply_function(function, args, kwargs)

    return call


def _maker(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that makes arrays. They are traced once the trace has had to write to one."""

    def make(*args: Any, **kwargs: Any) -> Any:
        trace, array = ACTIVE.get(), function(*args, **kwargs)
        is_new = array.base is None and not any(array is given for given in args)
        if trace and is_new and array.dtype.name in TRACEABLE and trace.reaches(Reach.BUFFERS):
            with at_user_line():
                blank = function in (np.zeros, np.zeros_like, np.empty, np.empty_like)
                x = tensor_of(array.dtype.type(0) if blank else array)
                return Tracer(views.broadcast_to(x, array.shape), layout_of(array))
        return array

    return _looking_inside(function, make)


def _length(value: Any) -> Any:
    return value.shape[0] if type(value) is Tracer and value.ndim else len(value)


class _Imitation(type):
    """A class that passes for `real`, except that calling it calls `make`."""

    real: type
    make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.real)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __or__(cls, other: Any) -> Any:
        return cls.real | getattr(other, "real", other)

    def __ror__(cls, other: Any) -> Any:
        return other | cls.real

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def _imitate(real: type, make: Callable[..., Any], **more: Any) -> _Imitation:
    return _Imitation(real.__name__, (), {"real": real, "make": make, **more})


def _type_of(value: Any, *rest: Any) -> Any:
    if rest:
        return type(value, *rest)
    # So that `type(x) is float` compares like with like.
    kind, trace = value.__class__, ACTIVE.get()
    if id(kind) in _NUMBER_TYPES or id(kind) in _SCALAR_TYPES:
        return stand_in_for(kind) or kind
    return trace.classes.get(id(kind), kind) if trace else kind


def _converting(kind: type[np.generic]) -> _Imitation:
    def convert(value: Any = 0) -> Any:
        return _BY_IDENTITY[id(np.array)](value, kind)[()] if holds_traced(value) else kind(value)

    return _imitate(kind, convert, dtype=np.dtype(kind))


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any, join: Callable[[Sequence[Any]], Any]) -> None:
        self._real, self._join = real, join

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not holds_traced(parts) or isinstance(parts[0], str):
            return self._real[key]
        arrays = [np.r_[x] if isinstance(x, slice) else x for x in parts]
        with at_user_line():
            return self._join([Tracer(x) for x in promoted(*arrays)])


def _in_place_of(function: Callable[..., Any], formula: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of SciPy's that is written in Python, and so has no dispatch."""
    implements(function)(formula)
    return _looking_inside(function)


def _is_real() -> bool:
    return bool((trace := ACTIVE.get()) and trace.is_real)


def _needing_seed(make: Callable[..., Any]) -> Callable[..., Any]:
    def seeded(*args: Any, **options: Any) -> Any:
        args, options = tree.map_leaves(plain, (args, options))
        if (args[0] if args else options.get("seed")) is None and not _is_real():
            return tripwire(f"{make.__name__} without a seed")()
        return make(*args, **options)

    return seeded


def _error_state(**ways: Any) -> Any:
    if not QUIET.issuperset(ways.values()):
        return Tripwire(hints.error_state())()
    return np.errstate(**ways)


def _importing(name: str, scope: Any = None, local: Any = None, *rest: Any) -> Any:
    module = sys.modules.get(name)
    if any(rest[1:]) or not (module and is_pure(module)):
        if _is_real():
            return builtins.__import__(name, scope, local, *rest)
        return tripwire(f"importing {name}")()
    return stand_in_for(builtins.__import__(name, None, None, *rest))


def _is_instance(value: Any, kind: Any) -> bool:
    """An abstract class would also look at the stand-in's own type."""
    if type(value) in (Tracer, Number) and not getattr(kind, "_is_protocol", False):
        return issubclass(value.__class__, kind)
    return isinstance(value, kind)


def _has_attribute(value: Any, name: str) -> bool:
    return hasattr(value.__class__ if type(value) in (Tracer, Number) else value, name)


def _is_callable(value: Any) -> bool:
    return hasattr(value.__class__, "__call__")  # noqa: B004


class _Module(ModuleType):
    """The module of this name, with stand-ins for what it holds."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(sys.modules[self.__name__], name)
        if (stand_in := stand_in_for(found)) is not None:
            return stand_in
        is_allowed = is_pure(found) or isinstance(found, np.ndarray) or _is_real()
        return found if is_allowed else tripwire(f"{self.__name__}.{name}")


_MAKERS = (
    *(np.asarray, np.asanyarray, np.ascontiguousarray, np.array, np.arange, np.eye, np.identity),
    *(np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like),
    *(np.full_like, np.tri, np.linspace),
)
_SCALAR_TYPES = {
    id(kind): _converting(kind) for kind in {np.dtype(c).type for c in "?bhilBHILefdFD"}
}
_BY_IDENTITY: dict[int, Any] = {
    id(len): _length,
    id(isinstance): _is_instance,
    id(hasattr): _has_attribute,
    id(callable): _is_callable,
    id(min): python_builtins.extreme(min),
    id(max): python_builtins.extreme(max),
    id(sum): python_builtins.total,
    id(np.errstate): _error_state,
    **python_builtins.MATH,
    id(type): _imitate(type, _type_of),
    id(np.r_): _Joiner(np.r_, lambda parts: np.concatenate([np.atleast_1d(x) for x in parts])),
    id(np.c_): _Joiner(np.c_, composites.join_columns),
}
_BY_IDENTITY |= {id(f): _maker(f) for f in _MAKERS}
_BY_IDENTITY |= {id(f): _looking_inside(f) for f in (np.sum, np.prod, np.mean, np.max, np.min)}


_NUMBER_TYPES = {
    id(x): _imitate(x, python_builtins.converting(x), dtype=np.dtype(x)) for x in (int, float, bool)
}
_ON_DEMAND = {Reach.SCALAR_TYPES: _SCALAR_TYPES, Reach.NUMBER_TYPES: _NUMBER_TYPES}


def stand_in_for(value: Any) -> Any:
    """None if the value itself will do, or if nothing will."""
    if type(value) is ModuleType:
        is_known = is_pure(value) or value.__name__ in _RANDOM
        return _Module(value.__name__) if is_known else None
    for module in map(sys.modules.get, _RANDOM):
        if any(value is getattr(module, name, _SEEDED) for name in _SEEDED):
            return _needing_seed(value)
    for name, formula in composites.SCIPY.items():
        if value is getattr(sys.modules.get("scipy.special"), name, formula):
            return _in_place_of(value, formula)
    if callable(value) and str(getattr(value, "__module__", "")).startswith("scipy."):
        from tensorweld.frontends.numpy.functions.library import in_place_of

        if form := in_place_of(value):
            return _in_place_of(value, form)
    for reach, table in _ON_DEMAND.items():
        if id(value) in table and (trace := ACTIVE.get()) and trace.reaches(reach):
            return table[id(value)]
    return _BY_IDENTITY.get(id(value))


def builtins_for(names: Collection[str]) -> dict[str, Any]:
    """Those of these names, as a traced function sees them."""
    found: dict[str, Any] = {"__import__": _importing, "__build_class__": builtins.__build_class__}
    for name in {*names, "AssertionError", "super"} & vars(builtins).keys() - found.keys():
        value = getattr(builtins, name)
        found[name] = (
            (stand_in_for(value) or value) if is_pure(value) or _is_real() else tripwire(name)
        )
    return found
