"""A nest's stages, as the loops that a row sweep would make within one row."""

from dataclasses import replace

from tensorweld.backends.cpu.elements import access
from tensorweld.backends.cpu.elements.nests import bound
from tensorweld.backends.cpu.elements.storage import Storage
from tensorweld.backends.cpu.nests.functions import Piece
from tensorweld.backends.cpu.nests.scope import Scope
from tensorweld.backends.cpu.rows.row_loops import (
    ShapedLoop,
    form_loops,
    scatter_element,
    stage_probes,
)
from tensorweld.fusion.cost import WORK_PER_THREAD
from tensorweld.ir.element import Axis, Expr, Scatter, positions
from tensorweld.ir.size import Symbol, provably_at_most
from tensorweld.kernel.nest import is_scalar, work_of
from tensorweld.kernel.stage import Kernel, Stage

_FIRST, _COUNT = Symbol("'first row"), Symbol("'rows")
_STRIP = 64
"""Along the last axis, threads take so many elements at a time, and so share no cache line."""


def emit_stage(scope: Scope, stage: Stage) -> None:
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
        _loops(scope, stage, None)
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
    _loops(inside, stage, axis)
    rows = (scope.size(axis.extent) + step - 1) // step
    with scope.code.when(rows > 0):
        piece.run(rows, scope.size(work_of((stage,))))


def _loops(scope: Scope, stage: Stage, cut: Axis | None) -> None:
    """With `cut`, only over the part of that axis that the scope's symbols give."""
    function, part = scope.function, Axis("part", _COUNT.size)
    stored = (stage.tensor,) if stage.tensor in function.homes else ()
    kernel = replace(Kernel.of(stage, (cut,) if cut else ()), stored=stored)
    function.storage = storage = Storage(kernel, function.shared.layouts)
    [loop] = form_loops([stage], storage, [_FIRST.size + part.size] if cut else [])
    if cut and isinstance(stage.body, Expr | Scatter):
        loop.inner = (part, *loop.inner)
    elif cut:
        loop.outer = (part, *loop.outer)
    probes = bound(stage_probes(stage, storage), loop.bindings[stage])
    point = scope.inner().point()
    ShapedLoop(loop, probes, storage, function.shared.target).emit(point, 0)
    if not stored:
        scope.registers[stage.tensor] = point.held[stage.tensor]
