"""Cuts a long reduction into partial results and their total.

That shares out a reduction with few results, and lets one down columns read memory in order. The
cut depends on sizes alone, so the sum has the same bits at any thread count.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorweld.fusion.cost import CostModel
from tensorweld.ir.element import (
    Accumulate,
    Axis,
    Body,
    Contract,
    Literal,
    Load,
    Reduce,
    axes_over,
    extents,
    guard,
    positions,
)
from tensorweld.ir.node import Kind, Tensor, TensorType
from tensorweld.ir.size import Atom, Size, ceil_div, minimum, product
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import Rebuilder, loads_in
from tensorweld.ops import maps


def cut_reduction(stage: Stage, layouts: Layouts, model: CostModel) -> tuple[Stage, Stage] | None:
    body, typical, machine = stage.body, model.typical, model.machine
    if isinstance(body, Contract):
        return _cut_contraction(stage, body, model)
    if not isinstance(body, Reduce) or not stage.loads:
        return None
    if typical(stage.points) <= machine.serial_points:
        return None
    offset, length = layouts.leading_offset(stage.loads), typical(product(extents(body.over)))
    width = max(
        (typical(a.extent) for a in stage.axes if layouts.stride(offset, a) == 1), default=0
    )
    # Only a reduction that streams through memory gains by it, and has room for the parts.
    streams = 4 * max(typical(x.size) for x in stage.reads) >= typical(stage.points)
    if width and streams and not any(layouts.stride(offset, axis) == 1 for axis in body.over):
        chunk = machine.chunk_down_columns(width, length)
        is_matrix = len(body.over) == 1 and typical(stage.tensor.size) == width
        # Strips of whole columns can fuse with their readers, which a product's seldom repay.
        is_cut = chunk or stage.nodes[-1].op.kind is Kind.CONTRACT
        if is_matrix and is_cut and (rows := machine.chunk_to_accumulate(width, length)):
            return _by_rows(stage, body, rows)
    else:
        chunk = machine.chunk_along_rows(typical(stage.tensor.size), length)
    if not chunk:
        return None
    cut = _Cut(stage, layouts.in_reading_order(stage.loads, body.over), chunk, model, ragged=True)
    first = replace(body, over=cut.over, value=cut.rebuilder.expr(body.value))
    return _parts_and_total(stage, cut.axes, first, body)


def _by_rows(stage: Stage, body: Reduce, chunk: int) -> tuple[Stage, Stage]:
    [row] = body.over
    axes = (Axis("chunk", ceil_div(row.extent, chunk)), *stage.axes)
    first = Accumulate(body.combine, body.identity, (row,), body.value, chunk)
    return _parts_and_total(stage, axes, first, body)


def _parts_and_total(
    stage: Stage, axes: tuple[Axis, ...], first: Body, like: Reduce
) -> tuple[Stage, Stage]:
    """`axes` are those of the chunks, and then those of the result."""
    over = axes_over(extents(axes[: len(axes) - len(stage.axes)]), "r")
    partials = Tensor(TensorType(stage.tensor.dtype.widened, extents(axes)))
    total = replace(like, over=over, value=Load(partials, positions((*over, *stage.axes))))
    return (
        Stage(partials, axes, first, stage.nodes),
        replace(stage, body=total, nodes=stage.nodes[-1:]),
    )


def _cut_contraction(stage: Stage, body: Contract, model: CostModel) -> tuple[Stage, Stage] | None:
    """A deep product of two variables is cut so that its packed sides stay in cache."""
    typical = model.typical
    columns = max(typical(stage.tensor.shape[body.column]), 1)
    rows = typical(product(a.extent for a in stage.independent_axes if a not in stage.batch_axes))
    chunk = model.machine.chunk_of_product(rows, columns, typical(stage.depth))
    if not chunk or all(x.tensor.value is not None for x in loads_in(body.right)):
        return None
    cut = _Cut(stage, body.over, chunk, model, ragged=False)
    left, right = (
        guard([cut.margin], cut.rebuilder.expr(side), Literal(0, side.dtype))
        for side in (body.left, body.right)
    )
    first = Contract(cut.over, left, right, body.column + len(cut.chunks))
    return _parts_and_total(stage, cut.axes, first, Reduce(maps.add, 0, (), left))


class _Cut:
    """Whole axes go into a chunk from the innermost out, and the one that does not fit is cut.

    The last chunk is shorter if `ragged`, and otherwise runs on to where `margin` is negative.
    """

    def __init__(
        self, stage: Stage, over: Sequence[Axis], chunk: int, model: CostModel, ragged: bool
    ) -> None:
        *outer, cut = over
        inner: list[Axis] = []
        while outer and (size := max(model.typical(cut.extent), 1)) <= chunk:
            inner.insert(0, cut)
            chunk, cut = chunk // size, outer.pop()
        if isinstance(cut.extent, int) and cut.extent:  # Even chunks leave the least over.
            chunk = chunk if ragged else -(-cut.extent // -(-cut.extent // chunk))
        self.chunks = (*extents(outer), ceil_div(cut.extent, chunk))
        self.axes = axes_over((*self.chunks, *stage.tensor.shape), "i")
        start = self.axes[len(outer)].position * chunk
        short = ragged and cut.extent % chunk != 0
        within = Axis("within", minimum(chunk, cut.extent - start) if short else chunk)
        self.over, self.margin = (within, *inner), cut.extent - 1 - start - within.position
        values: dict[Atom, Size] = dict(zip(outer, positions(self.axes), strict=False))
        values[cut] = start + within.position
        values.update(zip(stage.axes, positions(self.axes[len(self.chunks) :]), strict=True))
        self.rebuilder = Rebuilder(values)
