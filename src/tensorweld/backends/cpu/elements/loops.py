"""Loops over a nest, in vectors with masked tails, folding what their bodies give."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from tensorweld.backends.cpu.elements import arithmetic
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.site import Tail
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis, extents, spread_over
from tensorweld.ir.size import product, provably_at_most

_BLOCK = 128
"""Terms that a sum adds in sequence before it starts a fresh accumulator, to bound its error."""
_MOST_SCALAR_TAIL = 4
_SQUARE_BLOCK = 128
"""Squares are taken in blocks this wide, since each column may be on a page of its own."""

Body: TypeAlias = Callable[[Point], Sequence[Value]]


class Fold(NamedTuple):
    combine: str
    identity: int | float
    dtype: DType

    def __call__(self, total: Value, term: Value) -> Value:
        if isinstance(term, Multiplied) and term.lanes == total.lanes:
            return term.code.multiply_add(*term.factors, total)
        return arithmetic.apply(self.combine, [total, term], self.dtype, self.dtype)

    def narrow(self, x: Value, lanes: int) -> Value:
        while x.lanes > lanes:
            low, high = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
            x = self(x.code.shuffle(x, None, low), x.code.shuffle(x, None, high))
        return x


class Multiplied(Value):
    """A product that remembers its factors, so that a sum can take it with one instruction."""

    __slots__ = ("factors",)

    def __init__(self, left: Value, right: Value) -> None:
        whole = left * right
        super().__init__(whole.code, whole.type, whole.text, whole.depth)
        self.factors = left, right


class Vectors(NamedTuple):
    """Which axis runs in vectors: `wide` lanes at a time, then `lanes` under a mask."""

    axis: Axis
    lanes: int
    wide: int
    rim: tuple[int, int] = (0, 0)
    """Places at each end that are left to the masked loop, so that the other needs no guards."""
    is_busy: bool = False
    """The body hides a fold's latency and needs the registers, so each total takes only one."""


def vectors_for(axis: Axis, lanes: int, unroll: int) -> Vectors:
    """Several registers at once hide latency, but not more than a short axis fills."""
    while unroll > 1 and isinstance(axis.extent, int) and axis.extent < lanes * unroll:
        unroll //= 2
    return Vectors(axis, lanes, lanes * unroll)


def unroll_for(operations: int) -> int:
    return 4 if operations <= 48 else 2 if operations <= 120 else 1


class _Totals:
    def __init__(self, code: Code, folds: Sequence[Fold], lanes: int) -> None:
        self._folds = folds
        self._totals = [code.variable(x.identity, Type(x.dtype, lanes)) for x in folds]

    def add(self, terms: Sequence[Value], mask: Value | None = None) -> None:
        for fold, total, term in zip(self._folds, self._totals, terms, strict=True):
            if mask is not None:
                term = term.code.select(mask, term, fold.identity)
            total.set(fold(total.get(), fold.narrow(term, total.type.lanes)))

    def get(self) -> list[Value]:
        return [total.get() for total in self._totals]


def _copies(point: Point, axes: Sequence[Axis]) -> list[Point]:
    points = [point]
    for axis in axes:
        assert isinstance(axis.extent, int)
        points = [at.fix(axis, position) for at in points for position in range(axis.extent)]
    return points


def _masked(point: Point, left: Value, short: int | None) -> Point:
    mask = point.lane_numbers(DType.INT32) < left.to(DType.INT32)
    return replace(point, mask=mask, tail=Tail(left >= point.lanes, short))


