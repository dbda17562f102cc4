"""A contraction as the microkernel sees it, and the operands that need no packing at run time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tensorweld.backends.cpu.elements.nests import Opaque, bound, probes_of
from tensorweld.backends.cpu.elements.storage import Storage, row_pitch
from tensorweld.backends.cpu.products import pieces
from tensorweld.backends.cpu.products.constants import Panels, panels_of_codes
from tensorweld.backends.cpu.products.instructions import (
    FMA,
    SDOT,
    TDPBF16PS,
    VPDPBUSD,
    for_codes,
    quickest,
)
from tensorweld.backends.cpu.products.proof import is_sound
from tensorweld.backends.cpu.products.tiles import Format, Tile, choose_tile
from tensorweld.backends.cpu.target import Target
from tensorweld.concurrency import cached_property
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Axis,
    Contract,
    Load,
    extents,
    flatten,
    positions,
    spread_over,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import (
    Atom,
    Size,
    as_atom,
    atoms_of,
    ceil_div,
    product,
    provably_at_most,
    split_linear,
    substitute,
)
from tensorweld.kernel.stage import Stage, Stop
from tensorweld.kernel.traverse import loads_in, lookups_in

_FEWEST_SPARSE_TERMS = 32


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
    target: Target

    @staticmethod
    def of(
        stage: Stage,
        binding: Mapping[Atom, Size],
        loops: tuple[Axis, Axis],
        storage: Storage,
        target: Target,
    ) -> Product:
        """With the tile that suits it, and the narrowest format that holds constant weights."""
        body, result = stage.body, stage.tensor.dtype
        assert isinstance(body, Contract)

        def kept_as(x: Tensor) -> DType:
            if x not in storage.traits.narrow:
                return x.dtype.widened
            return DType.BFLOAT16 if x.dtype is DType.FLOAT32 else x.dtype

        instruction, operands = FMA, body.left.dtype
        if (coded := body.coded) and coded.left_too:
            instruction = for_codes(target, coded.bits)
        elif result is DType.INT32 or operands is body.right.dtype is DType.BFLOAT16:
            # A graph with byte products may have been saved on another processor.
            plain = {DType.UINT8: VPDPBUSD, DType.INT8: SDOT}.get(operands, FMA)
            instruction = quickest(target, operands) or plain
            if instruction.is_amx and not is_sound(target, instruction):
                instruction = instruction.by_lanes or FMA
        tile = choose_tile(target, result, loops[1].extent, instruction)
        x = Product(stage, body, binding, tile, *loops, storage, target)
        if coded:
            zeros = coded.zeros if isinstance(coded.zeros, int) else coded.zeros.dtype
            wants_signed = instruction.operands is DType.INT8 and coded.bits == 8
            offset = coded.codes.dtype.is_signed - wants_signed << coded.bits - 1
            form = Format(None, coded.bits, offset, coded.block, kept_as(coded.scales), zeros)
            return replace(x, tile=tile._replace(format=form))
        if stage.tensor in storage.traits.chunked:
            pitch = storage.layouts.typical(loops[1].extent)
            return replace(x, tile=tile._replace(format=Format(pitch=pitch)))
        if instruction is FMA and x.packed_constant:
            return replace(x, tile=tile.keeping(kept_as(x.packed_constant[0].source)))
        return x

    @cached_property
    def over(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.body.over if axis.extent != 1)

    @cached_property
    def terms(self) -> Size:
        return product(extents(self.over))

    @cached_property
    def term(self) -> Size:
        """The position among the terms."""
        return flatten(positions(self.over), extents(self.over))

    @property
    def depth(self) -> Size:
        return ceil_div(self.terms, self.tile.group)

    @property
    def is_ragged(self) -> bool:
        """May the terms leave part of the last word empty?"""
        return self.terms % self.tile.group != 0

    @property
    def cost(self) -> Size:
        """For one result. Codes are worth sharing out sooner: they must be unpacked as well."""
        if self.tile.format.pitch and self.stop:
            return substitute(self.stop.at, dict.fromkeys(self.stage.axes, 0))
        return self.terms if self.body.coded else self.depth

    @property
    def stop(self) -> Stop | None:
        """Where the terms end, if that can be early."""
        stop = self.storage.kernel.stops.get(self.stage)
        return stop if stop and stop.axis in self.over else None

    @property
    def left_pitch(self) -> Size:
        return row_pitch(self.depth, self.tile.dtype)

    @cached_property
    def may_be_sparse(self) -> bool:
        is_wide = provably_at_most(self.tile.block_columns, self.column.extent)
        is_deep = provably_at_most(_FEWEST_SPARSE_TERMS, self.terms)
        return (
            self.stage.tensor in self.storage.traits.sparse
            and self.tile.instruction.side == 1
            and (self.tile.group == 1 or self.packed_constant is not None)
            and is_wide
            and is_deep
            and not self.stop
        )

    @cached_property
    def may_go_by_pieces(self) -> bool:
        """Not where zeros are skipped or a result is symmetric, since the bits would show it.

        Nor in attention, whose weights are often too small.
        """
        form, typical = self.tile.format, self.storage.layouts.typical
        if self.tile.dtype is not DType.FLOAT32 or self.tile.group > 1 or form.bits or form.pitch:
            return False
        left, right = ({x.tensor for x in loads_in(y)} for y in (self.body.left, self.body.right))
        return (
            TDPBF16PS.is_on(self.target)
            and left.isdisjoint(right)
            and not (self.may_be_sparse or self.storage.kernel.stops)
            and (self.packed_constant is not None or self.storage.kernel.groups == 1)
            and typical(self.row.extent) >= pieces.FEWEST_ROWS
            and typical(self.terms) >= pieces.FEWEST_TERMS
            and typical(self.column.extent) >= pieces.FEWEST_COLUMNS
            and is_sound(self.target, TDPBF16PS)
        )

    def left_in_place(self, outer: Mapping[Atom, Size]) -> tuple[Tensor, Size, Size] | None:
        """The tensor, its first offset and its pitch, if its rows already lie in memory as rows."""
        left, term = self.body.left, Axis("term", self.terms)
        if not isinstance(left, Load) or left.dtype is not self.tile.operands:
            return None
        flat = spread_over(self.over, term.position)
        offset = bound(probes_of(self.storage, [left]), flat, self.binding, outer)[0].size
        step, rest = split_linear(offset, term)
        pitch, start = split_linear(rest, self.row)
        others = (*atoms_of(start), *atoms_of(pitch))
        if any(atom in (term, self.row) or isinstance(atom, Opaque) for atom in others):
            return None
        scratch = self.storage.scratch.get(left.tensor)
        has_room = scratch and scratch.pitch not in (None, 1) and scratch.elements == self.terms
        if (self.is_ragged and not has_room) or pitch % self.tile.group != 0:
            return None
        return (left.tensor, start, pitch // self.tile.group) if 1 in (step, self.terms) else None

    @cached_property
    def is_right_by_columns(self) -> bool:
        """Is the right side made from one variable, whose columns follow each other in memory?"""
        loads = loads_in(self.body.right)
        if (
            len(loads) != 1
            or (right := loads[0]).tensor.value is not None
            or lookups_in(right.index)
        ):
            return False
        offset = self.storage.offset(right.tensor, right.index)
        step = split_linear(offset, self.stage.axes[self.body.column])[0]
        return step == self.terms and right.dtype is self.tile.operands

    @cached_property
    def packed_constant(self) -> tuple[Panels, Size] | None:
        """The right side packed once, if it is a constant, and where the batch's bytes start."""
        right = self.body.right
        if coded := self.body.coded:
            return panels_of_codes(coded, self.target), 0
        if not isinstance(right, Load) or (value := right.tensor.value) is None:
            return None
        column = self.stage.axes[self.body.column]
        lone = [n for n, size in enumerate(value.shape) if size == 1]
        axes = {
            a: n
            for n, (i, size) in enumerate(zip(right.index, value.shape, strict=True))
            if isinstance(a := as_atom(i), Axis) and a.extent == size != 1
        }
        if len(axes) + len(lone) != value.ndim or not {*self.over, column} <= set(axes):
            return None
        batch = [axis for axis in axes if axis != column and axis not in self.over]
        order = (*lone, *(axes[axis] for axis in (*batch, *self.over, column)))
        sizes = product(extents(batch)), self.terms, column.extent
        batches, terms, columns = map(self.storage.layouts.typical, sizes)
        each = ceil_div(columns, self.tile.columns) * self.tile.panel_bytes(self.depth)
        panels = Panels(right.tensor, order, (batches, terms, columns), self.tile)
        return panels, flatten(positions(batch), extents(batch)) * each

    @property
    def packed_parameters(self) -> list[Panels | None]:
        """The scales and the zero points of a coded right side."""
        if not (coded := self.body.coded):
            return [None, None]
        form, (terms, columns), axis = self.tile.format, coded.shape, coded.axis
        shape = 1, -(-terms // coded.block), columns
        return [
            Panels(x, (axis, 1 - axis), shape, self.tile.keeping(kept))
            if isinstance(x, Tensor) and isinstance(kept, DType)
            else None
            for x, kept in ((coded.scales, form.scales), (coded.zeros, form.zeros))
        ]
