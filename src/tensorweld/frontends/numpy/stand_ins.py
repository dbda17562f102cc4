"""What a traced function sees in place of names that pass NumPy's dispatch protocols by."""

import random
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from tensorweld.frontends.numpy import hints
from tensorweld.frontends.numpy.dispatch import FUNCTIONS, Traced, at_user_line
from tensorweld.frontends.numpy.location import unsupported
from tensorweld.frontends.numpy.operands import TRACEABLE, holds_traced, layout_of, tensor_of
from tensorweld.frontends.numpy.scalars import Number
from tensorweld.frontends.numpy.trace import ACTIVE
from tensorweld.frontends.numpy.tracer import Tracer
from tensorweld.ops import views

_SEEDED = {"default_rng", "RandomState", "Random", "PCG64", "MT19937", "Philox", "SeedSequence"}


def _looking_inside(function: Any, otherwise: Any = None) -> Callable[..., Any]:
    """NumPy dispatches on an argument, but not on the items of a list, nor when making arrays."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not (ACTIVE.get() and holds_traced((args, kwargs))):
            return (otherwise or function)(*args, **kwargs)
        kwargs.pop("like", None)
        with at_user_line():
            return FUNCTIONS[Traced](function, args, kwargs)

    return call


def _maker(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that makes arrays. They are traced once the trace has had to write to one."""

    def make(*args: Any, **kwargs: Any) -> Any:
        trace, array = ACTIVE.get(), function(*args, **kwargs)
        is_new = array.base is None and not any(array is given for given in args)
        if trace and is_new and array.dtype.name in TRACEABLE:
            trace.made_buffers = True
            if trace.traces_buffers:
                with at_user_line():
                    blank = function in (np.zeros, np.zeros_like, np.empty, np.empty_like)
                    x = tensor_of(array.dtype.type(0) if blank else array)
                    return Tracer(views.broadcast_to(x, array.shape), layout_of(array))
        return array

    return _looking_inside(function, make)


def _length(value: Any) -> Any:
    return value.shape[0] if type(value) is Tracer and value.ndim else len(value)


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
        seed = seed.pinned() if type(seed) is Number else seed
        return (
            _refuse_random() if seed is None or type(seed) is _NoRandom else make(seed, **options)
        )

    return seeded


class _NumPy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return stand_in_for(getattr(np, name)) or getattr(np, name)


_MAKERS = (
    *(np.asarray, np.asanyarray, np.ascontiguousarray, np.array, np.arange, np.eye, np.identity),
    *(np.zeros, np.ones, np.empty, np.full, np.zeros_like, np.ones_like, np.empty_like),
    *(np.full_like, np.tri, np.linspace),
)
_BY_IDENTITY = {id(np): _NumPy("numpy"), id(len): _length} | {id(f): _maker(f) for f in _MAKERS}
_BY_IDENTITY |= {id(f): _looking_inside(f) for f in (np.sum, np.prod, np.mean, np.max, np.min)}


def _generator_behind(value: Any) -> Any:
    numpy_random = sys.modules.get("numpy.random")
    kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    source = value if isinstance(value, type) else getattr(value, "__self__", value)
    return source if isinstance(source, (random.Random, *kinds)) else None


def stand_in_for(value: Any) -> Any:
    numpy_random = sys.modules.get("numpy.random")
    if value is random or (numpy_random and value is numpy_random) or _generator_behind(value):
        return _NoRandom(value)
    if numpy_random and value is numpy_random.default_rng:
        return _needing_seed(value)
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
