"""An engine's own process. It is stopped between its turns, so that its pool cannot spin."""

import gc
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from benchmarks import groups
from benchmarks.workload import Call, Reading, Work

T = TypeVar("T")

# A sample this long dwarfs the clock's own cost.
_SAMPLE_SECONDS = 1e-3


class Worker:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._group = self._pool.submit(_detach).result()
        self._signal(signal.SIGSTOP)

    def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        self._signal(signal.SIGCONT)
        try:
            return self._pool.submit(function, *arguments).result()
        except KeyboardInterrupt:
            self._signal(signal.SIGKILL)  # The terminal's signal does not reach its group.
            raise
        finally:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self._pool.shutdown()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._group, number)


# The rest runs in the worker.

_call: Call | None = None


def _detach() -> int:
    # In a process group of its own, its children stop with it, and the system ends it if the
    # harness dies while it is stopped.
    os.setpgid(0, 0)
    os.dup2(2, 1)  # Standard output is for the tables.
    return os.getpid()


def set_up(group: str, row: str) -> None:
    groups.load(group).row(row).setup()


def work_of(group: str, row: str) -> Work:
    return groups.load(group).row(row).work()


def prepare(group: str, row: str, engine: str) -> tuple[float | None, list[np.ndarray]]:
    """Make the engine's call and run it once. Gives its reading, if any, and its outputs."""
    global _call
    _call = None
    gc.collect()
    _call = groups.load(group).row(row).engines[engine]()
    result = _call()
    if isinstance(result, Reading):
        return result.value, _arrays_in(result.outputs)
    _call()  # Some engines finish their own set-up in the second call.
    return None, _arrays_in(result)


def take_turn(seconds: float) -> float:
    """The call's own reading, or else the median of its times over about `seconds`, in ms."""
    start = time.perf_counter()
    result = _call()
    first = time.perf_counter() - start
    if isinstance(result, Reading):
        return result.value
    del result
    # The first call finds the caches full of another engine's data, so it counts only when it
    # is too long for that to matter.
    if first > 2 * seconds:
        return first * 1e3
    samples, repeats, end = [], 1, time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(repeats):
            _call()
        samples.append((time.perf_counter() - start) / repeats)
        repeats = max(1, int(_SAMPLE_SECONDS / samples[-1]))
    return statistics.median(samples) * 1e3


def _arrays_in(result: Any) -> list[np.ndarray]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [array for part in result for array in _arrays_in(part)]
    return [np.asarray(result.detach() if hasattr(result, "detach") else result)]
