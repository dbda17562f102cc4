"""A stencil that writes where it reads, in one pass over memory.

Its rows are cut into bands with thin seams between, so that no band reads what another writes.
Each band is computed in cache and written back at once. The seams are computed first and written
last, as are the rows left over at the end.
"""

from __future__ import annotations

from dataclasses import replace

from tensorweld.fusion.cost import CostModel
from tensorweld.ir.element import Axis, Load, Scatter, extents, positions
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Size, atoms_of, product, split_linear
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.kernel.traverse import Rebuilder, loads_in


def in_bands(kernel: Kernel, old: Tensor, model: CostModel) -> list[Kernel] | None:
    """For an update of distinct elements of `old`, if it is large and reads only nearby rows."""
    [stage] = kernel.stages
    body = stage.body
    assert isinstance(body, Scatter)
    if not kernel.dims or body.target.tensor is not old:
        return None
    along, *across = (axis for dim in kernel.rows[stage] for axis in dim)
    seam = _reach(body, along)
    row_bytes = model.typical(product(extents(across))) * old.dtype.itemsize
    if not seam or not (
        rows := model.machine.band_rows(model.typical(along.extent), row_bytes, seam)
    ):
        return None
    period = rows + seam
    band = Axis("band", along.extent // period)
    done = band.extent * period

    def part(outer: tuple[Axis, ...], count: Size, first: Size) -> tuple[Stage, Stage]:
        """Its values, and their writing."""
        axes = (*outer, within := Axis("within", count), *across)
        moved = Rebuilder({along: first + within.position})
        values = Tensor(TensorType(body.value.dtype, extents(axes)))
        target, value = moved.place(body.target), Load(values, positions(axes))
        write = replace(stage, body=replace(body, over=axes, target=target, value=value))
        return Stage(values, axes, moved.expr(body.value), stage.nodes), write

    edges = [part((band,), seam, band.position * period + rows)]
    edges += [part((), along.extent - done, done)] if along.extent != done else []
    inside = part((band,), rows, band.position * period)
    bands = Kernel(inside, (band.extent,), 0, dict.fromkeys(inside, ((band,),)), kernel.stored)
    return [
        *(Kernel.of(values) for values, _ in edges),
        bands,
        *(Kernel.of(write) for _, write in edges),
    ]


def _reach(body: Scatter, along: Axis) -> int | None:
    """How many steps apart along the axis a read and a write of one element can be."""
    old = body.target.tensor
    position = next(n for n, i in enumerate(body.target.index) if along in atoms_of(i))
    written = body.target.index[position]
    shifts = [x.index[position] - written for x in loads_in(body.value) if x.tensor is old]
    step = split_linear(written, along)[0]
    distances = [abs(shift) for shift in shifts if isinstance(shift, int)]
    if not isinstance(step, int) or len(distances) < len(shifts):
        return None
    return max(-(-max(distances) // abs(step)), 1)
