"""The first call of each kernel with loops, in a new process with empty caches."""

from collections.abc import Callable

from benchmarks.loops.cases import CASES
from benchmarks.processes import reading, run_fresh
from benchmarks.workload import OURS, Call, Group, Row


def _first_call(name: str, engine: str) -> Callable[[], Call]:
    return lambda: lambda: reading("s", run_fresh("loop_kernel", name, engine))


def _row(name: str) -> Row:
    engines = {engine: _first_call(name, engine) for engine in ("Numba", OURS)}
    return Row(name, engines, target=1, unit="s", most_rounds=1)


GROUP = Group("Loops: import to first result", list(map(_row, CASES)), target=1, as_cost=True)
