"""Where a program's values live. The result is plain data, with no tensors left in it.

Native steps that follow each other form a stretch, which one native call runs. Values that enter
or leave a stretch are arrays, known by number. The rest take turns in the bays of its arena.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.program import FRAME_HEAD, HostStep, NativeStep, Program
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.ir.size import Size, evaluate

_NOMINAL_SIZE = 61
"""Stands in for every symbol when buffers are compared by size."""
_BAYS_TRIED = 32


class KernelLayout(NamedTuple):
    step: int
    grid: int
    sweeps: tuple[tuple[str, tuple[int, ...]], ...]
    """Each sweep's function, and the slot of the frame for each of its operands."""


class Stretch(NamedTuple):
    """Its frame has a slot for each of `taken`, `made`, `constants`, `sizes` and `bays`."""

    taken: tuple[tuple[int, TensorType], ...]
    made: tuple[tuple[int, TensorType], ...]
    constants: tuple[Array, ...]
    sizes: tuple[Size, ...]
    bays: tuple[tuple[Size, ...], ...]
    """The byte counts of the buffers that take turns in each."""
    grids: tuple[Grid, ...]
    kernels: tuple[KernelLayout, ...]
    lookups: tuple[tuple[tuple[Size, str], ...], ...]
    """For each step."""
    spent: tuple[int, ...]
    """The values that nothing reads later."""


class HostCall(NamedTuple):
    node: Node
    operands: tuple[int | Array, ...]
    results: tuple[int, ...]
    bodies: tuple[tuple[Graph, Layout], ...]
    spent: tuple[int, ...]


class Layout(NamedTuple):
    """The inputs are the first values."""

    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[int, TensorType], ...]
    parts: tuple[Stretch | HostCall, ...]
    checks: tuple[Check, ...]


def functions_of(program: Program) -> Iterator[Function]:
    for step in program.steps:
        if isinstance(step, HostStep):
            for body in step.bodies.values():
                yield from functions_of(body)
        else:
            yield from (sweep.function for kernel in step.kernels for sweep in kernel.sweeps)


def operands_of(step: NativeStep | HostStep) -> Iterator[Tensor | Size]:
    if isinstance(step, HostStep):
        return iter((*step.inputs, *step.node.outputs))
    return (x for kernel in step.kernels for sweep in kernel.sweeps for x in sweep.operands)


class Planner:
    """Lays a program out, and remembers for each step which slot each operand went to."""

    def __init__(self, program: Program, share_bays: bool = True) -> None:
        self._share_bays = share_bays
        self._inputs = program.inputs
        self._output_order = {x: n for n, x in enumerate(program.outputs)}
        self._numbers = {x: n for n, x in enumerate(program.inputs)}
        self._last_use = {
            x: position
            for position, step in enumerate(program.steps)
            for x in operands_of(step)
            if isinstance(x, Tensor)
        }
        self._last_use.update(dict.fromkeys(program.outputs, len(program.steps)))
        self.slots: list[dict[Tensor | Size, int]] = []

        parts: list[Stretch | HostCall] = []
        for _, group in itertools.groupby(program.steps, type):
            steps = list(group)
            if native := [step for step in steps if isinstance(step, NativeStep)]:
                parts.append(self._stretch(native))
            parts += [self._host_call(step) for step in steps if isinstance(step, HostStep)]
        self.layout = Layout(
            tuple((x.name, x.type) for x in program.inputs),
            tuple((self._number(x), x.type) for x in program.outputs),
            tuple(parts),
            program.checks,
        )

    def _number(self, x: Tensor) -> int:
        return self._numbers.setdefault(x, len(self._numbers))

    def _spent(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        done = len(self.slots)
        return tuple({self._numbers[x]: None for x in tensors if self._last_use.get(x, -1) < done})

    def _host_call(self, step: HostStep) -> HostCall:
        self.slots.append({x: n for n, x in enumerate(operands_of(step))})
        return HostCall(
            step.node,
            tuple(self._number(x) if x.value is None else x.value for x in step.inputs),
            tuple(map(self._number, step.node.outputs)),
            tuple((g, Planner(body, self._share_bays).layout) for g, body in step.bodies.items()),
            self._spent([x for x in (*step.inputs, *step.node.outputs) if x.value is None]),
        )

    def _stretch(self, steps: Sequence[NativeStep]) -> Stretch:
        start, end = len(self.slots), len(self.slots) + len(steps)
        # The first stretch takes all inputs in order, so that a caller can enter it directly.
        operands = dict.fromkeys(
            itertools.chain(() if start else self._inputs, *map(operands_of, steps))
        )
        sizes = [x for x in operands if not isinstance(x, Tensor)]
        constants = [x for x in operands if isinstance(x, Tensor) and x.value is not None]
        buffers = [x for x in operands if isinstance(x, Tensor) and x.value is None]
        taken = [x for x in buffers if x in self._numbers]
        made = [x for x in buffers if x not in self._numbers and self._last_use[x] >= end]
        made.sort(key=lambda x: self._output_order.get(x, -1))
        in_order: list[Tensor | Size] = [*taken, *made, *constants, *sizes]
        slots = {x: slot for slot, x in enumerate(in_order, FRAME_HEAD)}

        arena, first_bay = _Arena(), FRAME_HEAD + len(slots)
        for position, step in enumerate(steps, start):
            tensors = {x: None for x in operands_of(step) if isinstance(x, Tensor)}
            slots.update({x: first_bay + arena.occupy(x.nbytes) for x in tensors if x not in slots})
            for x in tensors:
                if self._share_bays and self._last_use[x] == position and slots[x] >= first_bay:
                    arena.vacate(slots[x] - first_bay)
            self.slots.append(slots)

        grids: dict[Grid, int] = {}
        kernels = [
            KernelLayout(
                position,
                grids.setdefault(kernel.grid, len(grids)),
                tuple(
                    (s.function.name, tuple(slots[x] for x in s.operands)) for s in kernel.sweeps
                ),
            )
            for position, step in enumerate(steps)
            for kernel in step.kernels
        ]
        return Stretch(
            tuple((self._number(x), x.type) for x in taken),
            tuple((self._number(x), x.type) for x in made),
            tuple(x.value for x in constants if x.value is not None),
            tuple(sizes),
            tuple(map(tuple, arena.bays)),
            tuple(grids),
            tuple(kernels),
            tuple(step.lookups for step in steps),
            self._spent([*taken, *made]),
        )


class _Arena:
    """Gives each buffer a bay. Sizes are symbolic, so a bay is as large as its largest buffer."""

    def __init__(self) -> None:
        self.bays: list[dict[Size, None]] = []
        self._nominal: list[int] = []
        self._vacant: list[int] = []

    def occupy(self, nbytes: Size) -> int:
        wanted = evaluate(nbytes, defaultdict(lambda: _NOMINAL_SIZE))

        def misfit(bay: int) -> tuple[bool, int]:
            spare = self._nominal[bay] - wanted
            return spare < 0, 0 if 0 <= spare <= wanted else abs(spare)

        # Of the bays that fit well, the one vacated last is the likeliest to be in the cache.
        bay = min(self._vacant[: -_BAYS_TRIED - 1 : -1], key=misfit, default=len(self.bays))
        if bay == len(self.bays):
            self.bays.append({})
            self._nominal.append(0)
        else:
            del self._vacant[self._vacant.index(bay, -_BAYS_TRIED)]
        self.bays[bay][nbytes] = None
        self._nominal[bay] = max(self._nominal[bay], wanted)
        return bay

    def vacate(self, bay: int) -> None:
        self._vacant.append(bay)
