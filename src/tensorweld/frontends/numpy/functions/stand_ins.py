"""What a traced function sees in place of names that pass NumPy's dispatch protocols by."""

import random
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions import composites
from tensorweld.frontends.numpy.functions.applying import apply_function
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line, implements
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    TRACEABLE,
    holds_traced,
    layout_of,
    promoted,
    tensor_of,
)
from tensorweld.frontends.numpy.tracing.scalars import plain
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Reach
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ops import views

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

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def _imitate(real: type, make: Callable[..., Any], **more: Any) -> _Imitation:
    return _Imitation(real.__name__, (), {"real": real, "make": make, **more})


def _type_of(value: Any, *rest: Any) -> Any:
    return type(value, *rest) if rest else value.__class__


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


def _refuse_random(*args: Any, **kwargs: Any) -> Any:
    raise unsupported(hints.randomness())


class _NoRandom:
    """A generator, or a module of them. Only making a new one from a seed is allowed."""

    def __init__(self, source: Any) -> None:
        self._source = source

    __call__ = _refuse_random

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._source, name)
        if name in _SEEDED:
            return _needing_seed(found)
        return _refuse_random if callable(found) and not isinstance(found, type) else found


def _needing_seed(make: Callable[..., Any]) -> Callable[..., Any]:
    def seeded(seed: Any = None, **options: Any) -> Any:
        seed = plain(seed)
        return (
            _refuse_random() if seed is None or type(seed) is _NoRandom else make(seed, **options)
        )

    return seeded


class _Module(ModuleType):
    """The module of this name, with stand-ins for what it holds."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(sys.modules[self.__name__], name)
        return stand_in_for(found) or found


_MAKERS = (
    *(np.asarray, np.asanyarray, np.ascontiguousarray, np.array, np.arange, np.eye, np.identity),
    *(np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like),
    *(np.full_like, np.tri, np.linspace),
)
_MODULES = (
    "numpy",
    "scipy",
    "scipy.special",
    "scipy.linalg",
    "scipy.fft",
    "scipy.ndimage",
    "scipy.signal",
)
_SCALAR_TYPES = {
    id(kind): _converting(kind) for kind in {np.dtype(c).type for c in "?bhilBHILefdFD"}
}
_BY_IDENTITY: dict[int, Any] = {
    id(len): _length,
    id(type): _imitate(type, _type_of),
    id(np.r_): _Joiner(np.r_, lambda parts: np.concatenate([np.atleast_1d(x) for x in parts])),
    id(np.c_): _Joiner(np.c_, composites.join_columns),
}
_BY_IDENTITY |= {id(f): _maker(f) for f in _MAKERS}
_BY_IDENTITY |= {id(f): _looking_inside(f) for f in (np.sum, np.prod, np.mean, np.max, np.min)}


def _generator_behind(value: Any) -> Any:
    numpy_random = sys.modules.get("numpy.random")
    kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    is_bound = callable(value) and hasattr(type(value), "__self__")
    source = value.__self__ if is_bound else value
    return source if isinstance(source, (random.Random, *kinds)) else None


def stand_in_for(value: Any) -> Any:
    numpy_random = sys.modules.get("numpy.random")
    if value is random or (numpy_random and value is numpy_random) or _generator_behind(value):
        return _NoRandom(value)
    if numpy_random and value is numpy_random.default_rng:
        return _needing_seed(value)
    if type(value) is ModuleType and value.__name__ in _MODULES:
        return _Module(value.__name__)
    for name, formula in composites.SCIPY.items():
        if value is getattr(sys.modules.get("scipy.special"), name, formula):
            return _in_place_of(value, formula)
    if callable(value) and str(getattr(value, "__module__", "")).startswith("scipy."):
        from tensorweld.frontends.numpy.functions.library import in_place_of

        if form := in_place_of(value):
            return _in_place_of(value, form)
    if id(value) in _SCALAR_TYPES and (trace := ACTIVE.get()) and trace.reaches(Reach.SCALAR_TYPES):
        return _SCALAR_TYPES[id(value)]
    return _BY_IDENTITY.get(id(value))


def random_states(values: Iterable[Any], names: set[str]) -> list[str]:
    """The states of the generators within reach. Code that was not copied can still move them."""
    generators = [source for source in map(_generator_behind, values) if source]
    if "random" in names or ("numpy.random" in sys.modules and threading.active_count() == 1):
        generators.append(np.random)

    def state(source: Any) -> Any:
        if hasattr(source, "get_state"):
            found = source.get_state(legacy=False)
            return found, found["state"].get("key", np.empty(0)).tobytes()
        return source.getstate() if hasattr(source, "getstate") else source.bit_generator.state

    return [repr(state(source)) for source in generators]
