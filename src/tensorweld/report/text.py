"""Numbers and lists as a report words them."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

_LISTED_ORIGINS = 3


def quantity(value: float, unit: str) -> str:
    """To three figures, with a decimal prefix."""
    for prefix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def abridged(items: Sequence[str]) -> str:
    hidden = len(items) - _LISTED_ORIGINS
    return ", ".join(items[:_LISTED_ORIGINS]) + (f" and {hidden} more" if hidden > 0 else "")


def places(origins: Sequence[str]) -> str:
    """Abridged, with files under the working directory named from there."""
    here = os.path.join(os.getcwd(), "")
    return abridged([x.removeprefix(here) if ".py:" in x else x for x in origins])
