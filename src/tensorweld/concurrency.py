"""What lets threads compile and processes fork at any moment, without waiting for each other."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")


class ProcessLock:
    """`with lock():` is reentrant. A forked child has its own, since the holder may be gone."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())


class cached_property(Generic[T]):
    """Python 3.11's has one lock for all instances, which a fork can leave held for ever."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))


def _finish_imports() -> None:
    """Compiling loads modules on demand, and a child would wait for ever for a half-loaded one."""
    for name in list(vars(importlib._bootstrap)["_module_locks"]):
        if name.partition(".")[0] in ("tensorweld", "llvmlite", "onnx", "platformdirs"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


# These hooks run in reverse, so no later one gives other threads time to start another import.
os.register_at_fork(before=_finish_imports)
