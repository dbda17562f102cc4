"""Sliding windows folded for several neighbouring pixels at once, as in a depthwise convolution.

The neighbours share their loads of the weights and of the pixels where their windows overlap. Each
load goes through a table of addresses, in which padding is a pixel like any other. So one loop
serves the middle and the edges, and a pixel has the same bits whoever its neighbours are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tensorweld.backends.cpu.elements import access, arithmetic
from tensorweld.backends.cpu.elements.loops import Loops, Vectors, run_segments
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.site import innermost_last
from tensorweld.backends.cpu.elements.storage import NEIGHBOUR
from tensorweld.backends.cpu.loop_ir.values import POINTER, Type, Value
from tensorweld.backends.cpu.rows.row_loops import fold_of, term_of
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Apply,
    Axis,
    Expr,
    Guard,
    Index,
    Literal,
    Load,
    Reduce,
    Scatter,
    extents,
    positions,
    spread_over,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, product, split_linear, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.kernel.traverse import axes_in, lookups_in

_MOST_NEIGHBOURS, _FEWEST_NEIGHBOURS = 8, 3
"""Eight totals hide an FMA's latency, and leave AVX2 the registers for a line of seven weights."""
_MOST_TAPS, _LONGEST_LINE, _MOST_COST = 128, 15, 8
_WIDEST_PREFETCHED = 2


