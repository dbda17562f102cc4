"""The maps that finish a block of products, while it is in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld.backends.cpu.elements import access, arithmetic
from tensorweld.backends.cpu.elements.loops import Loops, unroll_for, vectors_for
from tensorweld.backends.cpu.elements.nests import Nest, Probe, bound, probes_of, shape_nest
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.storage import Register, Scratch, Storage, round_up
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.backends.cpu.products.blocks import Block
from tensorweld.backends.cpu.products.packing import FIRST_ROW
from tensorweld.backends.cpu.products.product import Product
from tensorweld.backends.cpu.products.tiles import Tile
from tensorweld.backends.cpu.rows.row_loops import finish_stage, lanes_for, stage_probes
from tensorweld.backends.cpu.sweeps import ProductStages
from tensorweld.backends.cpu.target import CACHE_LINE
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Axis,
    Expr,
    Load,
    positions,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import (
    Atom,
    Size,
    atoms_of,
    provably_at_most,
    split_linear,
)
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in

_FIRST_COLUMN = Register("first_column")


class Epilogue(NamedTuple):
    """`row` and `column` are the sweep's loops, in which `bindings` give each stage's axes."""

    plan: ProductStages
    products: Sequence[Product]
    bindings: Mapping[Stage, Mapping[Atom, Size]]
    tile_row: Mapping[Atom, Size]
    row: Axis
    column: Axis
    storage: Storage

    @property
    def tile(self) -> Tile:
        return self.products[0].tile

    @property
    def is_needless(self) -> bool:
        """Is there only a result to copy, to where the microkernel has room for whole vectors?"""
        stage, *others = self.plan.stages
        room, scratch = self.plan.width, self.storage.scratch.get(stage.tensor)
        if scratch and scratch.pitch and scratch.axes == self.plan.columns[stage]:
            room = scratch.pitch
        fits = provably_at_most(round_up(self.plan.width, self.tile.lanes), room)
        is_plain = stage.tensor.dtype is self.tile.dtype and not self.products[0].may_be_sparse
        return fits and is_plain and not others

    def blocks(self, corner: Point) -> dict[Tensor, Block]:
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
                    base = corner.sweep.base(load.tensor)
                    start = corner.code.offset(base, here.index(offset), load.dtype)
                    found[load.tensor] = Block(start, corner.index(pitch))
        return found

    def _masks(self, stage: Stage) -> list[Load]:
        """The microkernel fetches no blocks of bytes, whose rows are too many streams to follow."""
        inputs = self.storage.kernel.inputs
        loads = (x for x in stage.loads if x.dtype is DType.BOOL and x.tensor in inputs)
        return [x for x in loads if not lookups_in(x.index)]

    def emit(
        self,
        point: Point,
        blocks: Sequence[Value],
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
    ) -> None:
        stages, tile, point = self.plan.stages, self.tile, point.at(_FIRST_COLUMN, columns[0])
        block_of: Mapping[Stage, Value] = {
            x.stage: b for x, b in zip(self.products, blocks, strict=True)
        }
        offset = (self.row.position - FIRST_ROW.size) * tile.block_columns
        offset += self.column.size - _FIRST_COLUMN.size
        held = {x.tensor: Scratch(x, (), 0) for x in stages if not self.storage.keeps(x.tensor)}
        storage = self.storage.with_scratch(held)
        probes = [Probe(offset)]
        for stage in stages:
            own = Load(stage.tensor, positions(stage.axes))
            part = stage_probes(stage, storage) if stage.is_map else probes_of(storage, [own])
            probes += bound(part, self.bindings[stage], self.tile_row)
        nest = shape_nest([self.column], probes)
        operations = sum(stage.cost for stage in stages if stage.is_map)
        lanes = lanes_for(stages, point.code.target)
        vectors = vectors_for(nest.axes[-1], lanes, unroll_for(operations))
        if tile.columns % 3 == 0:
            vectors = vectors._replace(wide=lanes)

        sparse_stages = {x.stage for x in self.products if x.may_be_sparse}

        def finish(at: Point) -> list[Value]:
            for stage in stages:
                here = at.bind(self.bindings[stage])
                if isinstance(stage.body, Expr):
                    value = here.value(stage.body)
                    for mask in self._masks(stage):
                        place = self.storage.offset(mask.tensor, mask.index)
                        access.prefetch(here, mask.tensor, place + 2 * CACHE_LINE)
                else:
                    total = access.read(here, block_of[stage], offset, tile.dtype)
                    if stage in sparse_stages:
                        total += 0  # Which product ran must not show in the sign of a zero.
                    value = arithmetic.rounded(total, stage.tensor.dtype)
                finish_stage(here, stage, value)
            return []

        aligned = tile.columns % vectors.wide == 0
        lines = shape_nest([self.row], probes)
        if isinstance(lines.axes[-1].extent, int):  # Only dividing by a variable is slow.
            lines = Nest((self.row,), ())

        def line(at: Point) -> list[Value]:
            at = Point(at.sweep, (*at.bindings, *nest.bindings), at.loops)
            Loops(vectors).run_range(at, nest.axes, *columns, finish, aligned)
            return []

        point = replace(point, bindings=(*point.bindings, *lines.bindings))
        Loops().run_range(point, lines.axes, *rows, line, aligned=False)
