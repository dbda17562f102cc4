"""From a fused graph to the program that the runtime walks."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from tensorweld.backends.cpu.constants import Constants, Panels, fits_bfloat16
from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.program import HostStep, NativeKernel, NativeStep, Program, SweepCall
from tensorweld.backends.cpu.schedule import schedule
from tensorweld.backends.cpu.storage import Operand, Sweep
from tensorweld.backends.cpu.target import Target
from tensorweld.fusion.partition import Partition
from tensorweld.ir.element import Contract, Load
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.kernel.faults import describe_lookups
from tensorweld.kernel.signature import signature
from tensorweld.kernel.stage import HostCall, Kernel, Step


def generate(fused: Partition, target: Target, compile_body: Callable[[Graph], Program]) -> Program:
    constants, buffers = Constants(), buffers_of(fused)
    scheduled: dict[Hashable, tuple[list[Sweep], Grid, list[Tensor]]] = {}

    def native(kernel: Kernel) -> NativeKernel:
        structure, tensors = signature(kernel, fused.layouts)
        rights = (x.body.right for x in kernel.stages if isinstance(x.body, Contract))
        narrow = {x.tensor for x in rights if isinstance(x, Load) and fits_bfloat16(x.tensor)}
        key = structure, tuple(x in narrow for x in tensors)
        if key not in scheduled:
            scheduled[key] = (*schedule(kernel, fused.layouts, target, narrow), tensors)
        sweeps, grid, first_tensors = scheduled[key]
        own = dict(zip(first_tensors, tensors, strict=True))

        def buffer(x: Operand) -> Tensor | Size:
            if isinstance(x, Panels):
                return constants.packed(x._replace(source=own[x.source]))
            if not isinstance(x, Tensor):
                return x
            x = own[x]
            if x.value is None:
                return buffers.get(x, x)
            return constants.laid_out(x, fused.layouts.order(x))

        calls = (SweepCall(x.function, tuple(map(buffer, x.operands))) for x in sweeps)
        return NativeKernel(tuple(calls), grid)

    def lower(step: Step) -> NativeStep | HostStep:
        if not isinstance(step, HostCall):
            return NativeStep(tuple(map(native, step.kernels)), describe_lookups(step))
        bodies = {x: compile_body(x) for x in step.node.attrs.values() if isinstance(x, Graph)}
        return HostStep(step.node, step.inputs, bodies)

    graph = fused.graph
    return Program(graph.inputs, graph.outputs, tuple(map(lower, fused.steps)), graph.checks)


def buffers_of(fused: Partition) -> dict[Tensor, Tensor]:
    """For each stored tensor that is an output or a host's operand, the tensor that names it so."""
    return {source: x for x, source in fused.sources.items()}
