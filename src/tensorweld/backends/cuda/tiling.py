"""How the results of a kernel are cut into tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import NamedTuple

from tensorweld.backends.cuda.target import Ceilings, Target, power_of_two
from tensorweld.ir.element import Axis, Contract, Reduce, Scan, Scatter, Sort, extents, spread_over
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, atoms_of, maximum, product, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Dim, Kernel, Stage
from tensorweld.ops import maps

SMALLEST_DOT = 16
SHORT_FOLD = 32
"""Up to this many terms, a lane may as well fold them by itself."""
UNROLLED = 9
_LONGEST_HELD_ROW = 1 << 14
_WARP = 32

# Rows, columns and depth of a product's tile, with its warps and pipeline stages; largest first.
_TENSOR_CORE_TILES = (
    (128, 256, 64, 8, 3),
    (128, 128, 64, 8, 3),
    (64, 128, 64, 4, 4),
    (64, 64, 64, 4, 4),
    (64, 32, 128, 4, 4),
    (32, 32, 128, 4, 4),
)
_FLOAT32_TILES = (
    (128, 128, 16, 8, 3),
    (64, 128, 16, 4, 3),
    (64, 64, 32, 4, 3),
    (32, 64, 32, 4, 3),
    (32, 32, 64, 4, 3),
    (16, 32, 64, 4, 3),
)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    fold: int = 1
    """The terms of a row's reduction that are taken at once. With 1, each lane folds alone."""
    depth: int = 1
    """The terms of a product that are taken at once."""
    spreads_columns: bool = True
    """Each block of columns has a program of its own. Otherwise one program walks them all."""
    warps: int = 4
    pipeline_stages: int = 1

    def shrunk(self) -> Tiling:
        """A product's tiling that needs less shared memory."""
        if self.pipeline_stages > 2:
            return replace(self, pipeline_stages=self.pipeline_stages - 1)
        blocks = (self.rows, self.columns, self.fold, self.depth)
        rows, columns, fold, depth = (n // 2 if n > SMALLEST_DOT else n for n in blocks)
        return replace(self, rows=rows, columns=columns, fold=fold, depth=depth)


class Frame(NamedTuple):
    """A result's axes, as those that are fixed in a tile, lie down it, and lie across it."""

    batch: Dim
    rows: Dim
    columns: Dim


def is_dot(stage: Stage) -> bool:
    """Is it a product of a type that `tl.dot` takes?"""
    body = stage.body
    return isinstance(body, Contract) and body.left.dtype.is_float and body.left.dtype.bits <= 32


def stages_behind(results: Iterable[Stage], stages: Mapping[Tensor, Stage]) -> list[Stage]:
    """The results, and all of `stages` that they are computed from."""
    found = dict.fromkeys(results)
    pending = list(found)
    while pending:
        read = [stages[x] for x in pending.pop().reads if x in stages and stages[x] not in found]
        found.update(dict.fromkeys(read))
        pending += read
    return list(found)


def _flat(dims: Iterable[Dim]) -> Dim:
    return tuple(axis for dim in dims for axis in dim)


@dataclass(frozen=True, eq=False)
class Part:
    """Results that one set of programs computes together."""

    results: Sequence[Stage]
    stages: Mapping[Tensor, Stage]
    """All that they are computed from, back to what is in memory."""
    kernel: Kernel | None
    """Whose rows they share. Without it there is one result, which is tiled as suits it alone."""
    layouts: Layouts
    target: Target
    ceiling: Ceilings
    shrinks: int

    @property
    def tiled_for(self) -> Stage | None:
        return None if self.kernel else self.results[0]

    @cached_property
    def dots(self) -> list[Stage]:
        if self.tiled_for and not is_dot(self.tiled_for):
            return []
        return [stage for stage in self.stages.values() if is_dot(stage)]

    @cached_property
    def _row_folds(self) -> list[Stage]:
        """The reductions that give one value for each row."""
        folds = [stage for stage in self.stages.values() if isinstance(stage.body, Reduce)]
        if isinstance(self.results[0].body, Sort | Scatter):
            return []
        if self.kernel:
            return [stage for stage in folds if not self.kernel.inner_axes(stage)]
        rows = product(extents(self.results[0].independent_axes))
        return [stage for stage in folds if stage.tensor.size == rows]

    @property
    def is_atomic(self) -> bool:
        """Is it a scatter whose updates can be made in any order, and so all at once?"""
        body, dtype = self.results[0].body, self.results[0].tensor.dtype
        if not isinstance(body, Scatter) or dtype.bits < 32:
            return False
        if dtype.is_float:
            return body.combine is maps.add and not self.target.exact
        return body.combine in (maps.add, maps.maximum, maps.minimum)

    def follows_fold(self, stage: Stage) -> bool:
        return not all(x.is_map for x in stages_behind([stage], self.stages)[1:])

    def twins_of(self, stage: Stage) -> list[Stage]:
        """The other products that can share a loop with this one."""

        def form(x: Stage) -> object:
            assert isinstance(x.body, Contract)
            return x.axes, x.over, x.body.column, x.batch_axes

        twins = (x for x in self.dots if x is not stage and form(x) == form(stage))
        return [x for x in twins if not self.follows_fold(x)]

    def block_for(self, extent: Size, most: int) -> int:
        block = min(power_of_two(self.ceiling(extent)), most)
        return max(block, SMALLEST_DOT) if self.dots else block

    # Frames

    def _dims(self, stage: Stage) -> tuple[Sequence[Dim], int, Dim]:
        """A result's rows, how many of those dims are its products' batch, and its other axes."""
        if self.kernel:
            inner = self.layouts.in_memory_order(stage, self.kernel.inner_axes(stage))
            return self.kernel.rows[stage], self.kernel.batch_rank if self.dots else 0, inner
        body, axes = stage.body, stage.independent_axes
        if self.is_atomic:
            axes = stage.over
        elif not isinstance(body, Scatter):
            axes = self.layouts.in_memory_order(stage, axes)
        batch = stage.batch_axes.intersection(axes) if is_dot(stage) else set()
        dims = [(axis,) for axis in sorted(axes, key=lambda axis: axis not in batch)]
        if isinstance(body, Contract | Scan | Sort):
            return dims, len(batch), (stage.axes[_own_axis(body)],)
        return dims, 0, ()

    @cached_property
    def frames(self) -> dict[Stage, Frame]:
        parts = {stage: self._dims(stage) for stage in self.results}
        dims, batch, _ = parts[self.results[0]]
        split = len(dims)
        if not any(inner for *_, inner in parts.values()) and self._is_pointwise:
            split = self._first_column_dim(dims)
        return {
            stage: Frame(_flat(dims[:batch]), _flat(dims[batch:split]), _flat(dims[split:]) + inner)
            for stage, (dims, _, inner) in parts.items()
        }

    @cached_property
    def _is_pointwise(self) -> bool:
        def is_short(stage: Stage) -> bool:
            longest = UNROLLED if self._least_stride(stage, stage.over) == 1 else SHORT_FOLD
            return self.ceiling(stage.depth) <= longest

        return not self.dots and all(map(is_short, self._row_folds))

    def _least_stride(self, stage: Stage, axes: Iterable[Axis]) -> float:
        """Of the stage's main load along these axes, or 0 if it does not move."""
        offset = self.layouts.leading_offset(stage.loads) if stage.loads else 0
        return min(filter(None, (self.layouts.stride(offset, axis) for axis in axes)), default=0)

    def _lies_down(self, stage: Stage, rows: Iterable[Axis], columns: Iterable[Axis]) -> bool:
        """Are its neighbours in memory in the next row, not the next column?"""
        return self._least_stride(stage, rows) == 1 and self._least_stride(stage, columns) > 1

    def _first_column_dim(self, dims: Sequence[Dim]) -> int:
        """Columns take the trailing dims along which no address needs a division, if that pays."""
        stage = self.results[0]
        offsets = [self.layouts.offset(x.tensor, x.index) for x in stage.loads]

        def is_linear(axes: Dim) -> bool:
            column = Axis("column", product(extents(axes)))
            moved = (substitute(x, spread_over(axes, column.size)) for x in offsets)
            inside = (part for x in moved for atom in atoms_of(x) for part in atom.operands)
            return not any(column in atoms_of(part) for part in inside)

        split = max(len(dims) - 1, 0)
        while split and is_linear(_flat(dims[split - 1 :])):
            split -= 1
        width = self.ceiling(product(extents(_flat(dims[split:]))))
        return split if width >= 4 * _WARP or width % 8 == 0 else 0

    @cached_property
    def sizes(self) -> tuple[Size, Size, Size]:
        """The batch, the rows, and the columns of the widest result."""
        batch, rows, _ = self.frames[self.results[0]]
        widths = {product(extents(frame.columns)): None for frame in self.frames.values()}
        return product(extents(batch)), product(extents(rows)), reduce(maximum, widths)

    @cached_property
    def most_programs(self) -> int:
        return self._programs(self.tiling)

    def _programs(self, tiling: Tiling) -> int:
        batch, rows, columns = map(self.ceiling, self.sizes)
        across = -(-columns // tiling.columns) if tiling.spreads_columns else 1
        return batch * -(-rows // tiling.rows) * across

    # Tilings

    @cached_property
    def tiling(self) -> Tiling:
        if isinstance(self.results[0].body, Scan):
            return self._for_rows([self.sizes[2]], self.results[0], most=1024)
        if not self.dots:
            if self._is_pointwise and not (self._row_folds and self._has_inner_axes):
                return self._for_points()
            widths = [self.sizes[2], *(stage.depth for stage in self._row_folds)]
            return self._for_rows(
                widths, max(self._row_folds, key=lambda x: self.ceiling(x.points))
            )
        chained = self._row_folds or any(map(self.follows_fold, self.dots))
        tiling = self._for_chain() if chained else self._for_product()
        for _ in range(self.shrinks):
            tiling = tiling.shrunk()
        return tiling

    @property
    def _has_inner_axes(self) -> bool:
        return any(self._dims(stage)[2] for stage in self.results)

    def _for_points(self) -> Tiling:
        _, rows, width = map(self.ceiling, self.sizes)
        stage, elements = self.results[0], 1024
        if all(x.is_map for x in self.stages.values()) and stage.tensor.dtype.bits <= 16:
            elements = 2048
        while elements > 4 * _WARP and rows * width < 2 * self.target.processors * elements:
            elements //= 2
        frame = self.frames[stage]
        transposes = self._lies_down(stage, frame.rows[-1:], frame.columns)
        columns = min(power_of_two(width), _WARP if transposes else elements)
        while columns > _WARP and -width % columns > width // 3:
            columns //= 2
        return Tiling(min(power_of_two(rows), elements // columns), columns)

    def _for_rows(self, widths: Iterable[Size], stage: Stage, most: int | None = None) -> Tiling:
        rows, width = self.ceiling(self.sizes[1]), power_of_two(max(map(self.ceiling, widths)))
        along = stage.over or self.frames[stage].columns
        side_by_side = self._lies_down(stage, stage.independent_axes, along)
        fewest = min(power_of_two(rows), _WARP) if side_by_side else 1
        is_read_again = len(self._row_folds) > 1 or self._has_inner_axes
        held = most or (_LONGEST_HELD_ROW if is_read_again else 4096)
        block = width if width * fewest <= held else min(4096, held) // fewest
        count = max(min(power_of_two(rows), 1024 // block), fewest)
        while count > fewest and rows < 2 * self.target.processors * count:
            count //= 2
        each = 8 if count * block <= 1024 else 16
        warps = min(max(count * block // (each * _WARP), 1), 16)
        return Tiling(count, block, block, spreads_columns=False, warps=warps)

    @property
    def _on_tensor_cores(self) -> bool:
        return self.target.tf32 or self._itemsize == 2

    @property
    def _itemsize(self) -> int:
        return max(x.body.left.dtype.itemsize for x in self.dots if isinstance(x.body, Contract))

    def _for_product(self) -> Tiling:
        """The largest tile that leaves few processors idle and few lanes empty."""
        batch, rows, width = self.sizes
        for down, across, depth, warps, stages in (
            _TENSOR_CORE_TILES if self._on_tensor_cores else _FLOAT32_TILES
        ):
            across //= min(power_of_two(len(self.dots)), 2)
            depth //= 2 if self._on_tensor_cores and self._itemsize == 4 else 1
            blocks = self.block_for(rows, down), self.block_for(width, across)
            tiling = Tiling(*blocks, 1, depth, True, warps if prod(blocks) > 8192 else 4, stages)
            programs, processors = self._programs(tiling), self.target.processors
            slots = -(-programs // processors) * processors
            if prod(map(self.ceiling, (batch, rows, width))) >= 0.7 * slots * prod(blocks):
                break
        return tiling

    def _for_chain(self) -> Tiling:
        """For products whose rows are folded or multiplied again, as in attention."""
        _, rows, width = self.sizes
        columns, fast = self.block_for(width, 256), self._on_tensor_cores
        if any(map(self.follows_fold, self.dots)):
            fold = 64 if fast else 32
        else:
            fold = columns = self.block_for(
                max((x.depth for x in self._row_folds), key=self.ceiling), 256
            )
        down = (128 if columns <= 128 else 64) if fast else (64 if columns <= 64 else 32)
        tiling = Tiling(self.block_for(rows, down), columns, fold, 128 if fast else 64, False, 4, 3)
        while (
            tiling.rows > (64 if fast else 16) and self._programs(tiling) < self.target.processors
        ):
            tiling = replace(tiling, rows=tiling.rows // 2)
        return replace(tiling, warps=8 if tiling.rows * columns > 8192 else 4)


def _own_axis(body: Contract | Scan | Sort) -> int:
    return body.column if isinstance(body, Contract) else body.axis
