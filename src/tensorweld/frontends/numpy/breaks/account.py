"""The breaks of a function and the compilations of its pieces, to warn of and to report."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tensorweld.errors import BreakWarning
from tensorweld.frontends.numpy.calls.compiler import Compiler

OBSERVER: ContextVar[Callable[[Any, Any, Any], None] | None] = ContextVar("observer", default=None)
"""Is shown each piece, with its arguments, before that runs."""


class Cost(StrEnum):
    PLAIN = "So {} runs in NumPy, and gains nothing"
    SPLIT = (
        "So Python runs {} at every call, nothing fuses across this line, and each compiled piece "
        "costs about 10 microseconds more"
    )
    RERUN = "So {} is traced again at every call, with its loops unrolled"


@dataclass
class Warner:
    name: str
    has_warned: bool = False

    def warn(self, reason: str, cost: Cost) -> None:
        if self.has_warned:
            return
        self.has_warned = True
        first, _, source = reason.partition("\n")
        advice = "Its report lists every break; whole=True makes one an error."
        message = f"{first} {cost.format(self.name)}. {advice}"
        file, _, line = first.partition(": ")[0].rpartition(":")
        number = int(line) if line.isdecimal() else 0
        warnings.warn_explicit(f"{message}\n{source}".rstrip(), BreakWarning, file, number)


@dataclass
class Account:
    warner: Warner
    notes: dict[str, None] = field(default_factory=dict)
    compilers: list[Compiler] = field(default_factory=list)

    @property
    def compiles(self) -> bool:
        return any(compiler.latest for compiler in self.compilers)

    def note_break(self, reason: str, is_plain: bool) -> None:
        rest = " NumPy runs all of that function." if is_plain else ""
        self.notes[f"Break at {reason.partition(chr(10))[0]}{rest}"] = None
        self.warner.warn(reason, Cost.PLAIN if is_plain else Cost.SPLIT)
