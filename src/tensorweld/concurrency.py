"""What lets threads compile and processes fork at any moment, without waiting for each other."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

from tensorweld.system import host

T = TypeVar("T")

_LOADED_ON_DEMAND = "tensorweld", "llvmlite", "onnx", "platformdirs"
llvm_lock = threading.RLock()
"""It is here, because a fork must know of it even while LLVM is still being loaded."""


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


def _modules_loading() -> set[str]:
    names = list(vars(importlib._bootstrap)["_module_locks"])
    return {name for name in names if name.partition(".")[0] in _LOADED_ON_DEMAND}


def _before_fork() -> None:
    """A child would wait for ever for a half-loaded module, or for a half-finished call of LLVM."""
    llvm_lock.acquire()
    awaited: set[str] = set()
    while names := _modules_loading() - awaited:  # While we wait, threads start on other modules.
        awaited |= names
        for name in names:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


host.on_fork(
    before=_before_fork, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release
)
