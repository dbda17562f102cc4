"""Evaluating the sides of a contraction into the layouts that the microkernel reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.backends.cpu.elements import access, arithmetic, interior
from tensorweld.backends.cpu.elements.loops import Loops, Vectors, vectors_for
from tensorweld.backends.cpu.elements.nests import (
    Nest,
    Probe,
    Role,
    bound,
    probes_of,
    shape_nest,
    vector_cost,
)
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.storage import LANE, Register
from tensorweld.backends.cpu.loop_ir.shuffles import transposed, woven
from tensorweld.backends.cpu.loop_ir.values import Number, Type, Value
from tensorweld.backends.cpu.products.blocks import Block
from tensorweld.backends.cpu.products.product import Product
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis, Expr, Load
from tensorweld.ir.size import Atom, Size, substitute
from tensorweld.kernel.traverse import loads_in, lookups_in

FIRST_ROW, _PANEL = Register("first_row"), Register("panel")
_TERMS_AHEAD, _BYTES_AHEAD = 8, 4096
_FEW_TERMS = 8
_MOST_COPIES = 36
_MOST_TURNED_LOADS = 128
"""Turning a strip repeats the code of its side for each lane."""

Range: TypeAlias = tuple[Value, Value]


def pack_left(x: Product, point: Point, scratch: Value, rows: Range) -> None:
    """As rows of terms, `left_pitch` apart."""
    code, left, lanes = point.code, x.body.left, x.tile.lanes
    point, nest, probes = enter_depth(x, point, left, x.over)

    if _is_turned(x, left, nest, probes, x.row, nest.axes[-1:]):
        terms = code.constant(0), point.index(x.terms)
        with code.loop(*terms, lanes * x.tile.group) as first:

            def store(row: Value, line: Value) -> None:
                position = (row - rows[0]) * point.index(x.left_pitch * x.tile.group) + first
                code.store(code.offset(scratch, position, x.tile.operands), line)

            _turn_strip(x, point, left, (x.row, rows), (nest.axes[0], (first, terms[1])), store)
        return

    with code.loop(*rows) as row:
        for version in interior.versions(point.at(x.row, row), [(left, {})], nest.axes):
            pack_row(x, version, nest, probes, scratch)
    if x.is_ragged:
        fill_last_words(x, point, Block(scratch, point.index(x.left_pitch)), rows)


def fill_last_words(x: Product, point: Point, left: Block, rows: Range) -> None:
    """The right side's are filled with zeros, but zero times a stray NaN would be NaN."""
    code, operands = point.code, x.tile.operands
    if operands.is_float:
        with code.loop(0, rows[1] - rows[0]) as row:
            end = code.offset(left.at(row, 0, x.tile.dtype).start, point.index(x.terms), operands)
            code.store(end, code.constant(0, Type(arithmetic.storage(operands))))


def pack_row(x: Product, point: Point, nest: Nest, probes: list[Probe], scratch: Value) -> None:
    offset = (x.row.position - FIRST_ROW.size) * x.left_pitch * x.tile.group + x.term
    probes, lanes = probes + bound([Probe(offset)], *nest.bindings), x.tile.lanes
    typical = x.storage.layouts.typical
    axis = min(
        nest.axes[::-1], key=lambda a: vector_cost(a, probes, 2, lanes, typical), default=None
    )

    def copy(at: Point) -> list[Value]:
        access.write(at, scratch, offset, x.tile.operands, at.value(x.body.left))
        return []

    if all(isinstance(a.extent, int) and a.extent < _FEW_TERMS for a in nest.axes):
        axis = None  # No axis fills a vector, as in a network's first layer.
    vectors = vectors_for(axis, lanes, 4) if axis else None
    at_edge = not point.spared and any(x.role is Role.MARGIN for x in probes)
    Loops(vectors, () if at_edge else _short_axes(nest.axes, vectors)).run(point, nest.axes, copy)