def run_segments(
    point: Point,
    axes: Sequence[Axis],
    start: Value,
    stop: Value,
    segment: Callable[[Point, Value, Value], None],
) -> None:
    """Cut a range of row-major positions into ranges along the last of `axes`."""
    code, (*outer, last) = point.code, axes
    if not outer:
        segment(point, start, stop)
        return
    line = Axis(f"{last.name}line", product(extents(outer)))
    binding = spread_over(outer, line.size)
    length = point.index(last.extent)
    divisor = length if length.constant else code.maximum(length, 1)
    with code.loop(start // divisor, (stop + length - 1) // divisor) as number:
        at = replace(point.at(line, number), bindings=(*point.bindings, binding))
        passed = number * length
        segment(at, code.maximum(start - passed, 0), code.minimum(stop - passed, length))


class Loops(NamedTuple):
    """How to run a nest. Its body gives a term for each fold."""

    vectors: Vectors | None = None
    unrolled: Collection[Axis] = ()
    folds: Sequence[Fold] = ()

    def run(self, point: Point, axes: Sequence[Axis], body: Body) -> list[Value]:
        """The folds over all points of `axes`."""
        totals = self._nest(point, axes, body)
        return [fold.narrow(x, point.lanes) for fold, x in zip(self.folds, totals, strict=True)]

    def _nest(self, point: Point, axes: Sequence[Axis], body: Body) -> Sequence[Value]:
        if not axes:
            return body(point)
        axis, rest = axes[0], axes[1:]

        def inside(inner: Point) -> Sequence[Value]:
            return self._nest(inner, rest, body)

        start, stop = point.code.constant(0), point.index(axis.extent)
        if self.vectors and axis == self.vectors.axis:
            return self.vector_loop(point, start, stop, inside, aligned=True)
        lanes = self.vectors.lanes if self.vectors and self.vectors.axis in rest else point.lanes
        if axis in self.unrolled:
            run = list(takewhile(self.unrolled.__contains__, axes))
            totals = _Totals(point.code, self.folds, lanes)
            for copy in _copies(point.unrolling(), run):
                totals.add(self._nest(copy, axes[len(run) :], body))
            return totals.get()
        return self._counted(
            point, axis, start, stop, 1, lanes, lambda i: inside(point.at(axis, i))
        )

    def _counted(
        self,
        point: Point,
        axis: Axis,
        start: Value,
        stop: Value,
        step: int,
        lanes: int,
        body: Callable[[Value], Sequence[Value]],
    ) -> list[Value]:
        code = point.code

        def block(first: Value, end: Value) -> list[Value]:
            totals = _Totals(code, self.folds, lanes)
            with code.loop(first, end, step) as position:
                totals.add(body(position))
            return totals.get()

        rounds = any(x.dtype.is_float and x.combine == "add" for x in self.folds)
        if not rounds or provably_at_most(axis.extent, _BLOCK * step):
            return block(start, stop)
        totals = _Totals(code, self.folds, lanes)
        with code.loop(start, stop, _BLOCK * step) as first:
            totals.add(block(first, code.minimum(first + _BLOCK * step, stop)))
        return totals.get()

    def vector_loop(
        self, point: Point, start: Value, stop: Value, body: Body, aligned: bool
    ) -> list[Value]:
        """`aligned` says that the range is cut only at multiples of the wide vector."""
        assert self.vectors
        code, (axis, lanes, wide, rim, is_busy) = point.code, self.vectors
        if any(rim) and not self.folds:
            self._rimmed_loop(point, start, stop, body)
            return []
        count = stop - start
        middle = stop - (count % wide if count.constant is None else int(count.constant) % wide)

        def whole(position: Value) -> Sequence[Value]:
            return body(replace(point.at(axis, position), vector=axis, lanes=wide))

        totals = _Totals(code, self.folds, lanes)
        if not provably_at_most(axis.extent, wide - 1):
            held = lanes if is_busy else wide
            totals.add(self._counted(point, axis, start, middle, wide, held, whole))
        if aligned and axis.extent % wide == 0:
            return totals.get()
        if point.sweep.prefers_scalar_tails and not self.folds and lanes <= _MOST_SCALAR_TAIL:
            end = stop - (count & lanes - 1)
            with code.loop(middle, end, lanes) as position:
                body(replace(point.at(axis, position), vector=axis, lanes=lanes))
            with code.loop(end, stop) as position:
                body(point.at(axis, position))
            return []
        with code.loop(middle, stop, lanes) as position:
            tail = replace(point.at(axis, position), vector=axis, lanes=lanes)
            if not aligned or axis.extent % lanes != 0:
                short = None if count.constant is None else int(count.constant) % lanes or None
                tail = _masked(tail, stop - position, short)
            totals.add(body(tail), tail.mask)
        return totals.get()

    def _rimmed_loop(self, point: Point, start: Value, stop: Value, body: Body) -> None:
        """Along an axis that leaves out the rim, the algebra of sizes can settle the guards.

        The middle is visited first, so the body must not depend on the order.
        """
        assert self.vectors
        code, (axis, lanes, wide, (head, foot), _) = point.code, self.vectors
        inner = Axis(f"{axis.name}inner", axis.extent - head - foot)
        first = code.minimum(code.maximum(start, head), stop)
        room = code.minimum(stop, point.index(axis.extent - foot)) - first
        middle = first + (code.maximum(room, 0) & -wide)
        with code.loop(first - head, middle - head, wide) as position:
            at = point.fix(axis, inner.size + head).at(inner, position)
            body(replace(at, vector=inner, lanes=wide))
        with code.loop(0, 2) as side:
            begin, end = (code.select(side.equals(0), *x) for x in ((start, middle), (first, stop)))
            with code.loop(begin, end, lanes) as position:
                at = replace(point.at(axis, position), vector=axis, lanes=lanes)
                body(_masked(at, end - position, None))

    def run_range(
        self,
        point: Point,
        axes: Sequence[Axis],
        start: Value,
        stop: Value,
        body: Body,
        aligned: bool,
    ) -> None:
        """Visit the points of `axes` whose row-major positions run from `start` up to `stop`."""
        code = point.code
        if not axes:
            body(point)
            return

        def segment(at: Point, first: Value, end: Value) -> None:
            if self.vectors:
                self.vector_loop(at, first, end, body, aligned)
                return
            with code.loop(first, end) as position:
                body(at.at(axes[-1], position))

        run_segments(point, axes, start, stop, segment)

    def run_squares(
        self, point: Point, axes: Sequence[Axis], lines: tuple[Value, Value], body: Body
    ) -> None:
        """Visit whole lines of the last axis, several at once, for a body that reads across."""
        assert self.vectors
        code, side, (*outer, turned, last) = point.code, self.vectors.wide, axes
        plane = Axis(f"{last.name}plane", product(extents(outer)))
        point = replace(point, bindings=(*point.bindings, spread_over(outer, plane.size)))
        height, width = code.maximum(point.index(turned.extent), 1), point.index(last.extent)
        top = Axis(f"{turned.name}top", turned.extent)

        def square(at: Point) -> list[Value]:
            for line in range(side):
                body(replace(at.fix(turned, top.size + line), square=(top, line)))
            return []

        with code.loop(0, width, _SQUARE_BLOCK) as left:
            right, number = code.minimum(left + _SQUARE_BLOCK, width), code.variable(lines[0])
            with code.forever() as leave_if:
                here = number.get()
                leave_if(here >= lines[1])
                at, first = point.at(plane, here // height), here % height
                count = code.minimum(code.minimum(lines[1] - here, height - first), side)
                done = code.select(count.equals(side), right & -side, left)
                with code.loop(left, done, side) as position:
                    square(replace(at.at(top, first).at(last, position), vector=last, lanes=side))
                with code.when(done < right), code.loop(first, first + count) as line:
                    self.vector_loop(at.at(turned, line), done, right, body, aligned=True)
                number.set(here + count)
