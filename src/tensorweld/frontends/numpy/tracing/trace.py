"""What one run of a function records besides its graph: guards, and work on Python numbers.

Arithmetic on numbers stays in Python, so it keeps Python's meaning. It goes on a tape that is
replayed at each call, and whose slots feed the graph. The first slots hold the call's leaves.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import Flag, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.location import (
    invalid,
    is_tried,
    located,
    unsupported,
    user_line,
)
from tensorweld.frontends.numpy.tracing.scope import Scope
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Poly, Size, evaluate, provably_nonnegative, symbol, symbols_of
from tensorweld.ops import host, maps
from tensorweld.ops.checking import checked

_LARGEST_SYMBOL = 1 << 40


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
    NUMBER_TYPES = auto()
    """`int`, `float` and `bool` convert traced values."""
    SCALAR_TYPES = auto()
    """So do `np.float32` and its kin."""


class NeedsPython(UnsupportedError):
    """The function can go on only if Python runs it, on this call's values."""


class Impure(NeedsPython):
    """The function would have an effect, or read something that no guard can watch."""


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


def _enforce(check: Check, sizes: dict[str, int]) -> None:
    if not check.holds(sizes):
        raise Stale(f"{check.origin} was traced for {check}")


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
        self.scope = Scope(None)
        self.failures: dict[str, BaseException] = {}
        """What to raise for each message of a check."""
        self.lines: Counter[str] = Counter()
        """How many operations each of the user's lines has recorded."""
        self.scalars: Counter[str] = Counter()
        """How many of those gave a scalar, if the function `can_break`. Python is quick at them."""
        self.can_break = False
        self.watches: list[Callable[[], None]] = []
        """Each raises `Impure` if the function has changed something that it must not."""
        self.deputies: dict[int, tuple[Any, Callable[[], None]]] = {}
        """A twin and a watch for each ordinary array that a loop or a branch has chosen among."""
        self.catches = False
        """Whether any of the traced code might catch an exception."""
        self.classes: dict[int, Any] = {}
        """What the function sees in place of some classes, by their ids."""
        self.is_real = False
        """Whether this run is the call itself, so that it may have effects, and is not reused."""
        self.has_returned = False
        self.keeps_numbers = False
        """Whether loops that step Python numbers are unrolled, so that Python can use those."""
        self.lost_numbers = False
        self.unrolled_for = ""
        """Why the last loop that did not compile did not."""
        self.lost: dict[str, str] = {}
        """The variables that a loop or a branch has left without a value, and its line."""
        self.kinds_by_loop: dict[object, Any] = {}
        self._tape_symbols: set[str] = set()
        self._tape_guards: dict[Check, None] = {}
        self._numbers = itertools.count()
        self._reach = reach
        self.withheld = self.barred = Reach.NONE
        self.refusal: Exception | None = None
        """Kept, because a function that catches it goes a way that it would not go untraced."""
        self._pinned: set[int] = set()

    @property
    def running(self) -> bool:
        return ACTIVE.get() is self

    @property
    def size_sources(self) -> list[Tensor]:
        return self.scope.size_sources

    @size_sources.setter
    def size_sources(self, tensors: list[Tensor]) -> None:
        self.scope.size_sources = tensors

    def refuse(self, message: str, kind: type[NeedsPython] = NeedsPython) -> Exception:
        self.refusal = kind(located(message))
        return self.refusal

    def reaches(self, part: Reach) -> bool:
        """Whether to use these stand-ins. If not, notes that another attempt could."""
        self.withheld |= part & ~self._reach & ~self.barred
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

    def size_from_tape(self, slot: int, label: str) -> Size:
        """An integer on the tape as a symbol, which reaches the graph as the shape of an input."""
        if slot in self._pinned or not 0 <= self.values[slot] < _LARGEST_SYMBOL:
            return int(self.pin(slot, label))
        name = self.new_name(label if label.isidentifier() else "number")

        def carrier(value: Any) -> Array:
            if not 0 <= value < _LARGEST_SYMBOL:
                raise Stale(f"{label} is negative or huge")
            return np.empty((value, 0), np.uint8)

        self.feed(self.record(carrier, slot), DType.UINT8, (symbol(name), 0), label)
        self.sizes_slot = self.record(lambda old, x: old | {name: int(x)}, self.sizes_slot, slot)
        self.sizes = self.values[self.sizes_slot]
        self._tape_symbols.add(name)
        return symbol(name)

    def measured(self, count: Tensor, label: str) -> Size:
        """An int64 of the graph, which is not negative, as a symbol."""
        if count.value is not None:
            return int(count.value)
        name = self.new_name(label)
        self.size_sources.append(host.measure(count, names=(name,)))
        return symbol(name)

    def new_name(self, label: str) -> str:
        """For a symbol. No other scope has it, or the two sizes would be taken for equal."""
        return f"{label}_n{next(self._numbers)}"

    def fail_unless(self, holds: Tensor, error: BaseException) -> None:
        """The call raises `error` if it gets here and `holds` is false."""
        if self.catches and is_tried():
            raise self.refuse(hints.caught())
        message = f"{type(error).__name__} {len(self.failures)}:"
        self.failures[message] = error
        with stamping(user_line()):
            self.size_sources.append(checked(maps.cast(holds, DType.UINT8), holds, message))

    def varies(self, size: Size) -> bool:
        """Whether it depends on a loop's trip or on data, so that only the graph can know it."""
        return any(name not in self.sizes for name in symbols_of(size))

    def size_now(self, size: Size) -> int:
        if self.varies(size):
            raise self.refuse(
                "Python needs a number here that depends on data, or on the trip of a loop."
            )
        return evaluate(size, self.sizes)

    def pin_size(self, size: Size) -> int:
        value = self.size_now(size)
        self._guard(size, value, equal=True)
        return value

    def always(self, margin: Size) -> bool:
        """Whether `margin >= 0` wherever this point is reached. Guards keep a yes true."""
        if provably_nonnegative(margin):
            return True
        for worst in self.scope.worst_cases(margin, self.always):
            if provably_nonnegative(worst):
                return True
            if not self.varies(worst) and self.size_now(worst) >= 0:
                self._guard(0, worst, equal=False)
                return True
        return False

    def decide(self, margin: Size) -> bool | None:
        """Whether `margin >= 0`, behind guards, or None if that can go either way."""
        return True if self.always(margin) else False if self.always(-1 - margin) else None

    def at_most(self, left: Size, right: Size) -> bool:
        """Compare two sizes as they are now, and guard the outcome."""
        holds = self.decide(right - left)
        return self.size_now(right - left) >= 0 if holds is None else holds

    def equal(self, left: Size, right: Size) -> bool:
        gap = left - right
        if self.varies(gap) and (self.always(gap - 1) or self.always(-1 - gap)):
            return False
        holds = self.size_now(gap) == 0
        self._guard(*((left, right) if holds else (1, gap * gap)), equal=holds)
        return holds

    def assume(self, checks: Sequence[Check], in_region: bool) -> None:
        """Make guards of the checks that the binding of a call's shapes would not see."""
        for check in checks:
            is_hidden = in_region or not self._tape_symbols.isdisjoint(check.symbols)
            if is_hidden and not (self.varies(check.left) or self.varies(check.right)):
                if not check.holds(self.sizes):
                    raise invalid(f"{check.subject}.", check.origin or None)
                self._guard(check.left, check.right, check.equal)

    @property
    def all_guards(self) -> list[Check]:
        return [*self.guards, *self._tape_guards]

    def _guard(self, left: Size, right: Size, equal: bool) -> None:
        if isinstance(left - right, int):
            return
        check = Check(left, right, equal, "Python used the size", user_line())
        if self._tape_symbols.isdisjoint(check.symbols):
            self.guards.append(check)
        elif check not in self._tape_guards:
            self._tape_guards[check] = None
            self.record(partial(_enforce, check), self.sizes_slot)

    def known_value(self, x: Tensor, pins: bool = True, as_text: bool = False) -> Array | None:
        """The value of `x`, behind guards, unless it depends on an array argument.

        Unless it `pins`, it must need no guard.
        """
        nodes = Graph([], [x]).nodes
        read = dict.fromkeys([x, *(operand for node in nodes for operand in node.inputs)])
        inputs = [y for y in read if y.node is None and y.value is None]
        if any(y in self.data or y not in self.feeds for y in inputs):
            return None
        if x.dtype.is_inexact and not as_text and not self.watched.isdisjoint(read):
            return None
        if not self.is_real and any(node.op.name == "loop" for node in nodes):
            return None  # The interpreter would take long over a loop.
        used = [size for y in read for size in y.shape]
        used += [size for node in nodes for size in tree.leaves_of([*node.attrs.values()])]
        names = symbols_of(*(size for size in used if isinstance(size, Poly)))
        if (inputs or names) and not pins:
            return None
        if any(name not in self.sizes for name in names) and not self.is_real:
            return None
        for name in self.sizes.keys() & names:
            self.pin_size(symbol(name))
        arrays = [np.asarray(self.pin(self.feeds[y], y.name), y.dtype.numpy) for y in inputs]
        graph = Graph(inputs, [x], size_sources=self.size_sources if self.is_real else ())
        value = np.array(interpret(graph, arrays, self.sizes)[0])
        value.flags.writeable = False  # A write to this copy would be lost.
        return value
