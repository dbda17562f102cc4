"""The cost model: a machine as a few figures, and the estimates that every choice rests on.

The figures never depend on the thread count, so neither do the kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.ir.element import Apply, Contract, Reduce
from tensorweld.ir.node import Kind
from tensorweld.ir.size import Size
from tensorweld.kernel.stage import FusedStep, Stage, Step
from tensorweld.kernel.typical import Typical

STRIP = 64
"""Rows that lie side by side in memory are walked this many at a time."""
GATHER_COST = 12
"""Of a load whose lanes lie apart, in simple operations."""


@dataclass(frozen=True)
class Machine:
    operations_per_second: float
    """Simple operations on single elements."""
    memory_bytes_per_second: float
    cache_bytes_per_second: float
    cache_bytes: int
    """What a tile can keep near the processor."""
    launch_seconds: float
    """The cost of one more loop and its barrier."""
    parallel_rows: int
    """The fewest rows that keep the processors busy."""
    serial_points: int
    """Work up to this many points is not worth sharing out."""
    row_chunk: int
    column_chunk: int
    product_chunk: int
    """The terms in one part of a long sum: along rows, down columns, in a product."""
    widest_tile: int | None = None
    """Where tiles live in registers, how many columns of a product one can hold."""
    skips_rows: bool = False
    """A product can leave out the rows that nothing reads."""

    def traffic_seconds(self, moved: float) -> float:
        cached = moved <= self.cache_bytes
        return moved / (self.cache_bytes_per_second if cached else self.memory_bytes_per_second)


CPU = Machine(
    operations_per_second=6e10,
    memory_bytes_per_second=2e10,
    cache_bytes_per_second=2e11,
    cache_bytes=1 << 20,
    launch_seconds=1e-6,
    parallel_rows=8,
    serial_points=1 << 16,
    row_chunk=1 << 13,
    column_chunk=32,
    product_chunk=768,
    skips_rows=True,
)

GPU = Machine(
    operations_per_second=2e13,
    memory_bytes_per_second=3e12,
    cache_bytes_per_second=5e12,
    cache_bytes=16 << 20,
    launch_seconds=2e-6,
    parallel_rows=64,
    serial_points=1 << 16,
    row_chunk=1 << 13,
    column_chunk=256,
    product_chunk=1024,
    widest_tile=256,
)


class CostModel(NamedTuple):
    machine: Machine
    typical: Typical

    def recomputing_pays(
        self,
        elements: int,
        itemsize: int,
        evaluations: float,
        cost: int,
        bytes_read: float,
        kept_whole: bool = False,
    ) -> bool:
        """Is computing a value wherever it is read cheaper than keeping it, a tile at a time?"""
        machine = self.machine
        each = cost / machine.operations_per_second
        each += bytes_read / max(elements, 1) / machine.cache_bytes_per_second
        keeping = (elements + evaluations) * itemsize / machine.cache_bytes_per_second
        keeping += kept_whole * machine.traffic_seconds(2 * elements * itemsize)
        return (evaluations - elements) * each <= keeping + machine.launch_seconds

    def seconds(self, step: FusedStep) -> float:
        work = sum(self.typical(stage.points) * _operations(stage) for stage in step.stages)
        computing = work / self.machine.operations_per_second
        moving = self.machine.traffic_seconds(bytes_moved(step, self.typical))
        return len(step.kernels) * self.machine.launch_seconds + max(computing, moving)


def _operations(stage: Stage) -> int:
    return int(not stage.needed) if isinstance(stage.body, Contract) else stage.cost


def flops(step: Step, value_of: Callable[[Size], int]) -> int:
    """Arithmetic operations, a function such as exp counting as one. What may be skipped is not."""

    def per_point(stage: Stage) -> int:
        if isinstance(stage.body, Contract):
            return 0 if stage.needed else 2
        applied = sum(isinstance(x, Apply) and x.op.cost > 0 for x in stage.expressions)
        return applied + isinstance(stage.body, Reduce)

    stages = step.stages if isinstance(step, FusedStep) else []
    return sum(value_of(stage.points) * per_point(stage) for stage in stages)


def bytes_moved(step: Step, value_of: Callable[[Size], int]) -> int:
    """What a step reads and writes, each element once. A gather reads only part of its table."""
    touched = dict.fromkeys(step.inputs, 0)
    for stage in step.stages if isinstance(step, FusedStep) else []:
        for load in [] if stage.needed else stage.loads:
            if load.tensor in touched:
                touched[load.tensor] += value_of(stage.points) * load.dtype.itemsize
    whole = not isinstance(step, FusedStep)
    read = (value_of(x.nbytes) if whole else min(value_of(x.nbytes), n) for x, n in touched.items())
    return sum(read) + sum(value_of(x.nbytes) for x in step.outputs)


def bytes_saved(step: Step, value_of: Callable[[Size], int]) -> int:
    """The writing and reading back of results that never leave the step."""
    inside = (node for node in step.nodes if node.op.kind not in (Kind.VIEW, Kind.HOST))
    kept = [node.output for node in inside if node.output not in step.outputs]
    return 2 * sum(value_of(x.nbytes) for x in kept)
