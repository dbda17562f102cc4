"""A convolution's left side, read where it lies through tables of rows and terms.

Packing it would copy each element once for every tap, which can take as long as a narrow product.
"""

from collections.abc import Mapping
from dataclasses import replace

from tensorweld.backends.cpu.elements import interior
from tensorweld.backends.cpu.elements.loops import Loops
from tensorweld.backends.cpu.elements.nests import shape_nest
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.backends.cpu.products.blocks import Part, Windows
from tensorweld.backends.cpu.products.packing import Range, enter_depth, pack_row
from tensorweld.backends.cpu.products.product import Product
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Guard, Literal, Load
from tensorweld.ir.size import Atom, Size, atoms_of, provably_at_most, split_linear, substitute
from tensorweld.kernel.traverse import lookups_in, walk

_MOST_SCATTERED_TERMS = 256
"""Terms that are not neighbours each take a cache line."""


def windowed_load(x: Product, outer: Mapping[Atom, Size]) -> Load | None:
    """What the left side loads, if all rows clear of its padding have their terms equally apart."""
    left = x.body.left
    while isinstance(left, Guard) and isinstance(left.outside, Literal):
        left = left.inside
    needs_block = x.may_be_sparse or x.may_go_by_pieces or x.tile.instruction.is_amx
    if len(x.over) < 2 or needs_block or not isinstance(left, Load):
        return None
    if left.dtype is not x.tile.operands or lookups_in(left.index):
        return None
    offset, last = x.storage.offset(left.tensor, left.index), x.over[-1]
    offset = substitute(substitute(offset, x.binding), outer)
    if x.row in atoms_of(offset - _first_term(x, offset)):
        return None
    step, rest = split_linear(offset, last)
    if step == 1 and last not in atoms_of(rest):
        return left if last.extent % x.tile.group == 0 else None
    return left if x.tile.group == 1 and provably_at_most(x.terms, _MOST_SCATTERED_TERMS) else None


def _first_term(x: Product, offset: Size) -> Size:
    return substitute(offset, dict.fromkeys(x.over, 0))


def table_bytes(x: Product) -> tuple[Size, int]:
    """For the terms of both kinds of row, and for each row."""
    return 16 * x.depth, 16


def list_windows(
    x: Product, load: Load, point: Point, rows: Range, tables: Value, scratch: Value
) -> list[Part]:
    """The rows that can be read where they lie, then those that touch padding and are packed."""
    code, left, group = point.code, x.body.left, x.tile.group
    point, nest, probes = enter_depth(x, point, left, x.over)
    count, depth = rows[1] - rows[0], point.index(x.depth)
    clear = Windows(code.offset(tables, 2 * depth, DType.INT64), tables)
    packed = Windows(clear.rows, code.offset(tables, depth, DType.INT64))
    offset = x.storage.offset(load.tensor, load.index)
    start, k = _first_term(x, offset), x.term // group

    def list_term(at: Point) -> list[Value]:
        distance = offset - start - x.term % group
        clear.set_term(at.index(k), at.index(distance * load.dtype.itemsize))
        packed.set_term(at.index(k), at.index(k * x.tile.dtype.itemsize))
        return []

    Loops().run(point.at(x.row, rows[0]), nest.axes, list_term)
    guards = [expr for expr in walk(left) if isinstance(expr, Guard)]
    front, back = code.variable(0), code.variable(count)

    def list_row(point: Point) -> list[Value]:
        number = point.index(x.row.position) - rows[0]
        for at in interior.versions(point, [(left, {})], nest.axes):
            if at.spared.issuperset(guards):
                address = code.offset(at.sweep.base(load.tensor), at.index(start), load.dtype)
                clear.set_row(front.get(), address, number)
                front.set(front.get() + 1)
            else:
                pack_row(x, at, nest, probes, scratch)
                back.set(back.get() - 1)
                address = code.offset(scratch, number * at.index(x.left_pitch), x.tile.dtype)
                packed.set_row(back.get(), address, number)
        return []

    lines = shape_nest([x.row], probes)  # So that no row takes a division.
    point = replace(point, bindings=(*point.bindings, *lines.bindings))
    Loops().run_range(point, lines.axes, *rows, list_row, aligned=False)
    border = packed.at(back.get(), 0, x.tile.dtype), count - back.get()
    return [(clear, front.get()), border] if guards else [(clear, count)]
