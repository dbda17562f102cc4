"""A 4-bit language model: a prompt up to its first token, then the mean of the next 48."""

from benchmarks.language.files import SMALL
from benchmarks.language.rows import LONG, SHORT, time_rows
from benchmarks.workload import Group

GROUP = Group(
    "Generation with SmolLM2-135M in 4 bits",
    [*time_rows(SMALL, SHORT, target=1.1), *time_rows(SMALL, LONG, target=1.1, most_rounds=3)],
    target=1.5,
)
