"""The method: check the engines against each other, then give them turns in rotation."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from benchmarks import worker
from benchmarks.worker import Worker
from benchmarks.workload import OURS, Row


@dataclass
class Result:
    name: str
    unit: str
    target: float | None
    in_mean: bool
    samples: dict[str, list[float]] = field(default_factory=dict)
    """By engine, one value a round."""
    faults: dict[str, str] = field(default_factory=dict)
    """By engine, why it failed or how far its result is off."""
    peer: str | None = None
    speed_up: float | None = None
    """The best peer's value over ours: the median over the rounds. None if ours is at fault."""
    flops: float | None = None
    bytes_moved: float | None = None


def hold_to(threads: int) -> None:
    """Give the processes started from now on this many cores and threads, and no telemetry."""
    # XLA has no setting for its threads, and takes their number from the affinity.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "TENSORWELD"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest difference over its largest magnitude. A NaN is infinitely off."""
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return math.inf
    errors = [
        np.abs(np.subtract(x, y, dtype=np.float64)).max() / (float(np.abs(y).max()) or 1)
        for x, y in zip(outputs, expected, strict=True)
        if y.size
    ]
    return float(np.nan_to_num(np.max(errors, initial=0), nan=math.inf, posinf=math.inf))


def best_peer(ours: Sequence[float], peers: dict[str, list[float]]) -> tuple[float, str]:
    """The lowest median of per-round ratios, and whose it is."""
    return min(
        (statistics.median(theirs / our for theirs, our in zip(values, ours, strict=True)), name)
        for name, values in peers.items()
    )


class Harness:
    """Measures the rows of one group, with a process for each engine that serves them all."""

    def __init__(self, group: str, rounds: int, seconds: float) -> None:
        self._group, self._rounds, self._seconds = group, rounds, seconds
        self._workers: dict[str, Worker] = defaultdict(Worker)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def measure(self, row: Row, engines: Sequence[str]) -> Result:
        result = Result(row.name, row.unit, row.target, row.in_mean)
        if row.setup:
            with self._blaming("set-up", result) as process:
                process.ask(worker.set_up, self._group, row.name)
        if not result.faults:
            self._prepare(row, engines, result)
            self._rotate(row, result)
        if OURS in result.samples and OURS not in result.faults:
            # A peer whose result is off stays in the race: leaving it out could only flatter us.
            peers = {e: v for e, v in result.samples.items() if e not in (OURS, *row.context)}
            if peers:
                result.speed_up, result.peer = best_peer(result.samples[OURS], peers)
            if row.work:
                with self._blaming(OURS, result) as process:
                    work = process.ask(worker.work_of, self._group, row.name)
                    result.flops, result.bytes_moved = map(float, work)
        return result

    def _prepare(self, row: Row, engines: Sequence[str], result: Result) -> None:
        oracle = None
        for engine in sorted(engines, key=lambda engine: engine.startswith(OURS)):
            with self._blaming(engine, result) as process:
                reading, outputs = process.ask(worker.prepare, self._group, row.name, engine)
                result.samples[engine] = [] if reading is None else [reading]
                if oracle is None:
                    oracle, expected = engine, outputs
                elif (error := relative_error(outputs, expected)) > row.tolerance:
                    result.faults[engine] = f"differs from {oracle} by {error:.1e}"

    def _rotate(self, row: Row, result: Result) -> None:
        # Readings are slow to take, so one is enough of an engine that is only shown.
        engines = [e for e, taken in result.samples.items() if not (taken and e in row.context)]
        for number in range(min(self._rounds, row.most_rounds or self._rounds)):
            for place in range(len(engines)):
                engine = engines[(number + place) % len(engines)]
                if engine in result.samples and len(result.samples[engine]) == number:
                    with self._blaming(engine, result) as process:
                        result.samples[engine].append(process.ask(worker.take_turn, self._seconds))

    @contextmanager
    def _blaming(self, engine: str, result: Result) -> Iterator[Worker]:
        """An engine's process. A failure in it costs that engine this row, and nothing more."""
        try:
            yield self._workers[engine]
        except Exception as error:
            result.faults[engine] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            result.samples.pop(engine, None)
            if isinstance(error, BrokenExecutor):
                self._workers.pop(engine).close()
