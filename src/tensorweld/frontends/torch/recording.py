"""Tells users what ran where: a warning for what is left to torch, and the steps of a call."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.ir.dtype import Array
from tensorweld.plan.executable import Executable


class FallbackWarning(UserWarning):
    """Some operators of a compiled graph run in torch."""


@dataclass(frozen=True, eq=False)
class TorchStep:
    operator: str
    origin: str
    reason: str

    def record(self) -> None:
        if (steps := _steps.get()) is not None:
            steps.append(self)


class SegmentStep(NamedTuple):
    executable: Executable
    arrays: Sequence[Array]


_steps: ContextVar[list[TorchStep | SegmentStep] | None] = ContextVar("steps", default=None)


def record_segment(executable: Executable, arrays: Sequence[Array]) -> None:
    if (steps := _steps.get()) is not None:
        steps.append(SegmentStep(executable, arrays))


@contextmanager
def recording() -> Iterator[list[TorchStep | SegmentStep]]:
    steps: list[TorchStep | SegmentStep] = []
    token = _steps.set(steps)
    try:
        yield steps
    finally:
        _steps.reset(token)


def describe(steps: Iterable[TorchStep]) -> list[str]:
    """A line for each reason, which names each of its operators once."""
    operators: dict[str, dict[str, None]] = {}
    for step in steps:
        operators.setdefault(step.reason, {})[step.operator] = None
    return [f"{', '.join(names)}: {reason}" for reason, names in operators.items()]


def warn_about(steps: Iterable[TorchStep]) -> None:
    for line in describe(steps):
        warnings.warn(f"tensorweld leaves to torch {line}.", FallbackWarning, stacklevel=1)
