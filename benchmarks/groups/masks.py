"""Boolean masks inside loops, against the best of NumPy and Numba."""

from functools import partial

from benchmarks.loops.cases import ENGINES, WITH_MASKS
from benchmarks.workload import Group, Row

GROUP = Group(
    "Masks",
    [
        Row(name, {x: partial(case.call, x) for x in ENGINES}, target=1.5, tolerance=1e-7)
        for name, case in WITH_MASKS.items()
    ],
)
