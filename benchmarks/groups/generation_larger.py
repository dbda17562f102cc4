"""The times of `generation`, on a larger model that nothing is tuned on."""

from benchmarks.language.files import LARGER
from benchmarks.language.rows import LONG, SHORT, time_rows
from benchmarks.workload import Group

GROUP = Group(
    "Generation with SmolLM2-360M in 4 bits",
    [*time_rows(LARGER, SHORT, most_rounds=3), *time_rows(LARGER, LONG, most_rounds=1)],
    target=1.3,
)
