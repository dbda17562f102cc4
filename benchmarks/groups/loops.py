"""Numerical kernels with loops, against the best of NumPy and Numba."""

from functools import partial

from benchmarks.loops.cases import CASES, ENGINES
from benchmarks.workload import Group, Row

GROUP = Group(
    "Loops",
    [
        Row(name, {x: partial(case.call, x) for x in ENGINES}, target=0.7, tolerance=1e-7)
        for name, case in CASES.items()
    ],
    target=1.5,
)
