"""Attention alone, with twelve heads of 64, against the FMA peak."""

from benchmarks.array_engines import array_row
from benchmarks.groups.arrays import attention
from benchmarks.workload import Group

GROUP = Group(
    "Attention",
    [
        array_row(f"{n} positions", attention, *[(1, 12, n, 64)] * 3, flops=4 * 12 * n * n * 64)
        for n in (512, 1024, 2048)
    ],
)
