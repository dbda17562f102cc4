"""From a fused graph to the program that the runtime walks."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from tensorweld.backends.cpu.elements.storage import Operand, Sweep, Traits
from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.products.constants import Constants, Panels, fits_bfloat16, is_finite
from tensorweld.backends.cpu.program import HostStep, NativeKernel, NativeStep, Program, SweepCall
from tensorweld.backends.cpu.schedule import schedule
from tensorweld.backends.cpu.target import Target
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Contract, Load
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.kernel.faults import describe_lookups
from tensorweld.kernel.signature import signature
from tensorweld.kernel.stage import HostCall, Kernel, Step
from tensorweld.kernel.traverse import loads_in
from tensorweld.kernel.zeros import is_often_zero


def generate(fused: Partition, target: Target, compile_body: Callable[[Graph], Program]) -> Program:
    constants, buffers = Constants(), buffers_of(fused)
    scheduled: dict[Hashable, tuple[list[Sweep], Grid, list[Tensor]]] = {}

    def native(kernel: Kernel) -> NativeKernel:
        structure, tensors = signature(kernel, fused.layouts)
        traits = _traits_of(kernel)
        key = structure, tuple(x in group for group in traits for x in tensors)
        if key not in scheduled:
            scheduled[key] = (*schedule(kernel, fused.layouts, target, traits), tensors)
        sweeps, grid, first_tensors = scheduled[key]
        own = dict(zip(first_tensors, tensors, strict=True))

        def buffer(x: Operand) -> Tensor | Size:
            if isinstance(x, Size):
                return x
            if isinstance(x, Panels):
                return constants.packed(x._replace(source=own[x.source]))
            assert isinstance(x, Tensor)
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


def _traits_of(kernel: Kernel) -> Traits:
    narrow: set[Tensor] = set()
    sparse: set[Tensor] = set()
    for stage in kernel.stages:
        if not isinstance(body := stage.body, Contract):
            continue
        weights = [body.right.tensor] if isinstance(body.right, Load) else []
        narrow.update(filter(fits_bfloat16, weights))
        lefts = [load.tensor for load in loads_in(body.left)]
        has_zeros = body.left.dtype is DType.FLOAT32 and any(map(is_often_zero, lefts))
        if (
            has_zeros
            and not body.needed
            and all(x.value is None or is_finite(x.value) for x in weights)
        ):
            sparse.add(stage.tensor)
    return Traits(narrow, sparse)


def buffers_of(fused: Partition) -> dict[Tensor, Tensor]:
    """For each stored tensor that is an output or a host's operand, the tensor that names it so."""
    return {source: x for x, source in fused.sources.items()}
