"""The results that one set of programs computes, seen as a batch of rows and columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch

from tensorweld.backends.cuda.target import WARP, Ceilings, Target, power_of_two
from tensorweld.concurrency import cached_property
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


class Sizes(NamedTuple):
    batch: Size
    rows: Size
    columns: Size
    """Of the widest result."""


class Frame(NamedTuple):
    """A result's axes, as those that are fixed in a tile, lie down it, and lie across it."""

    batch: Dim
    rows: Dim
    columns: Dim


def is_dot(stage: Stage) -> bool:
    """Is it a product of a type that the tensor cores can take?"""
    return isinstance(stage.body, Contract) and stage.body.left.dtype.bits <= 32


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

    @property
    def tiled_for(self) -> Stage | None:
        return None if self.kernel else self.results[0]

    @cached_property
    def dots(self) -> list[Stage]:
        if self.tiled_for and not is_dot(self.tiled_for):
            return []
        return [stage for stage in self.stages.values() if is_dot(stage)]

    @cached_property
    def row_folds(self) -> list[Stage]:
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
            in_order = self.target.exact or torch.are_deterministic_algorithms_enabled()
            return body.combine is maps.add and not in_order
        return body.combine in (maps.add, maps.maximum, maps.minimum)

    def follows_fold(self, stage: Stage) -> bool:
        return not all(x.is_map for x in stages_behind([stage], self.stages)[1:])

    def twins_of(self, stage: Stage) -> list[Stage]:
        """The other products that can share a loop with this one."""

        def form(x: Stage) -> object:
            assert isinstance(x.body, Contract)
            return x.axes, x.over, x.body.column, x.batch_axes, x.tensor.dtype.is_float

        twins = (x for x in self.dots if x is not stage and form(x) == form(stage))
        return [x for x in twins if not self.follows_fold(x)]

    def block_for(self, extent: Size, most: int) -> int:
        block = min(power_of_two(self.ceiling(extent)), most)
        return max(block, SMALLEST_DOT) if self.dots else block

    @property
    def has_inner_axes(self) -> bool:
        return any(self._dims(stage)[2] for stage in self.results)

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
        if not any(inner for *_, inner in parts.values()) and self.is_pointwise:
            split = self._first_column_dim(dims)
        return {
            stage: Frame(_flat(dims[:batch]), _flat(dims[batch:split]), _flat(dims[split:]) + inner)
            for stage, (dims, _, inner) in parts.items()
        }

    @cached_property
    def is_pointwise(self) -> bool:
        def is_short(stage: Stage) -> bool:
            longest = UNROLLED if self._least_stride(stage, stage.over) == 1 else SHORT_FOLD
            return self.ceiling(stage.depth) <= longest

        return not self.dots and all(map(is_short, self.row_folds))

    def _least_stride(self, stage: Stage, axes: Iterable[Axis]) -> float:
        """Of the stage's main load along these axes, or 0 if it does not move."""
        offset = self.layouts.leading_offset(stage.loads) if stage.loads else 0
        return min(filter(None, (self.layouts.stride(offset, axis) for axis in axes)), default=0)

    def lies_down(self, stage: Stage, rows: Iterable[Axis], columns: Iterable[Axis]) -> bool:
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
        return split if width >= 4 * WARP or width % 8 == 0 else 0

    @cached_property
    def sizes(self) -> Sizes:
        batch, rows, _ = self.frames[self.results[0]]
        widths = {product(extents(frame.columns)): None for frame in self.frames.values()}
        return Sizes(product(extents(batch)), product(extents(rows)), reduce(maximum, widths))


def _own_axis(body: Contract | Scan | Sort) -> int:
    return body.column if isinstance(body, Contract) else body.axis
