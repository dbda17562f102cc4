"""A kernel as sweeps over a tile of rows, and the buffers that pass between them."""

from collections.abc import Mapping
from dataclasses import replace

from tensorweld.backends.cpu.elements.storage import (
    Scratch,
    Storage,
    Sweep,
    Traits,
    round_up,
    row_pitch,
)
from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.products.chunks import with_chunks
from tensorweld.backends.cpu.rows.neighbours import Window, with_windows
from tensorweld.backends.cpu.rows.row_loops import MOST_UNROLLED
from tensorweld.backends.cpu.rows.row_sweep import RowSweep
from tensorweld.backends.cpu.sweeps import ProductStages, Stages, form_sweeps
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.element import Axis, Contract, Expr, Load, Reduce, Scatter, extents
from tensorweld.ir.size import Size, maximum, split_linear
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.kernel.traverse import Rebuilder, axes_in, lookups_in

_SHORT, _MOST_SHARING = 4, 32


def schedule(
    kernel: Kernel, layouts: Layouts, target: Target, traits: Traits
) -> tuple[list[Sweep], Grid]:
    kernel = _with_long_rows(_with_whole_pixels(kernel, layouts), layouts, target)
    kernel, windows = with_windows(kernel, layouts, target)
    kernel, chunked = with_chunks(_with_shared_right_sides(kernel), layouts, target)
    plans = form_sweeps(kernel)
    storage, tile_bytes = _plan_tile(kernel, layouts, plans)
    storage.traits = traits._replace(chunked=chunked)
    sweeps = [_emit(plan, storage, target, windows) for plan in plans]
    return sweeps, Grid(kernel.groups, kernel.period, tile_bytes, tuple(x.shape for x in sweeps))


def _emit(plan: Stages, storage: Storage, target: Target, windows: Mapping[Stage, Window]) -> Sweep:
    if not isinstance(plan, ProductStages):
        return RowSweep(plan, storage, target, windows).emit()
    from tensorweld.backends.cpu.products.product_sweep import ProductSweep

    return ProductSweep(plan, storage, target).emit()


def _with_shared_right_sides(kernel: Kernel) -> Kernel:
    """Where right sides are repeated along the batch, their rows are multiplied together."""
    if not kernel.batch_rank or not isinstance(last := kernel.dims[kernel.batch_rank - 1], int):
        return kernel
    for sharing in range(min(last - 1, _MOST_SHARING), 1, -1):
        if last % sharing == 0 and _has_right_sides_by_group(
            trial := replace(kernel, sharing=sharing)
        ):
            return trial
    return kernel


def _has_right_sides_by_group(kernel: Kernel) -> bool:
    row = Axis("m", kernel.period)
    index = kernel.row_index(Axis("g", kernel.groups).position, row.position)
    return not any(
        row in axes_in(Rebuilder(kernel.bind_rows(stage, index)).expr(stage.body.right))
        for stage in kernel.stages
        if isinstance(stage.body, Contract)
    )


def _with_whole_pixels(kernel: Kernel, layouts: Layouts) -> Kernel:
    """Move the channels of gathered pixels inside the row, so that they share the gather."""
    if kernel.has_products or len(kernel.dims) < 2 or isinstance(kernel.stages[0].body, Scatter):
        return kernel
    for stage in kernel.stages:
        gathers = [load for load in stage.loads if lookups_in(load.index)]
        for position, (dim, extent) in enumerate(zip(kernel.rows[stage], kernel.dims, strict=True)):
            short = len(dim) == 1 and isinstance(extent, int) and extent <= _SHORT
            if short and any(_stays_in_pixel(load, dim[0], layouts) for load in gathers):
                return kernel.without_dim(position)
    return kernel


def _stays_in_pixel(gather: Load, axis: Axis, layouts: Layouts) -> bool:
    if axis in axes_in(*(lookup.source for lookup in lookups_in(gather.index))):
        return False
    return split_linear(layouts.offset(gather.tensor, gather.index), axis)[0] in (-1, 0, 1)


def _with_long_rows(kernel: Kernel, layouts: Layouts, target: Target) -> Kernel:
    """Move last dims that are too short for vectors, such as a pixel's channels, inside the row."""
    if kernel.has_products or isinstance(kernel.stages[0].body, Scatter):
        return kernel
    moved = 1
    while len(kernel.dims) > 1 and isinstance(last := kernel.dims[-1], int) and last <= _SHORT:
        innermost = RowSweep(kernel.stages, Storage(kernel, layouts), target, {}).rows.axes[-1]
        if innermost.extent != last or (moved := moved * last) > MOST_UNROLLED:
            break
        kernel = kernel.without_dim(len(kernel.dims) - 1)
    return kernel


def _may_replace(new: Stage, old: Stage, sweep: list[Stage], kernel: Kernel) -> bool:
    """Has a row sweep finished with each element of `old` when it writes the same one of `new`?"""
    shapes = {(x.tensor.dtype, extents(kernel.inner_axes(x))) for x in (new, old)}
    if not new.is_map or len(shapes) > 1:
        return False
    return all(
        position <= sweep.index(new)
        and isinstance(x.body, Expr | Reduce)
        and len(axes := kernel.inner_axes(x) + x.over) == 1
        and kernel.reads_in_step(old, load, axes[0])
        for position, x in enumerate(sweep)
        for load in x.loads
        if load.tensor is old.tensor
    )


def _plan_tile(kernel: Kernel, layouts: Layouts, sweeps: list[Stages]) -> tuple[Storage, Size]:
    """Give each result that a later sweep reads a slot in the tile buffer, reusing free ones."""
    storage = Storage(kernel, layouts)
    members = [sweep.stages if isinstance(sweep, ProductStages) else sweep for sweep in sweeps]
    last_read = {x: n for n, stages in enumerate(members) for stage in stages for x in stage.reads}
    sizes: list[Size] = []
    busy_until: list[int] = []
    placed: list[tuple[Scratch, int]] = []
    tenants: dict[int, Stage] = {}
    for number, stages in enumerate(members):
        for stage in stages:
            x = stage.tensor
            if x in kernel.stored or last_read.get(x, number) == number:
                continue
            scratch = Scratch(stage, storage.inner_axes(stage), 0)
            scratch = scratch._replace(pitch=row_pitch(scratch.elements, x.dtype))
            size = row_pitch(scratch.elements, x.dtype) * x.dtype.itemsize
            free = [slot for slot, until in enumerate(busy_until) if until < number]
            if isinstance(sweeps[number], list):
                ending = (slot for slot, until in enumerate(busy_until) if until == number)
                free += [n for n in ending if _may_replace(stage, tenants[n], stages, kernel)]
            slot = min(
                free, key=lambda n: abs(layouts.typical(sizes[n] - size)), default=len(sizes)
            )
            if slot == len(sizes):
                sizes.append(0)
                busy_until.append(0)
            sizes[slot], busy_until[slot] = maximum(sizes[slot], size), last_read[x]
            placed.append((scratch, slot))
            tenants[slot] = stage
    starts: dict[int, Size] = {}
    used: Size = 0
    narrow = [isinstance(size, int) and size < CACHE_LINE for size in sizes]
    for slot in sorted(range(len(sizes)), key=narrow.__getitem__):  # Wide rows stay on cache lines.
        starts[slot], used = used, used + round_up(sizes[slot], 8 if narrow[slot] else CACHE_LINE)
    storage.scratch = {x.stage.tensor: x._replace(start=starts[slot]) for x, slot in placed}
    return storage, used
