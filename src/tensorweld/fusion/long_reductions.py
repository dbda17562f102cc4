"""Cuts a long reduction into partial results and their total.

That shares out a reduction with few results, and lets one down columns read memory in order. The
cut depends on sizes alone, so the sum has the same bits at any thread count.
"""

from dataclasses import replace

from tensorweld.fusion.cost import CostModel
from tensorweld.ir.element import Axis, Load, Reduce, axes_over, extents, positions
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Atom, Size, ceil_div, minimum, product
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import Rebuilder


def cut_reduction(stage: Stage, layouts: Layouts, model: CostModel) -> tuple[Stage, Stage] | None:
    body, typical, machine = stage.body, model.typical, model.machine
    if not isinstance(body, Reduce) or not stage.loads:
        return None
    if typical(stage.points) <= machine.serial_points:
        return None
    offset, length = layouts.leading_offset(stage.loads), typical(product(extents(body.over)))
    width = max(
        (typical(a.extent) for a in stage.axes if layouts.stride(offset, a) == 1), default=0
    )
    if width and not any(layouts.stride(offset, axis) == 1 for axis in body.over):
        chunk = max(machine.column_chunk, machine.row_chunk // width // 4)
        if length < 8 * chunk:
            return None
    elif typical(stage.tensor.size) < machine.parallel_rows and length > 2 * machine.row_chunk:
        chunk = machine.row_chunk
    else:
        return None

    # Whole axes go into a chunk from the innermost out, and the one that does not fit is cut.
    *outer, cut = layouts.in_reading_order(stage.loads, body.over)
    inner: list[Axis] = []
    while outer and (size := max(typical(cut.extent), 1)) <= chunk:
        inner.insert(0, cut)
        chunk, cut = chunk // size, outer.pop()
    chunks = (*extents(outer), ceil_div(cut.extent, chunk))
    partials = Tensor(TensorType(stage.tensor.dtype.widened, (*chunks, *stage.tensor.shape)))
    axes = axes_over(partials.shape, "i")
    start = axes[len(outer)].position * chunk
    within = Axis(
        "within", chunk if cut.extent % chunk == 0 else minimum(chunk, cut.extent - start)
    )
    values: dict[Atom, Size] = dict(zip(outer, positions(axes), strict=False))
    values[cut] = start + within.position
    values.update(zip(stage.axes, positions(axes[len(chunks) :]), strict=True))
    first = replace(body, over=(within, *inner), value=Rebuilder(values).expr(body.value))

    over = axes_over(chunks, "r")
    total = replace(body, over=over, value=Load(partials, positions((*over, *stage.axes))))
    return Stage(partials, axes, first, stage.nodes), replace(
        stage, body=total, nodes=stage.nodes[-1:]
    )