class Window(NamedTuple):
    """A fold over `taps` of one `operand` that slides along `pixel`. Its weights stay put."""

    stage: Stage
    pixel: Axis
    channel: Axis
    taps: tuple[Axis, ...]
    operand: Expr
    load: Load
    """What the operand is wherever no margin is negative. Elsewhere it is `padding`."""
    margins: tuple[Size, ...]
    padding: int | float
    neighbours: int

    @property
    def padding_bytes(self) -> Size:
        return self.channel.extent * self.load.dtype.itemsize

    def fill_padding(self, point: Point, room: Value) -> None:
        dtype = self.load.dtype

        def fill(at: Point) -> list[Value]:
            value = at.code.constant(self.padding, Type(dtype.widened))
            access.write(at, room, self.channel.size, dtype, value)
            return []

        Loops(self._vectors(point.code.target)).run(point, [self.channel], fill)

    def fold(self, point: Point, count: Value, padding: Value) -> None:
        """The results of `count` pixels, from the one that `point` binds the stage's axes to."""
        code, stage, storage = point.code, self.stage, point.sweep.storage
        (*outer, last), dtype = self.taps, self.load.dtype
        line = Axis("line", product(extents(outer)))
        offset = storage.offset(self.load.tensor, self.load.index)
        start, places = substitute(offset, {self.channel: 0}), self._places(offset)
        lines = storage.layouts.typical(line.extent)
        table = code.allocate(POINTER, lines * len(places))
        point = point.bind(spread_over(outer, line.position))

        def entry(number: Value, place: int) -> Value:
            return code.offset(table, number * len(places) + place, DType.INT64)

        with code.loop(0, lines) as number:
            for place, ((neighbour, tap), *_) in enumerate(places):
                moved: dict[Atom, Size] = {self.pixel: self.pixel.size + neighbour, last: tap}
                at = point.at(line, number).bind(moved)
                tests = sorted((at.index(x) >= 0 for x in self.margins), key=innermost_last)
                is_real = reduce(Value.__and__, tests, count > neighbour)
                real = code.offset(at.sweep.base(self.load.tensor), at.index(start), dtype)
                code.store(entry(number, place), code.select(is_real, real, padding))

        def channels(point: Point) -> list[Value]:
            body, fold = stage.body, fold_of(stage)
            assert isinstance(body, Reduce)
            kind = Type(fold.dtype, point.lanes)
            totals = [code.variable(fold.identity, kind) for _ in range(self.neighbours)]
            with code.loop(0, lines) as number:
                self._prefetch(point, code.load(entry(number, len(places) - 1), POINTER), offset)
                for place, readers in enumerate(places):
                    address = code.load(entry(number, place), POINTER)
                    value = access.read(point, address, self.channel.size, dtype)
                    for neighbour, tap in readers:
                        at, total = point.at(line, number).bind({last: tap}), totals[neighbour]
                        at.memo[self.operand] = value
                        total.set(fold(total.get(), term_of(at, stage, body)))
            for neighbour, total in enumerate(totals):
                result = arithmetic.rounded(total.get(), stage.tensor.dtype)
                at = point.fix(NEIGHBOUR, neighbour)
                access.store(at, stage.tensor, positions(stage.axes), result)
            return []

        Loops(self._vectors(code.target)).run(point, [self.channel], channels)

    def _prefetch(self, point: Point, last: Value, offset: Size) -> None:
        """A line's next pixels, in order: no processor follows a walk across pixels' channels."""
        stride, dtype = split_linear(offset, self.pixel)[0] // self.channel.extent, self.load.dtype
        if isinstance(stride, int) and stride <= _WIDEST_PREFETCHED:
            ahead = point.loops[self.channel] * (stride * self.neighbours)
            for n in range(0, stride * self.neighbours * point.lanes, CACHE_LINE // dtype.itemsize):
                point.code.prefetch(point.code.offset(last, ahead + n, dtype))

    def _vectors(self, target: Target) -> Vectors:
        lanes = target.lanes(self.stage.tensor.dtype)
        return Vectors(self.channel, lanes, lanes)

    def _places(self, offset: Size) -> list[list[tuple[int, int]]]:
        """For each pixel that a line of the windows holds, the neighbours and taps that read it."""
        last = self.taps[-1]
        assert isinstance(last.extent, int)
        steps = [
            [split_linear(x, a)[0] for a in (self.pixel, last)] for x in (offset, *self.margins)
        ]
        readers: dict[tuple[Size, ...], list[tuple[int, int]]] = defaultdict(list)
        for neighbour in range(self.neighbours):
            for tap in range(last.extent):
                readers[tuple(a * neighbour + b * tap for a, b in steps)].append((neighbour, tap))
        return [readers[key] for key in sorted(readers)]


def run_neighbours(
    point: Point,
    axes: Sequence[Axis],
    row: Index,
    paddings: Mapping[Window, Value],
    one_row: Callable[[Point], object],
) -> None:
    """A task's rows, a few at a time: first their windows, and then all else for each."""
    sweep, code, [most] = point.sweep, point.code, {x.neighbours for x in paddings}
    for window, padding in paddings.items():
        window.fill_padding(point, padding)

    def segment(point: Point, first: Value, end: Value) -> None:
        with code.loop(first, end, most) as top:
            count, at = code.minimum(end - top, most), point.at(axes[-1], top)
            for window, padding in paddings.items():
                binding = sweep.storage.kernel.bind_rows(window.stage, row)
                window.fold(at.bind(binding), count, padding)
            with code.loop(0, count) as number:
                one_row(point.at(axes[-1], top + number).at(NEIGHBOUR, number))

    run_segments(point, axes, sweep.row, sweep.row_end, segment)


def _window_of(stage: Stage, kernel: Kernel, layouts: Layouts, target: Target) -> Window | None:
    body, axes = stage.body, layouts.in_memory_order(stage, stage.independent_axes)
    if not isinstance(body, Reduce) or len(axes) < 2 or stage.cost > _MOST_COST:
        return None
    if not isinstance(stage.depth, int) or not 1 < stage.depth <= _MOST_TAPS:
        return None
    *_, pixel, channel = axes
    taps = layouts.in_reading_order(stage.loads, [x for x in body.over if x.extent != 1])
    operands = _operands(body.value, pixel)
    if len(operands) != 1 or not set(stage.reads) <= set(kernel.inputs) or stage in kernel.stops:
        return None
    load, margins, paddings = operands[0], list[Size](), set[str]()
    padding: int | float = 0
    while isinstance(load, Guard) and isinstance(load.outside, Literal):
        margins, padding = [*margins, *load.margins], load.outside.value
        load, paddings = load.inside, paddings | {repr(padding)}
    if not isinstance(load, Load) or len(paddings) > 1 or lookups_in([*load.index, *margins]):
        return None
    offset, width = layouts.offset(load.tensor, load.index), layouts.typical(pixel.extent)
    slides = (
        all(isinstance(x.extent, int) for x in taps)
        and layouts.typical(taps[-1].extent) <= _LONGEST_LINE
        and all(_step(x, a) is not None for x in (offset, *margins) for a in (pixel, taps[-1]))
        and any({pixel, taps[-1]} <= set(atoms_of(i)) for i in load.index)
        and _step(offset, taps[-1])
        and _step(offset, channel) == 1
        and all(_step(x, channel) == 0 for x in margins)
    )
    fills = layouts.typical(channel.extent) >= target.lanes(stage.tensor.dtype)
    if not (slides and fills and width >= _FEWEST_NEIGHBOURS):
        return None
    counts = range(min(width, _MOST_NEIGHBOURS), _FEWEST_NEIGHBOURS - 1, -1)[:3]
    count = min(counts, key=lambda n: -(-width // n) * (n + 1))
    return Window(stage, pixel, channel, taps, operands[0], load, tuple(margins), padding, count)


def _operands(expr: Expr, pixel: Axis) -> list[Expr]:
    if isinstance(expr, Apply):
        return list({x: None for operand in expr.operands for x in _operands(operand, pixel)})
    return [expr] if pixel in axes_in(expr) else []


def _step(size: Size, axis: Axis) -> int | None:
    step, rest = split_linear(size, axis)
    return step if isinstance(step, int) and axis not in atoms_of(rest) else None


def with_windows(
    kernel: Kernel, layouts: Layouts, target: Target
) -> tuple[Kernel, dict[Stage, Window]]:
    """Each fold passes its result on through a copy, so that only its own sweep reads it."""
    windows: dict[Stage, Window] = {}
    if any(isinstance(x.body, Scatter) for x in kernel.stages):
        return kernel, windows
    for stage in kernel.stages:
        if not (window := _window_of(stage, kernel, layouts, target)):
            continue
        pixels = kernel
        if kernel.rows[stage][-1:] == ((window.channel,),) and not kernel.has_products:
            pixels = kernel.without_dim(len(kernel.dims) - 1)
        if pixels.inner_axes(stage) == (window.channel,):
            totals = replace(stage, tensor=Tensor(stage.tensor.type))
            copy = replace(stage, body=Load(totals.tensor, positions(stage.axes)))
            kernel = pixels.replacing({stage: [totals, copy]})
            windows[totals] = window._replace(stage=totals)
    return kernel, windows
