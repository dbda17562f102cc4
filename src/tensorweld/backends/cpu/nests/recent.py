"""Elements that a loop wrote a few trips ago, which it reads back from registers.

A recurrence through memory would wait for each store to reach the next load.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Variable
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.backends.cpu.nests.scope import Scope
from tensorweld.ir.element import Load, Scatter
from tensorweld.ir.size import Atom, Size, Symbol, atoms_of, split_linear, substitute
from tensorweld.kernel.nest import Block, Loop, homes_written, is_scalar, looks_up, write_of
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in

_FURTHEST = 4


class _Trail(NamedTuple):
    values: list[Variable]
    """The latest first."""
    reads: dict[Stage, int]
    """How many trips back each of these looks."""


class Recent:
    """For a body of scalar stages alone, whose first trip is certain and needs no check."""

    def __init__(self, scope: Scope, loop: Loop, body: Block, first: Value) -> None:
        self._scope, self._number = scope, Symbol(loop.number)
        self._trails: dict[Stage, _Trail] = {}
        stages = [x for x in body if isinstance(x, Stage) and is_scalar(x)]
        can_fail = any(map(looks_up, stages))
        for stage in stages if len(stages) == len(body) and not (loop.swaps or can_fail) else ():
            write = self._sole_write(stage, stages)
            if write and (reads := dict(self._reads_behind(write, stages))):
                values = self._before_first(write, max(reads.values()), first)
                self._trails[stage] = _Trail(values, reads)

    def _sole_write(self, stage: Stage, stages: list[Stage]) -> Load | None:
        homes, body = self._scope.function.homes, stage.body
        if not isinstance(body, Scatter) or body.combine:
            return None
        if not all(x.tensor not in homes for x in stage.loads):  # The value is found again later.
            return None
        others = homes_written(tuple(x for x in stages if x is not stage), homes)
        write, is_exact = write_of(stage), stage.tensor.dtype is stage.tensor.dtype.widened
        is_alone = write and is_exact and homes[stage.tensor] not in others
        return _without_axes(write, stage) if is_alone and write else None

    def _reads_behind(self, write: Load, stages: list[Stage]) -> Iterator[tuple[Stage, int]]:
        homes, number = self._scope.function.homes, self._number
        lines = [split_linear(size, number) for size in write.index]
        is_linear = all(isinstance(step, int) and number not in atoms_of(x) for step, x in lines)
        if not is_linear or lookups_in(write.index) or not any(step for step, _ in lines):
            return
        for stage in stages:
            read = stage.body
            if not isinstance(read, Load) or stage.tensor in homes:
                continue
            if (
                homes.get(read.tensor) is homes[write.tensor]
                and read.tensor.type == write.tensor.type
            ):
                for back in range(1, _FURTHEST + 1):
                    if _without_axes(read, stage).index == self._earlier(write, back).index:
                        yield stage, back

    def _earlier(self, write: Load, back: int) -> Load:
        moved: dict[Atom, Size] = {self._number: self._number.size - back}
        return Load(write.tensor, tuple(substitute(size, moved) for size in write.index))

    def _before_first(self, write: Load, count: int, first: Value) -> list[Variable]:
        """These lie between what the first trip reads and what it writes, and so exist."""
        start = self._scope.inner()
        start.symbols[self._number] = first
        start.code.hold_back_loads()
        return [start.code.variable(start.value(self._earlier(write, n + 1))) for n in range(count)]

    def without_reads(self, inner: Scope, body: Block) -> Block:
        for trail in self._trails.values():
            inner.registers.update(
                {x.tensor: trail.values[n - 1].get() for x, n in trail.reads.items()}
            )
        return tuple(x for x in body if not any(x in y.reads for y in self._trails.values()))

    def advance(self, inner: Scope) -> None:
        for stage, trail in self._trails.items():
            assert isinstance(stage.body, Scatter)
            values = [inner.value(stage.body.value), *(x.get() for x in trail.values)]
            for variable, value in zip(trail.values, values, strict=False):
                variable.set(value)


def _without_axes(load: Load, stage: Stage) -> Load:
    units: dict[Atom, Size] = {axis: 0 for axis in (*stage.axes, *stage.over) if axis.extent == 1}
    return Load(load.tensor, tuple(substitute(size, units) for size in load.index))
