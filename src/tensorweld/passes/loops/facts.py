"""What is known about sizes inside a graph, and the parts of tensors that follow from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import gcd
from typing import NamedTuple

from tensorweld.ir.checks import Check
from tensorweld.ir.element import Axis
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import (
    Atom,
    Shape,
    Size,
    Symbol,
    as_atom,
    atoms_of,
    evaluate,
    provably_nonnegative,
    substitute,
    symbols_of,
    terms_of,
)
from tensorweld.ops import views
from tensorweld.ops.bodies import Loop, size_of

_ASSUMED_SIZE = 128


class Part(NamedTuple):
    """A strided range on each axis of a tensor."""

    starts: Shape
    steps: tuple[int, ...]
    counts: Shape

    @staticmethod
    def whole(x: Tensor) -> Part:
        return Part((0,) * x.rank, (1,) * x.rank, x.shape)

    @staticmethod
    def of(node: Node) -> Part:
        """What a slice reads of its operand, or a place writes of its base."""
        counts = (node.inputs[1] if node.op.name == "place" else node.output).shape
        pairs = zip(node.attrs["steps"], counts, strict=True)
        return Part(node.attrs["starts"], tuple(1 if n == 1 else s for s, n in pairs), counts)

    def read(self, x: Tensor) -> Tensor:
        return views.strided_slice(x, self.starts, self.steps, self.counts)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        if self == Part.whole(base):
            return value
        return views.place(base, value, self.starts, self.steps)

    def ends(self) -> list[tuple[Size, Size]]:
        """The lowest and the highest index on each axis, unless it is empty."""
        return [
            (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]  # type: ignore[misc]
            for start, step, count in zip(*self, strict=True)
        ]

    def at(self, values: Mapping[Atom, Size]) -> Part:
        starts, counts = (
            tuple(substitute(size, values) for size in sizes)
            for sizes in (self.starts, self.counts)
        )
        return Part(starts, self.steps, counts)

    def varies_with(self, atom: Atom) -> bool:
        return any(atom in atoms_of(size) for size in (*self.starts, *self.counts))


@dataclass(frozen=True)
class Facts:
    typical: Mapping[str, int]
    rewrites: tuple[Mapping[Atom, Size], ...] = ()
    """Substitutions, to be made in order, that build what is known into the symbols."""
    margins: tuple[Size, ...] = ()
    """Other sizes that are not negative."""
    _proofs: dict[Size, bool] = field(default_factory=dict, init=False)

    def _rewritten(self, size: Size) -> Size:
        for values in self.rewrites:
            size = substitute(size, values)
        return size

    def holds(self, margin: Size) -> bool:
        """True only if `margin >= 0` wherever the graph runs."""
        if isinstance(margin, int):
            return margin >= 0
        if margin not in self._proofs:
            size = self._rewritten(margin)
            self._proofs[margin] = provably_nonnegative(size) or any(
                provably_nonnegative(size - self._rewritten(known)) for known in self.margins
            )
        return self._proofs[margin]

    def implies(self, check: Check) -> bool:
        gap = check.right - check.left
        return self.holds(gap) and (not check.equal or self.holds(-gap))

    def given(self, checks: Iterable[Check]) -> Facts:
        facts = self
        for check in checks:
            if not check.equal:
                facts = facts.assuming(check.right - check.left)
                continue
            left, right = map(facts._rewritten, (check.left, check.right))
            if not isinstance(as_atom(left), Symbol):
                left, right = right, left
            if isinstance(atom := as_atom(left), Symbol) and atom not in atoms_of(right):
                facts = facts._with(atom, right)
            else:
                facts = facts.assuming(left - right).assuming(right - left)
        return facts

    def _with(self, atom: Atom, size: Size) -> Facts:
        return replace(self, rewrites=(*self.rewrites, {atom: size}))

    def assuming(self, margin: Size) -> Facts:
        """These facts, and that `margin >= 0`."""
        if isinstance(margin, int) or self.holds(margin):
            return self
        return replace(self, margins=(*self.margins, margin))

    def counting(self, counter: Symbol, trips: Size) -> Facts:
        """Inside a loop, whose trip's number is `counter`."""
        inside = self.assuming(trips - 1)
        typical = {**self.typical, counter.name: self.likely(trips) // 2}
        position = Axis(counter.name, inside._rewritten(trips)).position
        return replace(inside._with(counter, position), typical=typical)

    def inside(self, loop: Loop) -> Facts:
        """Before the checks of its body."""
        counter, trips = loop.counter, size_of(loop.trips)
        if trips is None:
            return self
        return self.counting(counter, trips) if counter else self.assuming(trips - 1)

    def never_runs(self, loop: Loop) -> bool:
        trips = size_of(loop.trips)
        return loop.going.scalar == 0 or (trips is not None and self.holds(-trips))

    def surely_runs(self, loop: Loop) -> bool:
        trips = size_of(loop.trips)
        return bool(loop.going.scalar) and trips is not None and self.holds(trips - 1)

    def likely(self, size: Size) -> int:
        names = symbols_of(size)
        return evaluate(size, {name: self.typical.get(name, _ASSUMED_SIZE) for name in names})

    def apart(self, one: Part, other: Part) -> bool:
        """Do two parts of a tensor have no element in common?"""
        for axis, (a, b) in enumerate(zip(one.ends(), other.ends(), strict=True)):
            if self.holds(b[0] - a[1] - 1) or self.holds(a[0] - b[1] - 1):
                return True
            # They may interleave, as the even and the odd elements do.
            gap = dict(terms_of(one.starts[axis] - other.starts[axis]))
            offset = gap.pop((), 0)
            steps = (part.steps[axis] for part in (one, other) if part.counts[axis] != 1)
            if (period := gcd(*gap.values(), *steps)) and offset % period:
                return True
        return False

    def within(self, inner: Part, outer: Part) -> Part | None:
        """`inner` as a part of `outer`, if it lies inside."""
        starts, steps = [], []
        for axis, (a, b) in enumerate(zip(inner.ends(), outer.ends(), strict=True)):
            same = all(x[axis] == y[axis] for x, y in zip(inner, outer, strict=True))
            if not same and not (
                outer.steps[axis] == 1 and self.holds(a[0] - b[0]) and self.holds(b[1] - a[1])
            ):
                return None
            starts.append(inner.starts[axis] - outer.starts[axis])
            steps.append(1 if same else inner.steps[axis])
        return Part(tuple(starts), tuple(steps), inner.counts)

    def is_harmless(self, node: Node) -> bool:
        """May it run where the program would not have run it, given that its checks hold?"""
        if node.op.kind in (Kind.HOST, Kind.REGION) or can_fail(node):
            return False
        if not all(self.holds(size) for size in node.output.shape):
            return False
        if node.op.name not in ("slice", "place"):
            return node.op.name not in ("restride", "gather", "scatter")
        ends = zip(Part.of(node).ends(), node.inputs[0].shape, strict=True)
        return all(self.holds(low) and self.holds(size - 1 - high) for (low, high), size in ends)


def can_fail(node: Node) -> bool:
    """Can data make this primitive fail?"""
    is_indexed = node.op.name in ("gather", "scatter") and None in node.attrs["sources"]
    return node.op.name == "check" or (is_indexed and not node.attrs["clamp"])
