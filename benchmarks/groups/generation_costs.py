"""What the speed in `generation` costs: memory on its long prompt, and rounding."""

from benchmarks.language.files import SMALL
from benchmarks.language.rows import distance_row, memory_row
from benchmarks.workload import Group

GROUP = Group(
    "Memory and accuracy with SmolLM2-135M in 4 bits",
    [
        memory_row("peak memory with compilation", SMALL, warm=False),
        memory_row("peak memory from a warm cache", SMALL, warm=True, target=1.25),
        distance_row("distance of the logits from the float computation", SMALL, target=1.15),
    ],
    as_cost=True,
)
