"""What a step computes and moves, and how long the cost model expects that to take."""

from collections.abc import Callable, Iterable

from tensorweld.fusion.cost import CostModel
from tensorweld.ir.element import Accumulate, Apply, Contract, Reduce, Scatter
from tensorweld.ir.node import Kind
from tensorweld.ir.size import Size
from tensorweld.kernel.nest import NestStep, total_of
from tensorweld.kernel.stage import FusedStep, Stage, Step


def seconds(steps: Iterable[Step], model: CostModel) -> float:
    machine, typical = model
    total = 0.0
    for step in (x for x in steps if isinstance(x, FusedStep)):
        work = sum(typical(stage.points) * _operations(stage) for stage in step.stages)
        moving = machine.traffic_seconds(bytes_moved(step, typical))
        total += max(work / machine.operations_per_second, moving)
        total += len(step.kernels) * machine.launch_seconds
    return total


def _operations(stage: Stage) -> int:
    return int(not stage.needed) if isinstance(stage.body, Contract) else stage.cost


def operations_in(stage: Stage) -> Size:
    """Arithmetic operations, a function such as exp counting as one. What may be skipped is not."""
    if isinstance(stage.body, Contract):
        return 0 if stage.needed else 2 * stage.points
    applied = sum(isinstance(x, Apply) and x.op.cost > 0 for x in stage.expressions)
    return stage.points * (applied + isinstance(stage.body, Reduce | Accumulate))


def flops(step: Step, value_of: Callable[[Size], int]) -> int:
    if isinstance(step, NestStep):
        return value_of(total_of(step.nest.block, operations_in))
    stages = step.stages if isinstance(step, FusedStep) else []
    return sum(value_of(operations_in(stage)) for stage in stages)


def bytes_moved(step: Step, value_of: Callable[[Size], int]) -> int:
    """What a step reads and writes, each element once. A gather reads only part of its table."""
    touched = dict.fromkeys(step.inputs, 0)
    stages = step.stages if isinstance(step, FusedStep) else []
    for stage in stages:
        for load in [] if stage.needed else stage.loads:
            if load.tensor in touched:
                touched[load.tensor] += value_of(stage.points) * load.dtype.itemsize
    whole = not stages
    read = (value_of(x.nbytes) if whole else min(value_of(x.nbytes), n) for x, n in touched.items())
    written = {x: value_of(x.nbytes) for x in step.outputs}
    for x in step.outputs:
        makers = [stage for stage in stages if stage.tensor is x]
        if len(makers) == 1 and isinstance(makers[0].body, Scatter):  # It is written in place.
            written[x] = min(written[x], value_of(makers[0].points) * x.dtype.itemsize)
    return sum(read) + sum(written.values())


def bytes_saved(step: Step, value_of: Callable[[Size], int]) -> int:
    """The writing and reading back of results that never leave the step."""
    inside = (node for node in step.nodes if node.op.kind not in (Kind.VIEW, Kind.HOST))
    kept = [node.output for node in inside if node.output not in step.outputs]
    return 2 * sum(value_of(x.nbytes) for x in kept)
