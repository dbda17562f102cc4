"""An executable whose steps are native code on this processor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorweld.backends.cpu.generate import buffers_of
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.program import NativeStep, Program
from tensorweld.errors import InputError
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.plan.executable import Executable, Observer
from tensorweld.plan.plan import Plan


class CpuExecutable(Executable):
    def __init__(
        self, source: Graph, graph: Graph, fused: Partition, program: Program, plan: Plan
    ) -> None:
        super().__init__(source, graph, fused)
        self.program, self.plan = program, plan

    def run(self, arrays: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
        return self.plan.run(arrays, sizes)

    def timed(self, arrays: Sequence[Array]) -> list[float]:
        return self.plan.timed(arrays)

    def observed(self, arrays: Sequence[Array], after_step: Observer) -> list[Array]:
        buffers = buffers_of(self.fused)

        def after(number: int, read: Callable[[Tensor], Array], sizes: Mapping[str, int]) -> None:
            after_step(number, lambda x: read(buffers.get(x, x)), sizes)

        return self.plan.observed(arrays, after)

    def machine_code(self, number: int, form: str) -> str:
        step = self.program.steps[number]
        assert isinstance(step, NativeStep)
        if form == "triton":
            raise InputError("Only kernels for device='cuda' have a Triton form.")
        functions = llvm.with_callees(x.function for k in step.kernels for x in k.sweeps)
        if form == "llvm":
            return "\n\n".join(function.text for function in functions)
        return "\n".join(llvm.assembly(function, llvm.host_target()) for function in functions)
