"""What one run of a function records besides its graph: guards, and work on Python numbers.

Arithmetic on numbers stays in Python, so it keeps Python's meaning. It goes on a tape that is
replayed at each call, and whose slots feed the graph. The first slots hold the call's leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.tracing.location import unsupported, user_line
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, placeholder
from tensorweld.ir.size import Size, evaluate, provably_at_most, symbol


class Step(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]


class Stale(Exception):
    """A value that the trace relied on is different in this call."""


class Reach(Flag):
    """Stand-ins that a function could notice, so it gets them only if it is refused without."""

    NONE = 0
    BUFFERS = auto()
    """`np.zeros` and its kin give traced arrays, which can take traced values."""
    METHODS = auto()
    """Objects belong to subclasses, whose methods see stand-ins as functions do."""
    SCALAR_TYPES = auto()
    """`np.float32` and its kin convert traced values."""


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active_trace() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise escaped()
    return trace


def escaped() -> Exception:
    return unsupported(
        "this value was made while a jitted function was traced, and has no data outside that "
        "trace. Return it from that function, or pass it as an argument, instead of storing it."
    )


def _fingerprint(value: Any) -> Any:
    """Unlike `==`, it tells the zeros apart, and finds NaN the same as itself."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return type(value), repr(value)


class Trace:
    def __init__(self, leaves: Sequence[Any], sizes: dict[str, int], reach: Reach) -> None:
        self.sizes = sizes
        """The value of each symbol in this call."""
        self.values: list[Any] = [*leaves, sizes]
        self.sizes_slot = len(leaves)
        self.steps: list[Step] = []
        self.feeds: dict[Tensor, int] = {}
        """The graph's inputs, and the slot that each is fed from."""
        self.data: set[Tensor] = set()
        """The inputs that the function may not specialise on: its array arguments."""
        self.watched: set[Tensor] = set()
        """What is being differentiated by. A float that left the graph would lose its gradient."""
        self.targets: list[int] = []
        """The leaf that each write to an argument or a captured array was aimed at."""
        self.open_ended: list[Tensor] = []
        """Lists, such as of boxes, whose length can be expected to change from call to call."""
        self.guards: list[Check] = []
        self.size_sources: list[Tensor] = []
        self._reach = reach
        self.withheld = Reach.NONE
        self.refusal: Exception | None = None
        """Kept, because a function that catches it goes a way that it would not go untraced."""
        self._pinned: set[int] = set()

    @property
    def running(self) -> bool:
        return ACTIVE.get() is self

    def reaches(self, part: Reach) -> bool:
        """Whether to use these stand-ins. If not, notes that another attempt could."""
        self.withheld |= part & ~self._reach
        return part in self._reach

    def record(self, function: Callable[..., Any], *operands: int) -> int:
        """Apply `function` to slots, now and at each call. Gives the slot of the result."""
        self.values.append(function(*(self.values[slot] for slot in operands)))
        self.steps.append(Step(function, operands))
        return len(self.values) - 1

    def feed(self, slot: int, dtype: DType, shape: Sequence[Size], name: str) -> Tensor:
        x = placeholder(name, dtype, shape)
        self.feeds[x] = slot
        return x

    def pin(self, slot: int, what: str, origin: str | None = None) -> Any:
        """The value in a slot. The trace then serves only calls in which it is the same."""
        value = self.values[slot]
        if slot not in self._pinned:
            self._pinned.add(slot)
            kept = _fingerprint(value)
            reason = f"{what} changed, and {origin or user_line()} needs its value"

            def guard(found: Any) -> None:
                if _fingerprint(found) != kept:
                    raise Stale(reason)

            self.record(guard, slot)
        return value

    def size_slot(self, size: Size) -> int:
        return self.record(partial(evaluate, size), self.sizes_slot)

    def size_now(self, size: Size) -> int:
        try:
            return evaluate(size, self.sizes)
        except KeyError:
            raise unsupported(
                "this size depends on a model's data, so Python cannot know it while tracing. "
                "Return the array, and do this step outside the jitted function."
            ) from None

    def pin_size(self, size: Size) -> int:
        value = self.size_now(size)
        self._guard(size, value, equal=True)
        return value

    def at_most(self, left: Size, right: Size) -> bool:
        """Compare two sizes as they are now, and guard the outcome."""
        if provably_at_most(left, right):
            return True
        holds = self.size_now(right - left) >= 0
        self._guard(*((left, right) if holds else (right + 1, left)), equal=False)
        return holds

    def equal(self, left: Size, right: Size) -> bool:
        gap = left - right
        holds = self.size_now(gap) == 0
        self._guard(*((left, right) if holds else (1, gap * gap)), equal=holds)
        return holds

    def _guard(self, left: Size, right: Size, equal: bool) -> None:
        if not isinstance(left - right, int):
            self.guards.append(Check(left, right, equal, "Python used the size", user_line()))

    def known_value(self, x: Tensor) -> Array | None:
        """The value of `x`, behind guards, unless it depends on an array argument."""
        nodes = Graph([], [x]).nodes
        read = dict.fromkeys([x, *(operand for node in nodes for operand in node.inputs)])
        inputs = [y for y in read if y.node is None and y.value is None]
        if any(y in self.data or y not in self.feeds for y in inputs):
            return None
        if x.dtype.is_inexact and not self.watched.isdisjoint(read):
            return None
        for name in self.sizes:
            self.pin_size(symbol(name))
        arrays = [np.asarray(self.pin(self.feeds[y], y.name), y.dtype.numpy) for y in inputs]
        value = np.array(interpret(Graph(inputs, [x]), arrays, self.sizes)[0])
        value.flags.writeable = False  # A write to this copy would be lost.
        return value
