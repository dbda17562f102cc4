"""What a benchmark is made of: groups of rows, each the same work done by several engines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

OURS = "tensorweld"

Call = Callable[[], Any]
"""The call that a user makes. It gives an array or tensor, or a list, tuple or dict of them."""


class Work(NamedTuple):
    """The least that a call must do, which sets the floor on its time."""

    flops: float
    bytes_moved: float


class Reading(NamedTuple):
    """What a call gives when it measures itself, as a start from a fresh process must."""

    value: float
    outputs: Any


@dataclass(frozen=True)
class Row:
    name: str
    engines: Mapping[str, Callable[[], Call]]
    """By name, what loads or compiles the call, in that engine's process. One is `OURS`.

    The first of the others gives the result that the rest are checked against.
    """
    target: float | None = None
    tolerance: float = 2e-4
    """On the largest difference in an output, over that output's largest magnitude."""
    context: Sequence[str] = ()
    """Engines that are shown, but take no part in the ratio."""
    in_mean: bool = True
    """Whether the row counts in its group's geometric mean."""
    setup: Callable[[], object] | None = None
    """Downloads or exports, done first, in a process of its own."""
    work: Callable[[], Work] | None = None
    """Called in our engine's process, after its call is made."""
    unit: str = "ms"
    """Of a `Reading`. Calls that the harness times are in ms."""
    most_rounds: int | None = None


@dataclass(frozen=True)
class Group:
    title: str
    rows: Sequence[Row]
    target: float | None = None
    """For the geometric mean, which is shown only if there is a target."""
    as_cost: bool = False
    """True gives ratios as ours over the peer's, so that a target is a ceiling."""

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)
