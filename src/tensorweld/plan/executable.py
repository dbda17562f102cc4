"""A compiled graph: it runs, and it can explain, time and check itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import bind_sizes, interpret
from tensorweld.ir.node import Kind, Tensor

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition
    from tensorweld.report import FusionReport, Verification

Observer: TypeAlias = Callable[[int, Callable[[Tensor], Array], Mapping[str, int]], None]

_PROFILED_RUNS = 5


class Executable(ABC):
    """What every back end's result can do, given the four things that only it knows how to."""

    def __init__(self, source: Graph, graph: Graph, fused: Partition) -> None:
        self.source = source
        """The graph as it was given."""
        self.graph = graph
        """The graph after the passes."""
        self.fused = fused

    @abstractmethod
    def run(self, arrays: Sequence[Any], sizes: Mapping[str, int] | None = None) -> list[Any]:
        """Fresh outputs, for arrays in the order of the graph's inputs."""

    def run_on_device(self, arrays: Sequence[Any]) -> list[Any]:
        """As `run`, but the outputs stay where the kernels wrote them."""
        return self.run(arrays)

    @abstractmethod
    def timed(self, arrays: Sequence[Any]) -> list[float]:
        """The seconds that each step takes in one run."""

    @abstractmethod
    def observed(self, arrays: Sequence[Array], after_step: Observer) -> list[Array]:
        """Run, calling `after_step(number, read, sizes)`; `read` gives a tensor's flat buffer."""

    @abstractmethod
    def machine_code(self, number: int, form: str) -> str:
        """A step's code, as "llvm" or "asm"."""

    def report(
        self, arrays: Sequence[Any] | None = None, seconds: Sequence[float] | None = None
    ) -> FusionReport:
        """The figures are for inputs of these arrays' shapes, or else for typical ones."""
        from tensorweld.report.compose import compose_report

        sizes: dict[str, int] = {}
        if arrays is not None:
            bind_sizes(self.graph.inputs, [tuple(array.shape) for array in arrays], sizes)
        return compose_report(self.fused, len(self.source.nodes), sizes, self.machine_code, seconds)

    def profile(self, arrays: Sequence[Any]) -> FusionReport:
        """The report, with each step's best time of a few runs."""
        runs = [self.timed(arrays) for _ in range(_PROFILED_RUNS)]
        return self.report(arrays, [min(step) for step in zip(*runs, strict=True)])

    def verify(self, arrays: Sequence[Array]) -> Verification:
        """Compare with the reference interpreter on the graph as it was given."""
        from tensorweld.report import Verification
        from tensorweld.report.comparison import check_step, compare, tolerance_of

        steps: list[tuple[bool, float]] = []
        found = self.observed(arrays, lambda *step: steps.append(check_step(self.fused, *step)))
        tolerance = tolerance_of(x for node in self.fused.graph.nodes for x in node.outputs)
        agree, error = compare(found, interpret(self.source, arrays), tolerance)
        if agree:
            return Verification(
                True, error, None, f"Agrees with the reference, within {error:.1e}."
            )
        message = f"Differs from the reference by {error:.1e}."
        first = next((n for n, (ok, _) in enumerate(steps) if not ok), None)
        if first is None:
            hosts = any(node.op.kind is Kind.HOST for node in self.graph.nodes)
            causes = "a pass, rounding that the graph magnifies" + hosts * ", random numbers"
            message += f" Every kernel agrees on its own inputs, which leaves: {causes}."
            return Verification(False, error, None, message)
        kernel = self.report(arrays).kernels[first]
        where = ", ".join(kernel.origins[:3])
        message += f" The first kernel that differs is {first} ({where}), by {steps[first][1]:.1e}."
        return Verification(False, error, kernel, message)
