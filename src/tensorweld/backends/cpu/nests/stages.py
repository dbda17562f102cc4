"""A nest's stages, as the loops that a row sweep would make within one row."""

from collections import Counter
from collections.abc import Sequence

from tensorweld.backends.cpu.elements import access
from tensorweld.backends.cpu.elements.nests import bound
from tensorweld.backends.cpu.elements.storage import Storage
from tensorweld.backends.cpu.nests.functions import Piece
from tensorweld.backends.cpu.nests.scope import Scope
from tensorweld.backends.cpu.rows.row_loops import (
    RowLoop,
    ShapedLoop,
    form_loops,
    scatter_element,
    stage_probes,
)
from tensorweld.fusion.cost import WORK_PER_THREAD
from tensorweld.ir.element import Axis, Expr, Reduce, Scatter, positions
from tensorweld.ir.size import Symbol, provably_at_most
from tensorweld.kernel.nest import Statement, is_scalar, looks_up, work_of
from tensorweld.kernel.stage import Kernel, Stage

_FIRST, _COUNT = Symbol("'first row"), Symbol("'rows")
_MOST_MATES = 5
_STRIP = 64
"""Along the last axis, threads take so many elements at a time, and so share no cache line."""


def loop_mates(scope: Scope, first: Stage, following: Sequence[Statement]) -> list[Stage]:
    """The stages after `first` that can run in its loop, and so read memory only once."""
    homes, run = scope.function.homes, list[Stage]()
    for stage in (first, *following[:_MOST_MATES]):
        if not isinstance(stage, Stage) or not isinstance(stage.body, Expr | Reduce):
            break
        if is_scalar(stage) or _shared_axis(scope, stage) or looks_up(stage):
            break
        written = {homes[x.tensor]: x.tensor for x in run if x.tensor in homes}
        touched = {homes.get(x) for mate in run for x in (*mate.reads, mate.tensor)} - {None}
        if homes.get(stage.tensor) in touched:
            break
        if any(written.get(homes[x], x) is not x for x in stage.reads if x in homes):
            break
        if run and len(_formed(scope, [*run, stage], None)[1]) > 1:
            break
        run.append(stage)
    return run[1:]


def emit_stage(scope: Scope, stage: Stage, mates: Sequence[Stage] = ()) -> None:
    scope.function.nodes, body = stage.nodes, stage.body
    if is_scalar(stage):
        point = scope.point()
        if isinstance(body, Scatter):
            return scatter_element(point, stage, body)
        assert isinstance(body, Expr)
        if stage.tensor in scope.function.homes:
            return access.store(point, stage.tensor, positions(stage.axes), point.value(body))
        scope.registers[stage.tensor] = point.value(body)
    elif (axis := _shared_axis(scope, stage)) is not None:
        _share_out(scope, stage, axis)
    else:
        _loops(scope, [stage, *mates], None)
        if not provably_at_most(stage.points, 256):
            scope.function.spend(scope.size(stage.points))
    return None


def _shared_axis(scope: Scope, stage: Stage) -> Axis | None:
    typical = scope.function.shared.nest.typical
    if isinstance(scope.function, Piece) or typical(work_of((stage,))) < WORK_PER_THREAD:
        return None
    return next((axis for axis in stage.independent_axes if typical(axis.extent) > 1), None)


def _share_out(scope: Scope, stage: Stage, axis: Axis) -> None:
    own = stage.over if isinstance(stage.body, Scatter) else stage.axes
    is_last = axis == [each for each in own if each.extent != 1][-1]
    typical = scope.function.shared.nest.typical
    step = _STRIP if is_last and typical(axis.extent) >= 4 * _STRIP else 1
    piece, inside = scope.piece((stage,))
    piece.nodes, first = stage.nodes, piece.row * step
    end = piece.code.minimum(piece.row_end * step, inside.size(axis.extent))
    inside.symbols.update({_FIRST: first, _COUNT: end - first})
    typical.symbols[_COUNT.name] = typical(axis.extent)
    _loops(inside, [stage], axis)
    rows = (scope.size(axis.extent) + step - 1) // step
    with scope.code.when(rows > 0):
        piece.run(rows, scope.size(work_of((stage,))))


def _formed(scope: Scope, stages: list[Stage], cut: Axis | None) -> tuple[Storage, list[RowLoop]]:
    """With `cut`, only over the part of that axis that the scope's symbols give."""
    shared, part = scope.function.shared, Axis("part", _COUNT.size)
    inside = Counter(x.tensor for stage in stages for x in stage.loads)
    stored = tuple(
        x for x in (stage.tensor for stage in stages) if shared.needs_memory(x, inside[x])
    )
    rows = dict.fromkeys(stages, ((cut,),) if cut else ())
    kernel = Kernel(tuple(stages), (cut.extent,) if cut else (), 0, rows, stored)
    storage = Storage(kernel, shared.layouts)
    loops = form_loops(stages, storage, [_FIRST.size + part.size] if cut else [])
    if cut and isinstance(stages[0].body, Expr | Scatter):
        loops[0].inner = (part, *loops[0].inner)
    elif cut:
        loops[0].outer = (part, *loops[0].outer)
    return storage, loops


def _loops(scope: Scope, stages: list[Stage], cut: Axis | None) -> None:
    function, point = scope.function, scope.inner().point()
    function.storage, [loop] = _formed(scope, stages, cut)
    probes = [
        probe
        for stage in stages
        for probe in bound(stage_probes(stage, function.storage), loop.bindings[stage])
    ]
    ShapedLoop(loop, probes, function.storage, function.shared.target).emit(point, 0)
    scope.registers.update(
        {x.tensor: point.held[x.tensor] for x in stages if x.tensor not in function.homes}
    )
