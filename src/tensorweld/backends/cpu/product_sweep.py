"""The schedule for contractions: a block of columns at a time, finished while it is in cache.

Whatever the operands' expressions hold runs while they are packed, and the maps that follow run
on the block as soon as the microkernel has written it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from tensorweld.backends.cpu import access, arithmetic
from tensorweld.backends.cpu.grid import SweepShape
from tensorweld.backends.cpu.loops import Loops, unroll_for, vectors_for
from tensorweld.backends.cpu.microkernel import Block, block_product, choose_tile, listed
from tensorweld.backends.cpu.nests import Probe, bound, probes_of, shape_nest
from tensorweld.backends.cpu.packing import FIRST_ROW, pack_left, pack_right
from tensorweld.backends.cpu.point import Point
from tensorweld.backends.cpu.product import Product
from tensorweld.backends.cpu.row_loops import finish_stage, lanes_for, stage_probes
from tensorweld.backends.cpu.storage import (
    ORIGIN,
    ROW,
    Register,
    Scratch,
    Storage,
    Sweep,
    SweepCode,
    round_up,
)
from tensorweld.backends.cpu.sweeps import ProductStages
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.backends.cpu.values import POINTER, Value
from tensorweld.ir.element import (
    Axis,
    Contract,
    Expr,
    Load,
    extents,
    positions,
    spread_over,
    unflatten,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, product, provably_at_most, split_linear
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in

FIRST_COLUMN = Register("first_column")


class ProductSweep:
    def __init__(self, plan: ProductStages, storage: Storage, target: Target) -> None:
        self.plan, self.storage, self.target = plan, storage, target
        kernel = storage.kernel
        batch, rows = kernel.dims[: kernel.batch_rank], kernel.dims[kernel.batch_rank :]
        self.group, self.row = Axis("g", product(batch)), Axis("m", product(rows))
        self.column = Axis("c", plan.width)
        index = unflatten(self.group.position, batch) + unflatten(self.row.position, rows)
        flat_row = self.group.position * self.row.extent + self.row.position
        self.tile_row: dict[Atom, Size] = {ROW: flat_row - ORIGIN.size}
        self.bindings: dict[Stage, dict[Atom, Size]] = {}
        self.products: list[Product] = []
        for stage, dim in plan.columns.items():
            binding = self.bindings[stage] = kernel.bind_rows(stage, index)
            binding.update(spread_over(dim, self.column.size))
            if isinstance(body := stage.body, Contract):
                tile = choose_tile(target, body.left.dtype, stage.tensor.dtype, plan.width)
                x = Product(stage, body, binding, tile, self.row, self.column, storage)
                if (packed := x.packed_constant()) and packed[0].source in storage.narrow:
                    x = replace(x, tile=tile._replace(halved=tile.vectors > 1))
                self.products.append(x)
        self.tile = self.products[0].tile
        first = self.products[0].stage
        self.free_axes = [a for a in storage.inner_axes(first) if a not in plan.columns[first]]
        self.sweep = SweepCode(target, storage)
        self.code = self.sweep.code
        self.packs_right = False
        self.private_bytes: Size = 0
        self.private_bytes_per_row: Size = 0

    def reserve(self, fixed: Size = 0, per_row: Size = 0) -> Value:
        sweep = self.sweep
        rows = sweep.row_end - sweep.row
        start = sweep.size(self.private_bytes) + rows * sweep.size(self.private_bytes_per_row)
        self.private_bytes += fixed
        self.private_bytes_per_row += per_row
        return self.code.offset(sweep.private, start)

    def emit(self) -> Sweep:
        sweep, code = self.sweep, self.code
        period = sweep.size(self.row.extent)
        group = code.constant(0) if self.group.extent == 1 else sweep.row // code.maximum(period, 1)
        first_row = sweep.row - group * period
        loops: dict[Atom, Value] = {ORIGIN: sweep.origin, self.group: group, FIRST_ROW: first_row}
        repeats = product(extents(self.free_axes))
        repeat, span = Axis("repeat", repeats), round_up(self.plan.width, self.tile.columns)
        free = spread_over(self.free_axes, repeat.position)
        point = Point(sweep, (self.tile_row, free), loops)
        # To a task, the repeats of a product over its other inner axes are just more columns.
        length, width = code.maximum(sweep.size(span), 1), sweep.size(self.plan.width)
        stop = code.minimum(sweep.column_end, sweep.size(repeats * span))
        numbers = (
            (0, 1) if repeats == 1 else (sweep.column // length, (stop + length - 1) // length)
        )
        with code.loop(*numbers) as number:
            start = number * length
            columns = code.maximum(sweep.column - start, 0), code.minimum(stop - start, width)
            self._tile(point.at(repeat, number), *columns)

        costs = [x.cost for x in self.plan.stages if x.is_map] + [x.depth for x in self.products]
        shape = SweepShape(
            work_per_row=repeats * self.plan.width * sum(costs),
            row_step=self.tile.rows,
            private_bytes=self.private_bytes,
            private_bytes_per_row=self.private_bytes_per_row,
            columns=repeats * span,
            column_step=self.tile.columns,
            packs_right=self.packs_right,
        )
        return sweep.finish("product", shape)

    def _tile(self, point: Point, start: Value, last: Value) -> None:
        sweep, code, tile = self.sweep, self.code, self.tile
        count = sweep.row_end - sweep.row
        rows = point.loops[FIRST_ROW], point.loops[FIRST_ROW] + count
        block_bytes = tile.block_columns * tile.dtype.itemsize
        blocks = [self.reserve(per_row=block_bytes) for _ in self.products]
        rights = [self._right_side(x) for x in self.products]
        lefts: dict[Hashable, tuple[Value, Value]] = {}
        for x in self.products:
            if (key := _left_key(x)) not in lefts:
                lefts[key] = self._left_side(point, x, rows)

        with code.loop(start, last, tile.block_columns) as first:
            columns = first, code.minimum(first + tile.block_columns, last)
            panels = (columns[1] - first + tile.columns - 1) // tile.columns
            corner = point.at(self.row, rows[0]).at(self.column, first)
            finishing = self._epilogue_blocks(corner)
            direct = finishing.get(self.products[0].stage.tensor) if self._is_direct() else None
            for x, right, block in zip(self.products, rights, blocks, strict=True):
                operands = (*lefts[_left_key(x)], count, right(point, columns), panels)
                result = direct or (block, tile.block_columns)
                code.call(
                    block_product(self.target, x.tile),
                    *(*operands, sweep.size(x.depth), *result),
                    self._next_source(point, x, columns[1]),
                    *listed(code, finishing.values() if x is self.products[-1] else ()),
                )
            if not direct:
                self._epilogue(point.at(FIRST_COLUMN, first), blocks, rows, columns)

    def _is_direct(self) -> bool:
        """Has the result no epilogue, and room for the microkernel to write whole panels?"""
        stage, *others = self.plan.stages
        room, scratch = self.plan.width, self.storage.scratch.get(stage.tensor)
        if scratch and scratch.pitch and not self.free_axes:
            room = scratch.pitch
        fits = provably_at_most(round_up(self.plan.width, self.tile.columns), room)
        return fits and not others and stage.tensor.dtype is self.tile.dtype

    def _epilogue_blocks(self, corner: Point) -> dict[Tensor, Block]:
        """What finishing a block reads or writes, where that lies in rows of its columns."""
        own, found = {stage.tensor for stage in self.plan.stages}, {}
        for stage in self.plan.stages:
            here = corner.bind(self.bindings[stage])
            loads = [x for x in stage.loads if stage.is_map and x.tensor not in own]
            if self.storage.keeps(stage.tensor):
                loads.append(Load(stage.tensor, positions(stage.axes)))
            for load in loads:
                offset = self.storage.offset(load.tensor, load.index)
                step, rest = split_linear(here.resolve(offset), self.column)
                pitch, rest = split_linear(rest, self.row)
                is_even = {self.row, self.column}.isdisjoint([*atoms_of(rest), *atoms_of(pitch)])
                is_alike = load.dtype.itemsize == self.tile.dtype.itemsize and step == 1
                if is_even and is_alike and pitch != 0 and not lookups_in(load.index):
                    base = self.sweep.base(load.tensor)
                    start = self.code.offset(base, here.index(offset), load.dtype)
                    found[load.tensor] = Block(start, corner.index(pitch))
        return found

    def _next_source(self, point: Point, x: Product, column: Value) -> Value:
        """Where the block that is packed next starts, if it is one stretch of memory."""
        if (right := x.right_by_columns()) is None:
            return self.code.constant(0, POINTER)
        start = point.at(self.column, column).bind(dict.fromkeys(x.over, 0), x.binding)
        offset = start.index(self.storage.offset(right.tensor, right.index))
        return self.code.offset(self.sweep.base(right.tensor), offset, right.dtype)

    def _left_side(
        self, point: Point, x: Product, rows: tuple[Value, Value]
    ) -> tuple[Value, Value]:
        """The address of its first row, and its pitch."""
        if in_place := x.left_in_place(self.tile_row):
            tensor, start, pitch = in_place
            step = point.index(pitch)
            offset = point.index(start) + rows[0] * step * x.tile.group
            return self.code.offset(self.sweep.base(tensor), offset, x.tile.operands), step
        scratch = self.reserve(per_row=round_up(x.left_pitch * x.tile.dtype.itemsize, CACHE_LINE))
        pack_left(x, point, scratch, rows)
        return scratch, self.sweep.size(x.left_pitch)

    def _right_side(self, x: Product) -> Callable[[Point, tuple[Value, Value]], Value]:
        """A function that gives the panels for a block of columns."""
        constant = x.packed_constant()
        self.packs_right |= constant is None
        block_bytes = (x.depth + 1) * x.tile.block_columns * x.tile.dtype.itemsize
        scratch = self.sweep.private if constant else self.reserve(fixed=block_bytes)

        def panels(point: Point, columns: tuple[Value, Value]) -> Value:
            if constant is None:
                pack_right(x, point, scratch, columns)
                return scratch
            column_bytes = self.sweep.size(x.depth * (x.tile.line_bytes // x.tile.columns))
            start = point.bind(x.binding).index(constant[1]) + columns[0] * column_bytes
            return self.code.offset(self.sweep.operand(constant[0]), start)

        return panels

    def _epilogue(
        self,
        point: Point,
        blocks: Sequence[Value],
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
    ) -> None:
        stages, tile = self.plan.stages, self.tile
        block_of: Mapping[Stage, Value] = {
            x.stage: b for x, b in zip(self.products, blocks, strict=True)
        }
        offset = (self.row.position - FIRST_ROW.size) * tile.block_columns
        offset += self.column.size - FIRST_COLUMN.size
        held = {x.tensor: Scratch(x, (), 0) for x in stages if not self.storage.keeps(x.tensor)}
        storage = self.storage.with_scratch(held)
        probes = [Probe(offset)]
        for stage in stages:
            own = Load(stage.tensor, positions(stage.axes))
            part = stage_probes(stage, storage) if stage.is_map else probes_of(storage, [own])
            probes += bound(part, self.bindings[stage], self.tile_row)
        nest = shape_nest([self.column], probes)
        operations = sum(stage.cost for stage in stages if stage.is_map)
        lanes = lanes_for(stages, self.target)
        vectors = vectors_for(nest.axes[-1], lanes, unroll_for(operations))

        def finish(at: Point) -> list[Value]:
            for stage in stages:
                here = at.bind(self.bindings[stage])
                if isinstance(stage.body, Expr):
                    value = here.value(stage.body)
                else:
                    total = access.read(here, block_of[stage], offset, tile.dtype)
                    value = arithmetic.rounded(total, stage.tensor.dtype)
                finish_stage(here, stage, value)
            return []

        aligned = tile.columns % vectors.wide == 0
        with self.code.loop(*rows) as row:
            at = point.at(self.row, row)
            at = Point(at.sweep, (*at.bindings, *nest.bindings), at.loops)
            Loops(vectors).run_range(at, nest.axes, *columns, finish, aligned)


def _left_key(x: Product) -> Hashable:
    """Equal for products that can share one packed left side."""
    left = x.body.left
    if not isinstance(left, Load):
        return left, x.stage
    return left.tensor, left.index, x.over, frozenset(x.binding.items())
