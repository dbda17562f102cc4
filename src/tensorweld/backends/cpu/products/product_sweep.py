"""The schedule for contractions: a block of columns at a time, finished while it is in cache.

Whatever the operands' expressions hold runs while they are packed, and the maps that follow run
on the block as soon as the microkernel has written it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.storage import (
    ORIGIN,
    ROW,
    Storage,
    Sweep,
    SweepCode,
    round_up,
    row_pitch,
)
from tensorweld.backends.cpu.grid import SweepShape
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, POINTER, Value
from tensorweld.backends.cpu.products import amx, pieces, scaled, sparse, windows
from tensorweld.backends.cpu.products.blocks import Block, Part, Wanted, Windows
from tensorweld.backends.cpu.products.epilogue import Epilogue
from tensorweld.backends.cpu.products.microkernel import BlockProduct, block_product, unpacked_depth
from tensorweld.backends.cpu.products.packing import (
    FIRST_ROW,
    fill_last_words,
    pack_left,
    pack_right,
    right_source,
)
from tensorweld.backends.cpu.products.panels import Right
from tensorweld.backends.cpu.products.product import Product
from tensorweld.backends.cpu.products.tiles import RUN
from tensorweld.backends.cpu.sweeps import ProductStages
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.element import (
    Axis,
    Contract,
    Load,
    extents,
    spread_over,
)
from tensorweld.ir.size import (
    Atom,
    Size,
    ceil_div,
    product,
    substitute,
)
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import axes_in


class ProductSweep:
    def __init__(self, plan: ProductStages, storage: Storage, target: Target) -> None:
        self.plan, self.storage, self.target = plan, storage, target
        kernel = storage.kernel
        self.group, self.row = Axis("g", kernel.groups), Axis("m", kernel.period)
        self.column = Axis("c", plan.width)
        index = kernel.row_index(self.group.position, self.row.position)
        flat_row = self.group.position * self.row.extent + self.row.position
        self.tile_row: dict[Atom, Size] = {ROW: flat_row - ORIGIN.size}
        self.bindings: dict[Stage, dict[Atom, Size]] = {}
        self.products: list[Product] = []
        for stage, dim in plan.columns.items():
            binding = self.bindings[stage] = kernel.bind_rows(stage, index)
            binding.update(spread_over(dim, self.column.size))
            if isinstance(stage.body, Contract):
                loops = self.row, self.column
                self.products.append(Product.of(stage, binding, loops, storage, target))
        self.tile = self.products[0].tile
        first = self.products[0].stage
        self.free_axes = [a for a in storage.inner_axes(first) if a not in plan.columns[first]]
        self.epilogue = Epilogue(
            plan, self.products, self.bindings, self.tile_row, self.row, self.column, storage
        )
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
        with self._runs(point) as (first, count), code.loop(*numbers) as number:
            start = number * length
            columns = code.maximum(sweep.column - start, 0), code.minimum(stop - start, width)
            self._tile(point.at(FIRST_ROW, first).at(repeat, number), count, *columns)

        costs = [x.cost for x in self.plan.stages if x.is_map] + [x.cost for x in self.products]
        shape = SweepShape(
            work_per_row=repeats * self.plan.width * sum(costs),
            row_step=amx.SIDE if self.products[0].may_go_by_pieces else self.tile.rows,
            private_bytes=self.private_bytes,
            private_bytes_per_row=self.private_bytes_per_row,
            columns=repeats * span,
            column_step=self.tile.block_columns
            if any(x.may_be_sparse for x in self.products)
            else self.tile.columns,
            packs_right=self.packs_right,
        )
        return sweep.finish("product", shape)

    @contextmanager
    def _runs(self, point: Point) -> Iterator[tuple[Value, Value]]:
        """A loop over the runs of the task's rows that are needed: the first row, and the count."""
        code, x = self.code, self.products[0]
        first, count = point.loops[FIRST_ROW], self.sweep.row_end - self.sweep.row
        if (needed := x.body.needed) is None:
            yield first, count
            return
        varying, end, row = axes_in(needed), first + count, code.variable(first)
        axes = [axis for dim in self.storage.kernel.rows[x.stage] for axis in dim]
        alike = product(extents(takewhile(lambda axis: axis not in varying, reversed(axes))))
        step = code.maximum(self.sweep.size(alike), 1)

        def pass_while(state: bool) -> Value:
            with code.forever() as leave_if:
                here = row.get()
                leave_if(here >= end)
                leave_if(point.at(self.row, here).bind(x.binding).value(needed).differs(state))
                row.set(code.minimum((here // step + 1) * step, end))
            return row.get()

        with code.forever() as leave_if:
            start, stop = pass_while(False), pass_while(True)
            leave_if(start >= end)
            yield start, stop - start

    def _tile(self, point: Point, count: Value, start: Value, last: Value) -> None:
        sweep, code, tile = self.sweep, self.code, self.tile
        rows = point.loops[FIRST_ROW], point.loops[FIRST_ROW] + count
        blocks = [self._new_block() for _ in self.products]
        rights = [self._right_side(x) for x in self.products]
        unpacked_steps = max(unpacked_depth(x.tile) for x in self.products)
        scratch = self.reserve(fixed=unpacked_steps * tile.columns * tile.dtype.itemsize)
        lefts: dict[Hashable, list[Part]] = {}
        marks: dict[Hashable, sparse.Marks] = {}
        splits: dict[Hashable, pieces.SplitRows] = {}
        for x in self.products:
            if (key := _left_key(x)) not in lefts:
                lefts[key] = self._left_side(point, x, rows)
            if x.may_be_sparse and key not in marks:
                words = self.reserve(per_row=round_up(sparse.mark_bytes(x.depth), CACHE_LINE))
                depth, spare = sweep.size(x.depth), self._new_block()
                [(left, _)] = lefts[key]
                assert isinstance(left, Block)
                marks[key] = sparse.mark(sparse.Terms(left, count, depth, words), x.tile, spare)
            if x.may_go_by_pieces and key not in splits:
                splits[key] = self._split_rows(x, lefts[key][0])

        is_plain = not marks and all(isinstance(x, Block) for xs in lefts.values() for x, _ in xs)
        with self._blocks(point, count, start, last, is_plain) as (first, skipped):
            rows = rows[0] + skipped, rows[1]
            point = point.at(FIRST_ROW, rows[0])
            columns = first, code.minimum(first + tile.block_columns, last)
            width = columns[1] - first
            finishing = self.epilogue.blocks(point.at(self.row, rows[0]).at(self.column, first))
            direct = (
                finishing.get(self.products[0].stage.tensor) if self.epilogue.is_needless else None
            )
            for x, right, block in zip(self.products, rights, blocks, strict=True):
                panels, upcoming = right(point, columns), self._next_source(point, x, columns[1])
                wanted = Wanted.of(code, finishing.values() if x is self.products[-1] else ())
                done = code.constant(0, BOOL)
                if x.may_be_sparse:
                    done = marks[_left_key(x)].try_product(x, panels.lines, width, block, wanted)
                result = direct or Block(block, code.constant(tile.block_columns))
                for whole, rows_in_all in lefts[_left_key(x)]:
                    left, height = whole.at(skipped, 0, tile.dtype), rows_in_all - skipped
                    job = BlockProduct(
                        left, result, wanted, height, panels, width, panels.depth, upcoming, scratch
                    )
                    if x.may_go_by_pieces:
                        parts = self._by_pieces(x, splits[_left_key(x)], job)
                    else:
                        parts = self._stopping(point, x, job)
                    with code.when(~done), parts as part:
                        self._multiply(x, part)
                    wanted = Wanted.of(code, ())
            if not direct:
                self.epilogue.emit(point, blocks, rows, columns)

    def _multiply(self, x: Product, job: BlockProduct) -> None:
        code, tile, left = self.code, x.tile, job.left
        if not tile.instruction.is_amx:
            widths = tile.widths(self.plan.width)
            code.call(block_product(self.target, tile, isinstance(left, Windows), widths), job)
            return
        assert isinstance(left, Block)
        right, resume = Block(job.right.lines, code.constant(tile.columns)), code.constant(0)
        whole = amx.MatrixProduct(left, right, job.result, job.rows, job.columns, job.depth, resume)
        code.call(amx.matrix_product(self.target, tile.instruction, tile.vectors), whole)

    def _has_rows_for_pieces(self) -> Value:
        """Counted over all tasks, so that the bits do not depend on the cut."""
        return self.sweep.size(self.row.extent) >= pieces.FEWEST_ROWS

    def _split_rows(self, x: Product, part: Part) -> pieces.SplitRows:
        (left, rows), pitch = part, pieces.row_words(x.depth)
        assert isinstance(left, Block)
        room = Block(self.reserve(per_row=4 * pitch), self.sweep.size(pitch))
        job = pieces.SplitRows(left, room, rows, self.sweep.size(x.depth))
        with self.code.when(self._has_rows_for_pieces()):
            self.code.call(pieces.split_rows(self.target), job)
        return job

    @contextmanager
    def _by_pieces(
        self, x: Product, split: pieces.SplitRows, job: BlockProduct
    ) -> Iterator[BlockProduct]:
        """Multiply on AMX, and loop over what that leaves."""
        code, dtype, done = self.code, x.tile.dtype, self.code.variable(0, BOOL)
        scratch = self.reserve(fixed=pieces.panel_bytes(x.tile))
        whole = pieces.PiecesProduct(
            split.pieces, job.right.lines, job.result, job.rows, job.columns, job.depth, scratch
        )
        with code.when(self._has_rows_for_pieces()):
            done.set(code.call_for(BOOL, pieces.pieces_product(self.target, x.tile), whole))
        with split.left_over(done.get()) as (first, rows):
            left, result = job.left.at(first, 0, dtype), job.result.at(first, 0, dtype)
            yield job._replace(left=left, result=result, rows=rows)

    @contextmanager
    def _blocks(
        self, point: Point, count: Value, start: Value, last: Value, may_skip: bool
    ) -> Iterator[tuple[Value, Value]]:
        """A loop over blocks: the first column, and how many leading rows stop before it."""
        code, stops, ends = self.code, self.storage.kernel.stops, set[Size | None]()
        for stage, dim in self.plan.columns.items():
            stop = stops.get(stage)
            is_along = stop and dim == (stop.axis,)
            ends.add(substitute(stop.at, self.bindings[stage]) if stop and is_along else None)
        if not may_skip or len(ends) > 1 or (end := ends.pop()) is None:
            with code.loop(start, last, self.tile.block_columns) as first:
                yield first, code.constant(0)
            return
        skipped = code.variable(0, INT64)
        with code.loop(start, last, self.tile.block_columns) as first:
            with code.forever() as leave_if:
                here = point.at(self.row, point.loops[FIRST_ROW] + skipped.get())
                leave_if((skipped.get() >= count) | (here.index(end) > first))
                skipped.set(skipped.get() + 1)
            with code.when(skipped.get() < count):
                yield first, skipped.get()

    @contextmanager
    def _stopping(self, point: Point, x: Product, job: BlockProduct) -> Iterator[BlockProduct]:
        """A loop over the runs of rows whose terms stop at one place."""
        if not (stop := x.stop):
            yield job
            return
        code, dtype, row = self.code, x.tile.dtype, self.code.variable(0, INT64)

        def depth_of(row: Value) -> Value:
            here = point.at(self.row, point.loops[FIRST_ROW] + row).bind(x.binding)
            return code.maximum(here.index(ceil_div(stop.at, x.tile.group)), 0)

        with code.forever() as leave_if:
            leave_if((first := row.get()) >= job.rows)
            depth = depth_of(first)
            with code.forever() as end_if:
                row.set(row.get() + 1)
                end_if((row.get() >= job.rows) | depth_of(row.get()).differs(depth))
            left, result = job.left.at(first, 0, dtype), job.result.at(first, 0, dtype)
            yield job._replace(left=left, result=result, rows=row.get() - first, depth=depth)

    def _new_block(self) -> Value:
        return self.reserve(per_row=self.tile.block_columns * self.tile.dtype.itemsize)

    def _next_source(self, point: Point, x: Product, column: Value) -> Value:
        """Where the block that is packed next starts, if it is one stretch of memory."""
        if pitch := x.tile.format.pitch:
            return self.code.offset(right_source(x, point, 0), RUN * pitch, x.tile.dtype)
        if not x.is_right_by_columns:
            return self.code.constant(0, POINTER)
        return right_source(x, point, column)

    def _left_side(self, point: Point, x: Product, rows: tuple[Value, Value]) -> list[Part]:
        if x.tile.is_scaled:
            pitch = row_pitch(scaled.row_words(x), x.tile.dtype)
            runs = self.reserve(per_row=pitch * x.tile.dtype.itemsize)
            left = Block(runs, self.sweep.size(pitch))
            scaled.pack_runs(x, point, left, rows)
            return [(left, rows[1] - rows[0])]
        if in_place := x.left_in_place(self.tile_row):
            tensor, start, pitch = in_place
            step = point.index(pitch)
            offset = point.index(start) + rows[0] * step * x.tile.group
            first = self.code.offset(self.sweep.base(tensor), offset, x.tile.operands)
            if x.is_ragged:
                fill_last_words(x, point, Block(first, step), rows)
            return [(Block(first, step), rows[1] - rows[0])]
        scratch = self.reserve(per_row=round_up(x.left_pitch * x.tile.dtype.itemsize, CACHE_LINE))
        if load := windows.windowed_load(x, self.tile_row):
            tables = self.reserve(*(round_up(n, CACHE_LINE) for n in windows.table_bytes(x)))
            return windows.list_windows(x, load, point, rows, tables, scratch)
        pack_left(x, point, scratch, rows)
        return [(Block(scratch, self.sweep.size(x.left_pitch)), rows[1] - rows[0])]

    def _right_side(self, x: Product) -> Callable[[Point, tuple[Value, Value]], Right]:
        """A function that gives the panels for a block of columns."""
        sweep, code, constant = self.sweep, self.code, x.packed_constant
        self.packs_right |= constant is None
        block_bytes = (x.depth + 1) * x.tile.block_columns * x.tile.dtype.itemsize
        scratch = (
            sweep.private if constant or x.tile.format.pitch else self.reserve(fixed=block_bytes)
        )
        null = code.constant(0, POINTER)
        scales, zeros = (sweep.operand(part) if part else null for part in x.packed_parameters)
        right = Right(scratch, scales, zeros, sweep.size(x.depth), code.constant(0))

        def panels(point: Point, columns: tuple[Value, Value]) -> Right:
            if x.tile.format.pitch:
                return right._replace(lines=right_source(x, point, columns[0]))
            if constant is None:
                pack_right(x, point, scratch, columns)
                return right
            batch = point.bind(x.binding).index(constant[1])
            lines = code.offset(sweep.operand(constant[0]), batch)
            return right._replace(lines=lines).at(x.tile, columns[0] // x.tile.columns)

        return panels


def _left_key(x: Product) -> Hashable:
    """Equal for products that can share one packed left side."""
    parts = x.body.left_blocks if x.tile.is_scaled else (x.body.left,)
    loads = tuple((load.tensor, load.index) for load in parts if isinstance(load, Load))
    if len(loads) < len(parts):
        return x.stage
    form = x.tile.format  # Scaled runs are laid out for the codes, and hold what their zero adds.
    runs = (form.bits, form.offset, form.zeros) if x.tile.is_scaled else None
    packing = x.may_be_sparse, x.may_go_by_pieces, x.tile.instruction
    return loads, x.over, frozenset(x.binding.items()), packing, runs
