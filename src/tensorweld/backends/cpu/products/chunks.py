"""Cuts a product with a long, narrow right side, such as a cache of values, along its depth.

Its rows may be too few to share out, and so are its columns. Each chunk is one of the microkernel's
runs, and the chunks are added in order, so the cut changes no bit.
"""

from dataclasses import replace

from tensorweld.backends.cpu.products.tiles import RUN
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.element import Axis, Contract, Load, Reduce, extents, positions
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import atoms_of, ceil_div, minimum, provably_at_most, split_linear
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel, Stage, Stop
from tensorweld.kernel.traverse import Rebuilder, lookups_in
from tensorweld.ops import maps

_WIDEST = 256
"""Lines that lie further apart would share too few of the cache's sets."""


def with_chunks(kernel: Kernel, layouts: Layouts, target: Target) -> tuple[Kernel, set[Tensor]]:
    """The new kernel, and its products of chunks."""
    stages: list[Stage] = []
    chunked: set[Tensor] = set()
    rows, stops = dict(kernel.rows), dict(kernel.stops)
    for stage in kernel.stages:
        if not _is_long_and_narrow(stage, kernel, layouts, target):
            stages.append(stage)
            continue
        [term], stop = stage.over, stops.pop(stage, None)
        chunk, within = Axis("chunk", ceil_div(term.extent, RUN)), Axis("within", RUN)
        axes, start = (*stage.axes[:-1], chunk, stage.axes[-1]), chunk.position * RUN
        body = Rebuilder({term: start + within.size}).body(stage.body)
        assert isinstance(body, Contract)
        parts = Tensor(TensorType(stage.tensor.dtype, extents(axes)))
        first = Stage(parts, axes, replace(body, over=(within,), column=len(axes) - 1), stage.nodes)
        total = replace(stage, body=Reduce(maps.add, 0, (chunk,), Load(parts, positions(axes))))
        stages += first, total
        chunked.add(parts)
        rows[first] = rows[total] = rows.pop(stage)
        stops[first] = Stop(within, minimum((stop.at if stop else term.extent) - start, RUN))
    return replace(kernel, stages=tuple(stages), rows=rows, stops=stops), chunked


def _is_long_and_narrow(stage: Stage, kernel: Kernel, layouts: Layouts, target: Target) -> bool:
    """Both sides must be read where they lie, since packing would run past the last chunk's end."""
    match stage.body:
        case Contract(over=[term], left=Load() as left, right=Load() as right, needed=None):
            column, dtype = stage.axes[stage.body.column], stage.tensor.dtype
        case _:
            return False
    if (stop := kernel.stops.get(stage)) and stop.axis is not term:  # It is the columns that stop.
        return False
    # Where rows are as many as terms, there are always enough of them.
    if provably_at_most(term.extent, 2 * RUN) or term.extent in kernel.dims:
        return False
    if not dtype.is_float or {left.dtype, right.dtype, dtype} != {dtype.widened}:
        return False
    source = next((x for x in kernel.stages if x.tensor is left.tensor), None)
    if not source or left.tensor in kernel.stored or not kernel.reads_in_step(source, left, term):
        return False
    if right.tensor.value is not None or lookups_in(right.index):
        return False
    step, rest = split_linear(layouts.offset(right.tensor, right.index), column)
    pitch, rest = split_linear(rest, term)
    lanes = target.vector_bytes // dtype.itemsize
    return (
        kernel.inner_axes(stage) == (column,) == stage.axes[-1:]
        and (step, pitch) == (1, column.extent)
        and pitch in range(lanes, _WIDEST + 1, lanes)
        and {term, column}.isdisjoint(atoms_of(rest))
    )
