"""A nest's statements as native code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld.backends.cpu.elements.storage import Sweep
from tensorweld.backends.cpu.grid import Grid, SweepShape
from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.backends.cpu.nests.functions import NestCode, Shared
from tensorweld.backends.cpu.nests.recent import Recent
from tensorweld.backends.cpu.nests.scope import Scope
from tensorweld.backends.cpu.nests.stages import emit_stage, loop_mates
from tensorweld.backends.cpu.nests.swaps import swapping
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.checks import Check
from tensorweld.ir.element import Literal
from tensorweld.ir.size import Symbol, atoms_of, split_linear
from tensorweld.kernel.faults import MISMATCH
from tensorweld.kernel.nest import (
    Block,
    Branch,
    Copy,
    Define,
    Loop,
    Nest,
    is_scalar,
    may_be_endless,
    reads_of,
    statements_in,
    work_of,
    write_of,
)
from tensorweld.kernel.stage import Stage
from tensorweld.ops.checking import code_of

_BRIEF = 1 << 16
_PLENTY = 1 << 50


def schedule_nest(nest: Nest, target: Target) -> tuple[Sweep, Grid, tuple[tuple[int, str], ...]]:
    """A kernel of one row, with scratch for all the threads it may use, and its faults' words."""
    shared = Shared(nest, target)
    function = NestCode(shared, nest.block)
    emit_block(Scope(function, {}, {}), nest.block)
    shape = SweepShape(_PLENTY * shared.uses_threads, 1, shared.private_bytes)
    return function.finish("nest", shape), Grid(1, 1, 0, (shape,)), tuple(shared.faults)


def emit_block(scope: Scope, block: Block) -> None:
    code, function = scope.code, scope.function
    pending = list(block)
    while pending:
        match statement := pending.pop(0):
            case Stage():
                mates = loop_mates(scope, statement, pending)
                emit_stage(scope, statement, mates)
                del pending[: len(mates)]
            case Copy(stage):
                with code.when(function.base(stage.tensor).differs(function.base(stage.reads[0]))):
                    emit_stage(scope, stage)
            case Define():
                _define(scope, statement)
            case Check():
                _enforce(scope, statement)
            case Branch():
                _branch(scope, statement)
            case Loop():
                _loop(scope, statement)


def _define(scope: Scope, define: Define) -> None:
    scope.symbols[Symbol(define.name)] = size = scope.value(define.value)
    with scope.code.when(size < 0, rarely=True):
        where = f" at {define.origin}" if define.origin else ""
        message = f"The size {define.name!r}{where} came out negative"
        scope.function.stop(message, 0, code_of(message, indexes=False))


def _enforce(scope: Scope, check: Check) -> None:
    left, right = scope.size(check.left), scope.size(check.right)
    with scope.code.when(left.differs(right) if check.equal else left > right, rarely=True):
        where = f" at {check.origin}" if check.origin else ""
        words = f"The program needs {check}{where}, since {check.subject}"
        scope.function.stop(words, left, right, MISMATCH)
    scope.code.hold_back_loads()


def _branch(scope: Scope, branch: Branch) -> None:
    code, condition = scope.code, scope.value(branch.condition)
    results = [code.variable(0, Type(x.result.dtype.widened)) for x in branch.registers]
    with code.either(condition) as otherwise:
        for side, arm in enumerate(branch.arms):
            if side:
                otherwise()
            emit_block(inner := scope.inner(), arm)
            for result, merged in zip(results, branch.registers, strict=True):
                result.set(inner.value(merged.arms[side]))
    for result, merged in zip(results, branch.registers, strict=True):
        scope.registers[merged.result] = result.get()


class _Registers:
    """The scalar state of a loop."""

    def __init__(self, scope: Scope, loop: Loop) -> None:
        self._scope = scope
        self._variables = {x: scope.code.variable(scope.value(x.first)) for x in loop.registers}
        self._number = Symbol(loop.number)

    @contextmanager
    def trip(self, number: Value) -> Iterator[Scope]:
        inner = self._scope.inner()
        inner.symbols[self._number] = number
        inner.registers.update({x.current: y.get() for x, y in self._variables.items()})
        yield inner
        for carried, variable in self._variables.items():
            variable.set(inner.value(carried.following))

    def finish(self) -> None:
        self._scope.registers.update({x.last: y.get() for x, y in self._variables.items()})


def _loop(scope: Scope, loop: Loop) -> None:
    code, trips, registers = scope.code, scope.value(loop.trips), _Registers(scope, loop)
    with code.when((trips > 0) & scope.value(loop.going)):
        early = _invariant_checks(loop)
        emit_block(scope, early)
        body = tuple(x for x in loop.body if not any(x is check for check in early))
        if loop.is_shared:
            piece, inside = scope.piece(body, loop.temporaries)
            _trips(inside, loop, body, _Registers(inside, loop), piece.row, piece.row_end)
            piece.run(trips, scope.size(work_of((loop,))), may_be_endless(body))
        else:
            _trips(scope, loop, body, registers, code.constant(0), trips)
    registers.finish()


def _trips(
    scope: Scope, loop: Loop, body: Block, registers: _Registers, first: Value, end: Value
) -> None:
    """There is at least one."""
    code, function, is_brief = scope.code, scope.function, _is_brief(loop)
    counter, recent = code.variable(first), Recent(scope, loop, body, first)
    with swapping(scope, loop) as swapped, code.forever() as leave_if:
        number = counter.get()
        with registers.trip(number) as inner, swapped():
            emit_block(inner, recent.without_reads(inner, body))
            recent.advance(inner)
        if not is_brief:
            function.spend(1)
            function.look_around()
        counter.set(following := code.successor(number))
        leave_if((following >= end) | ~inner.value(loop.goes_on))
    if is_brief:
        function.spend(end - first)


def _invariant_checks(loop: Loop) -> Block:
    own = {loop.number, *(x.name for x in loop.body if isinstance(x, Define))}
    return tuple(x for x in loop.body if isinstance(x, Check) and own.isdisjoint(x.symbols))


def _is_brief(loop: Loop) -> bool:
    """Has it only scalars inside, and few trips or else no more than an array has elements?"""
    inside = statements_in(loop.body)
    if any(isinstance(x, Loop | Copy | Stage) and not is_scalar(x) for x in inside):
        return False
    if isinstance(loop.trips, Literal) and loop.trips.value <= _BRIEF:
        return True
    number = Symbol(loop.number)
    loads = (x for each in loop.body for x in (*reads_of(each), write_of(each)) if x)
    lines = (split_linear(size, number) for load in loads for size in load.index)
    return any(step != 0 and number not in atoms_of(rest) for step, rest in lines)
