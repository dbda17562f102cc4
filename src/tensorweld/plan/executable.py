"""A compiled graph, as every front end holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.concurrency import cached_property
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind
from tensorweld.plan.backend import Entry, declining
from tensorweld.plan.compilation import Compilation
from tensorweld.plan.plan import SHAPES_KEPT
from tensorweld.plan.sizes import BoundSizes
from tensorweld.plan.variants import Variants

if TYPE_CHECKING:
    from tensorweld.report import FusionReport, Verification

_MOST_TUNINGS = 8


class Executable:
    """Runs at any sizes, on its first plan or, far from that one's sizes, on another."""

    def __init__(
        self, source: Callable[[], Graph], first: Compilation, again: Callable[[Graph], Compilation]
    ) -> None:
        self._source, self.first, self._again = source, first, again
        self._others: Variants[Compilation] = Variants(_MOST_TUNINGS)
        tuning = first.plan.layout.tuning
        self._better_for = lru_cache(SHAPES_KEPT)(lambda *sizes: tuning.better_for(dict(sizes)))
        self.input_names = tuple(name for name, _ in first.plan.layout.inputs)
        self.latest: Entry = declining
        """The direct entry for arrays like the last call's."""
        self.on_retuning: Callable[[str], object] | None = None

    @cached_property
    def source(self) -> Graph:
        """The graph as it was given."""
        return self._source()

    def select(self, arrays: Sequence[Any]) -> tuple[Compilation, BoundSizes]:
        """Raises `SizeMismatch` if the graph does not take arrays of these shapes."""
        sizes = self.first.plan.bind(arrays)
        if (typical := self._better_for(*sizes.values.items())) is None:
            return self.first, sizes
        return self._others.obtain(tuple(typical.values()), partial(self._retuned, typical)), sizes

    def _retuned(self, typical: dict[str, int]) -> Compilation:
        compilation = self._again(self.source.tuned_for(typical))
        if self.on_retuning:
            near = ", ".join(f"{name} = {size}" for name, size in typical.items())
            self.on_retuning(f"the sizes are far from those that it was made for, near {near}")
        return compilation

    def entry(self, arrays: Sequence[Any]) -> Entry:
        compilation, sizes = self.select(arrays)
        return compilation.plan.entry(sizes)

    def run_on_device(self, arrays: Sequence[Any]) -> list[Any]:
        """Fresh outputs, for arrays in the order of the graph's inputs."""
        if (outputs := self.latest(*arrays)) is None:
            compilation, sizes = self.select(arrays)
            self.latest = entry = compilation.plan.entry(sizes)
            if (outputs := entry(*arrays)) is None:
                outputs = compilation.plan.run(arrays, sizes)
        return outputs

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """The outputs are NumPy's arrays if all the inputs are."""
        outputs = self.run_on_device(arrays)
        is_foreign = outputs and type(outputs[0]) is not np.ndarray
        if is_foreign and all(isinstance(x, np.ndarray | np.generic) for x in arrays):
            return self.first.plan.outputs_on_host(outputs)
        return outputs

    def report(self, arrays: Sequence[Any] | None = None) -> FusionReport:
        """The figures are for inputs of these arrays' shapes, or else for typical ones."""
        if arrays is None:
            return self.first.report(len(self.source.nodes), {})
        compilation, sizes = self.select(arrays)
        return compilation.report(len(self.source.nodes), sizes.values)

    def profile(self, arrays: Sequence[Any]) -> FusionReport:
        """The report, with each step's time."""
        compilation, sizes = self.select(arrays)
        return compilation.report(len(self.source.nodes), sizes.values, compilation.timed(arrays))

    def verify(self, arrays: Sequence[Any]) -> Verification:
        """Compare with the reference interpreter on the graph as it was given."""
        from tensorweld.fusion.precision import LOWERED
        from tensorweld.report import Verification
        from tensorweld.report.comparison import Trials, check_step, compare, tolerance_of

        compilation, _ = self.select(arrays)
        fused, on_host = compilation.fused, compilation.backend.on_host
        arrays = [on_host(a, x.dtype) for a, x in zip(arrays, self.source.inputs, strict=True)]
        lowered = [node for node in fused.graph.nodes if LOWERED in node.provenance.marks]
        made = [x for node in fused.graph.nodes for x in node.outputs]
        tolerance = tolerance_of([*made, *(x for node in lowered for x in node.inputs)])
        overwrites = compilation.plan.layout.overwrites
        own = [np.array(array) if n in overwrites else array for n, array in enumerate(arrays)]
        found = [*self.run(own), *(own[n] for n in overwrites)]
        trials = Trials(partial(interpret, self.source, arrays, None), tolerance)
        agree, error = compare(found, trials)
        verdict = "Agrees with the reference, within" if agree else "Differs from the reference by"
        message = f"{verdict} {error:.1e}."
        if lowered:
            message += f" That is what bfloat16 costs in {len(lowered)} float32 product(s)."
        message += trials.instability()
        if agree:
            return Verification(True, error, None, message)
        steps: list[tuple[bool, float]] = []
        compilation.observe(arrays, lambda *step: steps.append(check_step(fused, *step)))
        first = next((n for n, (ok, _) in enumerate(steps) if not ok), None)
        if first is None:
            hosts = any(node.op.kind is Kind.HOST for node in fused.graph.nodes)
            causes = "a pass, rounding that the graph magnifies" + hosts * ", random numbers"
            message += f" Every kernel agrees on its own inputs, which leaves: {causes}."
            return Verification(False, error, None, message)
        kernel = self.report(arrays).kernels[first]
        where = ", ".join(kernel.origins[:3])
        message += f" The first kernel that differs is {first} ({where}), by {steps[first][1]:.1e}."
        return Verification(False, error, kernel, message)