def _short_axes(axes: Sequence[Axis], vectors: Vectors | None) -> list[Axis]:
    """The innermost loops, as far as they are quicker as straight-line copies."""
    chosen: list[Axis] = []
    copies = 1
    for axis in reversed(axes):
        lanes = vectors.lanes if vectors and axis == vectors.axis else 1
        if not isinstance(axis.extent, int):
            break
        if (copies := copies * -(-axis.extent // lanes)) > _MOST_COPIES:
            break
        chosen += [axis] if lanes == 1 else []
    return chosen


def right_source(x: Product, point: Point, column: Number) -> Value:
    """Where a column starts, in the one variable that a right side is made from."""
    [right], point = loads_in(x.body.right), point.at(x.column, point.code.constant(0) + column)
    start = point.bind(dict.fromkeys(x.over, 0), x.binding)
    offset = start.index(x.storage.offset(right.tensor, right.index))
    return point.code.offset(point.sweep.base(right.tensor), offset, right.dtype)


def pack_right(x: Product, point: Point, scratch: Value, columns: Range) -> None:
    """As panels. Columns past the end of the last one are zeros or repeats."""
    code, tile, (first, end) = point.code, x.tile, columns
    over = x.storage.layouts.in_reading_order(loads_in(x.body.right), x.over)
    point, nest, probes = enter_depth(x, point, x.body.right, over)
    panels = (end - first + tile.columns - 1) // tile.columns
    if not nest.axes or not _is_turned(x, x.body.right, nest, probes, nest.axes[0], [x.column]):
        _pack_lines(x, point, nest, scratch, columns, panels)
        return
    terms, depth = (code.constant(0), point.index(x.terms)), point.index(x.depth)
    with code.loop(0, panels * tile.vectors) as strip:
        start = strip // tile.vectors * depth * tile.columns + strip % tile.vectors * tile.lanes

        def store(position: Value, line: Value) -> None:
            step = point.at(nest.axes[0], position).index(x.term // tile.group)
            code.store(code.offset(scratch, start + step * tile.columns, tile.dtype), line)
            if x.is_right_by_columns:  # Squares are read in an order that no processor foresees.
                passed = (strip * terms[1] + position) * tile.lanes
                ahead = code.offset(right_source(x, point, first), _BYTES_AHEAD)
                code.prefetch(code.offset(ahead, passed, tile.operands))

        across = x.column, (first + strip * tile.lanes, end)
        _turn_strip(x, point, x.body.right, (nest.axes[0], terms), across, store)


def enter_depth(
    x: Product, point: Point, side: Expr, over: Sequence[Axis]
) -> tuple[Point, Nest, list[Probe]]:
    probes = bound(probes_of(x.storage, [side]), x.binding, *point.bindings)
    nest = shape_nest(over, probes)
    return point.bind(x.binding, *nest.bindings), nest, bound(probes, *nest.bindings)


def _walks_words(x: Product, nest: Nest) -> bool:
    """Is there one loop over the terms, which meets those of a word one after another?"""
    if len(nest.axes) != 1:
        return False
    return x.tile.group == 1 or bound([Probe(x.term)], *nest.bindings)[0].size == nest.axes[0].size


def _words(x: Product, members: Sequence[Value]) -> Value:
    """Each member gives one term of every word, or a lone member all of them in turn."""
    if x.tile.group == 1:
        return members[0]
    stored = [arithmetic.to_storage(member, x.tile.operands) for member in members]
    return (woven(stored) if stored[1:] else stored[0]).bits_as(x.tile.dtype)


def _is_turned(
    x: Product, side: Expr, nest: Nest, probes: list[Probe], read: Axis, written: Sequence[Axis]
) -> bool:
    """Is a side best read along `read` and transposed, when it is wanted along `written`?"""
    if not _walks_words(x, nest) or read.extent == 1:
        return False
    if len(loads_in(side)) * x.tile.lanes * x.tile.group > _MOST_TURNED_LOADS:
        return False
    costs = [vector_cost(a, probes, 1, 1, x.storage.layouts.typical) for a in (read, *written)]
    return costs[0] < costs[1]


def _pack_lines(
    x: Product, point: Point, nest: Nest, scratch: Value, columns: Range, panels: Value
) -> None:
    code, right, width, (first, end) = point.code, x.body.right, x.tile.columns, columns
    group, line = x.tile.group, (_PANEL.size * x.depth + x.term // x.tile.group) * width

    def in_panel(at: Point, panel: Value) -> Point:
        start = first + panel * width
        return replace(at.at(x.column, start).at(_PANEL, panel), vector=x.column, lanes=width)

    def read(at: Point) -> Value:
        if isinstance(right, Load) and not lookups_in(right.index):
            ahead: dict[Atom, Size] = {axis: axis.size + _TERMS_AHEAD for axis in x.over[-1:]}
            source = x.storage.offset(right.tensor, right.index)
            access.prefetch(at, right.tensor, substitute(source, ahead))
        if x.column.extent % width == 0:
            return code.splat(at.value(right), width)
        mask = at.lane_numbers(DType.INT32) < (end - at.loops[x.column]).to(DType.INT32)
        return _zero_unless(mask, code.splat(replace(at, mask=mask).value(right), width), x)

    if _walks_words(x, nest):
        [axis], terms = nest.axes, point.index(x.terms)
        with code.loop(0, terms, group) as term, code.loop(0, panels) as panel:
            at = in_panel(point, panel)
            members = _members(x, term, terms, lambda place: read(at.at(axis, place)))
            address = code.offset(scratch, at.at(axis, term).index(line), x.tile.dtype)
            code.store(address, _words(x, members))
        return

    if x.is_ragged:
        with code.loop(0, panels) as panel:
            last = code.maximum(point.index(x.depth) * (panel + 1) - 1, 0)
            zeros = code.vector([0] * width, x.tile.dtype)
            code.store(code.offset(scratch, last * width, x.tile.dtype), zeros)

    def copy(at: Point) -> list[Value]:
        with code.loop(0, panels) as panel:
            whole, offset = in_panel(at, panel), (line + LANE.size) * group + x.term % group
            access.write(whole, scratch, offset, x.tile.operands, read(whole))
        return []

    Loops().run(point, nest.axes, copy)


def _zero_unless(condition: Value, value: Value, x: Product) -> Value:
    stored = value.code.select(condition, arithmetic.to_storage(value, x.tile.operands), 0)
    return arithmetic.from_storage(stored, x.tile.operands)


def _members(x: Product, first: Value, end: Value, read: Callable[[Value], Value]) -> list[Value]:
    """The terms of the word that starts at `first`."""
    members = [read(first)]
    for term in (first + n for n in range(1, x.tile.group)):
        value = read(first.code.minimum(term, end - 1))
        members.append(_zero_unless(term < end, value, x) if x.is_ragged else value)
    return members


def _turn_strip(
    x: Product,
    point: Point,
    side: Expr,
    along: tuple[Axis, Range],
    across: tuple[Axis, Range],
    store: Callable[[Value, Value], None],
) -> None:
    """Read vectors of words `along`, at a vector's worth of places `across`, and transpose them.

    `store(position along, line)` gets the results. Places past the end repeat the last term.
    """
    code, lanes = point.code, x.tile.lanes
    (axis, (start, stop)), (other, (first, end)) = along, across
    step = 1 if axis == x.row else x.tile.group

    def square(at: Point) -> list[Value]:
        def read(place: Value) -> Value:
            return code.splat(at.at(other, place).value(side), at.lanes)

        def words(n: int) -> Value:
            if axis == x.row:
                term = code.minimum(first + n * x.tile.group, end - 1)
                return _words(x, _members(x, term, end, read))
            value = read(code.minimum(first + n, end - 1))
            if at.mask is not None and x.is_ragged:
                value = _zero_unless(at.mask, value, x)
            return _words(x, [value])

        for n, line in enumerate(transposed(list(map(words, range(lanes))))):
            position = at.loops[axis] + n * step
            if at.mask is None:
                store(position, line)
                continue
            with code.when(position < stop):
                store(position, line)
        return []

    vectors = Vectors(axis, lanes * step, lanes * step)
    Loops(vectors).vector_loop(point, start, stop, square, axis != x.row)
