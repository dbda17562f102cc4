"""Laying out the two sides of a contraction as the microkernel reads them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorweld.backends.cpu.code import Code
from tensorweld.backends.cpu.constants import Constants
from tensorweld.backends.cpu.loops import Loops, Vectors, vectors_for
from tensorweld.backends.cpu.microkernel import Tile
from tensorweld.backends.cpu.nests import Opaque, Probe, bound, probes_of, shape_nest, vector_cost
from tensorweld.backends.cpu.point import Point
from tensorweld.backends.cpu.storage import LANE, Register, Storage, round_up, row_pitch
from tensorweld.backends.cpu.values import Value
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import Axis, Contract, Expr, Load, extents, flatten, positions, unflatten
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import (
    Atom,
    Size,
    as_atom,
    atoms_of,
    ceil_div,
    product,
    split_linear,
    substitute,
)
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in

_ROWS_AHEAD = 8
FIRST_ROW, FIRST_COLUMN, PANEL = Register("first_row"), Register("first_column"), Register("panel")


@dataclass(frozen=True)
class Product:
    """A contraction stage within a sweep, whose loops are `row` and `column`."""

    stage: Stage
    body: Contract
    binding: Mapping[Atom, Size]
    tile: Tile
    row: Axis
    column: Axis
    storage: Storage

    @cached_property
    def over(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.body.over if axis.extent != 1)

    @property
    def dtype(self) -> DType:
        """Of the packed operands."""
        return DType.INT16 if self.tile.pairs else self.tile.dtype

    @property
    def group(self) -> int:
        return 2 if self.tile.pairs else 1

    @cached_property
    def depth(self) -> Size:
        """In the microkernel's elements."""
        return ceil_div(product(extents(self.over)), self.group)

    @cached_property
    def along_depth(self) -> Size:
        return flatten(positions(self.over), extents(self.over))

    @property
    def left_pitch(self) -> Size:
        return row_pitch(self.depth, self.tile.dtype)

    @property
    def right_bytes(self) -> Size:
        """Of a packed block of columns."""
        return (self.depth + 1) * self.tile.block_columns * self.tile.dtype.itemsize

    def left_in_place(self, outer: Mapping[Atom, Size]) -> tuple[Load, Size, Size] | None:
        """The load, its first offset and its pitch, if its rows already lie in memory as rows."""
        left, count = self.body.left, product(extents(self.over))
        if not isinstance(left, Load) or left.dtype is not self.dtype or count % self.group != 0:
            return None
        depth = Axis("depth", count)
        flat: dict[Atom, Size] = dict(
            zip(self.over, unflatten(depth.position, extents(self.over)), strict=True)
        )
        probe, *_ = bound(probes_of(self.storage, [left]), flat, self.binding, outer)
        step, rest = split_linear(probe.size, depth)
        pitch, start = split_linear(rest, self.row)
        tangled = {depth, self.row} & {*atoms_of(start), *atoms_of(pitch)}
        if tangled or (step != 1 and count != 1) or pitch % self.group != 0:
            return None
        if any(isinstance(atom, Opaque) for atom in atoms_of(start)):
            return None
        return left, start, pitch // self.group

    def pack_left(self, point: Point, scratch: Value, rows: tuple[Value, Value]) -> None:
        offset = (
            self.row.position - FIRST_ROW.size
        ) * self.left_pitch * self.group + self.along_depth
        probes = self._probes(point, self.body.left, offset)
        nest = shape_nest(self.over, probes)
        probes, lanes = bound(probes, *nest.bindings), point.code.target.lanes(self.dtype)
        typical = self.storage.layouts.typical
        axis = min(
            reversed(nest.axes),
            key=lambda a: vector_cost(a, probes, 2, lanes, typical),
            default=None,
        )
        loops = Loops(vectors_for(axis, lanes, 4) if axis else None)

        def copy(at: Point) -> list[Value]:
            at.write(scratch, offset, self.dtype, at.value(self.body.left))
            return []

        with point.code.loop(*rows) as row:
            loops.run(point.at(self.row, row).bind(*nest.bindings, self.binding), nest.axes, copy)

    def _probes(self, point: Point, expr: Expr, offset: Size) -> list[Probe]:
        probes = [*probes_of(self.storage, [expr]), Probe(offset)]
        return bound(probes, self.binding, *point.bindings)

    def packed_constant(self, constants: Constants) -> tuple[Tensor, Size] | None:
        """The right side packed once, if it is a constant, and the offset of the batch's panels."""
        right = self.body.right
        if not isinstance(right, Load) or right.tensor.value is None:
            return None
        value, column = right.tensor.value, self.stage.axes[self.body.column]
        kept = [
            (as_atom(i), size)
            for i, size in zip(right.index, value.shape, strict=True)
            if size != 1
        ]
        axes = [axis for axis, size in kept if isinstance(axis, Axis) and axis.extent == size]
        if len(set(axes)) != len(kept) or not {*self.over, column} <= set(axes):
            return None
        batch = [axis for axis in axes if axis != column and axis not in self.over]
        order = tuple(axes.index(axis) for axis in (*batch, *self.over, column))
        shape = (product(extents(batch)), product(extents(self.over)), column.extent)

        def pack() -> Array:
            return _panels(value.squeeze().transpose(order).reshape(shape), self, constants)  # type: ignore[arg-type]

        packed = constants.derived(right.tensor, (order, len(batch), self.tile), pack)
        each = self.depth * round_up(column.extent, self.tile.columns)
        return packed, flatten(positions(batch), extents(batch)) * each

    def pack_right(self, point: Point, scratch: Value, columns: tuple[Value, Value]) -> None:
        """Pack a block of columns. Those past the end of the last panel are zeros or repeats."""
        probes = self._probes(point, self.body.right, self.along_depth)
        nest, typical = shape_nest(self.over, probes), self.storage.layouts.typical
        probes = bound(probes[:-1], *nest.bindings)
        point = point.bind(*nest.bindings, self.binding)
        if len(nest.axes) == 1 and not self.tile.pairs and self.dtype.is_float:
            down, across = (
                vector_cost(a, probes, 1, 1, typical) for a in (nest.axes[0], self.column)
            )
            if down < across:
                return self._pack_transposed(point, nest.axes[0], scratch, columns)
        return self._pack_rows(point, nest.axes, scratch, columns)

    def _pack_rows(
        self, point: Point, axes: Sequence[Axis], scratch: Value, columns: tuple[Value, Value]
    ) -> None:
        code, width, (first, end) = point.code, self.tile.columns, columns
        line = self.along_depth // self.group * width * self.group + self.along_depth % self.group
        offset = PANEL.size * (self.depth * width * self.group) + line
        if self.group == 2 and product(extents(self.over)) % 2 != 0:
            self._clear_last_line(point, scratch)

        streamed = [self.body.right] if isinstance(self.body.right, Load) else []
        streamed = [load for load in streamed if not lookups_in(load.index)]

        def copy(at: Point) -> list[Value]:
            with code.loop(0, (end - first + width - 1) // width) as panel:
                start = first + panel * width
                whole = replace(
                    at.at(self.column, start).at(PANEL, panel), vector=self.column, lanes=width
                )
                for load in streamed:
                    ahead: dict[Atom, Size] = {x: x.size + _ROWS_AHEAD for x in self.over[-1:]}
                    whole.prefetch(
                        load.tensor, substitute(self.storage.offset(load.tensor, load.index), ahead)
                    )
                part = whole
                if self.column.extent % width != 0:
                    part = replace(
                        whole, mask=whole.lane_numbers(DType.INT32) < (end - start).to(DType.INT32)
                    )
                value = code.splat(part.value(self.body.right), width)
                if part.mask is not None:
                    value = code.select(part.mask, value, 0)
                whole.write(scratch, offset + LANE.size * self.group, self.dtype, value)
            return []

        Loops().run(point, axes, copy)

    def _clear_last_line(self, point: Point, scratch: Value) -> None:
        """An odd depth leaves half of the last pair unwritten."""
        code, width, depth = point.code, self.tile.columns, point.index(self.depth)
        zeros = code.vector([0] * width, self.tile.dtype)
        for panel in range(self.tile.block_columns // width):
            line = code.maximum(depth * (panel + 1) - 1, 0)
            code.store(code.offset(scratch, line * width, self.tile.dtype), zeros)

    def _pack_transposed(
        self, point: Point, axis: Axis, scratch: Value, columns: tuple[Value, Value]
    ) -> None:
        """Read vectors along the depth of several columns, and turn each square of them."""
        code, tile, (first, end) = point.code, self.tile, columns
        lanes, depth = tile.lanes, point.index(self.depth)
        with code.loop(0, (end - first + tile.columns - 1) // tile.columns * tile.vectors) as strip:
            start = strip // tile.vectors * depth * tile.columns + strip % tile.vectors * lanes

            def square(at: Point) -> list[Value]:
                places = (code.minimum(first + strip * lanes + n, end - 1) for n in range(lanes))
                rows = [
                    code.splat(at.at(self.column, x).value(self.body.right), lanes) for x in places
                ]
                for n, line in enumerate(_transposed(code, rows)):
                    k = at.loops[axis] + n
                    address = code.offset(scratch, start + k * tile.columns, tile.dtype)
                    if at.mask is None:
                        code.store(address, line)
                        continue
                    with code.when(k < depth):
                        code.store(address, line)
                return []

            Loops(Vectors(axis, lanes, lanes)).run(point, [axis], square)


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal blocks of squares twice the size of the last round's."""
    count, block = len(rows), 1
    while block < count:
        low = [lane if not lane & block else count + lane - block for lane in range(count)]
        high = [pick + block for pick in low]
        rows = [
            code.shuffle(rows[n & ~block], rows[n | block], high if n & block else low)
            for n in range(count)
        ]
        block *= 2
    return rows


def _panels(matrices: Array, product: Product, constants: Constants) -> Array:
    """[batch, depth, column] as [batch, panel, depth, column, pair], padded with zeros."""
    batch, depth, columns = matrices.shape
    width, group = product.tile.columns, product.group
    if depth % group:
        matrices = np.pad(matrices, ((0, 0), (0, 1), (0, 0)))
    lines, (whole, left) = -(-depth // group), divmod(columns, width)
    packed = constants.empty((batch, whole + bool(left), lines, width, group), product.dtype)
    grouped = matrices.reshape(batch, lines, group, columns)
    full = grouped[..., : whole * width].reshape(batch, lines, group, whole, width)
    packed[:, :whole] = full.transpose(0, 3, 1, 4, 2)
    if left:
        packed[:, whole] = 0
        packed[:, whole, :, :left] = grouped[..., whole * width :].transpose(0, 1, 3, 2)
    return packed
