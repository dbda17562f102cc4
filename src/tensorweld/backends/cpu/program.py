"""What the CPU back end hands to the runtime.

A kernel is a list of sweeps, and every sweep is a native function of one signature:

    void sweep(i64 *frame, i32 *slots, i8 *private, i8 *tile,
               i64 origin, i64 capacity, i64 row, i64 row_end, i64 column, i64 column_end)

Its n-th operand is `frame[slots[n]]`: the address of a tensor's buffer, or the value of a size.
`private` is the thread's own scratch. `tile` holds what sweeps pass on to later ones, for
`capacity` rows from `origin` on. Both are aligned to 64 bytes. A sweep that meets an index out
of range notes it at the head of the frame, and goes on with a safe one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER
from tensorweld.ir.checks import Check
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Size

SWEEP_PARAMETERS = (POINTER,) * 4 + (INT64,) * 6

# The head of the frame: a flag, the index that was out of range, and the size of its axis.
FAULT, FAULT_INDEX, FAULT_EXTENT, FRAME_HEAD = range(4)


class SweepCall(NamedTuple):
    function: Function
    operands: tuple[Tensor | Size, ...]


class NativeKernel(NamedTuple):
    sweeps: tuple[SweepCall, ...]
    grid: Grid


class NativeStep(NamedTuple):
    """Kernels that run one after another.

    A tensor among their operands is an input or output of the program, a constant (contiguous),
    a host step's result, or else `nbytes` of the arena, live from its first use to its last.
    """

    kernels: tuple[NativeKernel, ...]
    lookups: tuple[tuple[Size, str], ...]
    """The size of each axis that is indexed by data, and words for where that happens."""


class HostStep(NamedTuple):
    """A node that Python runs. Its operands and results are row-major buffers."""

    node: Node
    inputs: tuple[Tensor, ...]
    bodies: Mapping[Graph, Program]


class Program(NamedTuple):
    """Each output is a row-major buffer of its own, which a native step writes."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[NativeStep | HostStep, ...]
    checks: tuple[Check, ...]
