"""An executable whose steps are Triton kernels on an NVIDIA GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorweld.backends.cuda.compiler import compile_function
from tensorweld.backends.cuda.runtime.device import Buffer, current_device
from tensorweld.backends.cuda.runtime.stretch import Stretch, Workshop, alignment_of, evaluator
from tensorweld.fusion.partition import Partition
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import bind_sizes, enforce_known, run_node
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import evaluate_shape
from tensorweld.kernel.stage import FusedStep, HostCall
from tensorweld.plan.executable import Executable, Observer

_SHAPES_KEPT = 64
_LISTINGS = {"llvm": "llir", "asm": "ptx"}

Sizes = tuple[tuple[str, int], ...]


class _Leg(NamedTuple):
    """One host step, or a run of fused ones. Tensors here are those that own their buffers."""

    host: HostCall | None
    taken: tuple[Tensor, ...]
    made: tuple[Tensor, ...]
    spent: tuple[Tensor, ...]
    bind: Callable[[Sizes], tuple[Stretch, list[tuple[int, ...]]]]


class CudaExecutable(Executable):
    def __init__(
        self,
        source: Graph,
        graph: Graph,
        fused: Partition,
        exact: bool,
        compile_body: Callable[[Graph], CudaExecutable],
    ) -> None:
        super().__init__(source, graph, fused)
        self.device = current_device()
        self._workshop = Workshop(self.device, fused, exact)
        self._shaped_as = {owner: x for x, owner in fused.sources.items()}
        self._outputs = [fused.sources[x] for x in fused.graph.outputs]
        self._bodies = {
            body: compile_body(body)
            for step in fused.steps
            if isinstance(step, HostCall)
            for body in step.node.attrs.values()
            if isinstance(body, Graph)
        }
        self._sizes_for = lru_cache(_SHAPES_KEPT)(partial(_read_sizes, fused.graph))
        self._legs = self._plan(stepwise=False)

    def warm_up(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Compile the kernels for typical sizes."""
        steps = [step for step in self.fused.steps if isinstance(step, FusedStep)]
        self._workshop.launches(steps, self.fused.model.typical, progress)

    def run(self, arrays: Sequence[Any], sizes: Mapping[str, int] | None = None) -> list[Any]:
        """The outputs are NumPy arrays if all the inputs are, and otherwise stay on the device."""
        outputs = self.run_on_device(arrays, sizes)
        for x in arrays:
            if not isinstance(x, np.ndarray | np.generic):
                return outputs
        return list(map(self._on_host, outputs, self._outputs))

    def run_on_device(
        self, arrays: Sequence[Any], sizes: Mapping[str, int] | None = None
    ) -> list[Buffer]:
        return self._run(self._legs, arrays, sizes, lambda action, *_: action())

    def timed(self, arrays: Sequence[Any]) -> list[float]:
        seconds: list[float] = []
        self._run(self._steps, arrays, None, lambda f, *_: seconds.append(self.device.seconds(f)))
        return seconds

    def observed(self, arrays: Sequence[Array], after_step: Observer) -> list[Array]:
        numbers = itertools.count()

        def watch(action: Callable[[], None], values: Any, sizes: Mapping[str, int]) -> None:
            action()
            after_step(next(numbers), lambda x: self._on_host(values[x], x).ravel(), sizes)

        return list(map(self._on_host, self._run(self._steps, arrays, None, watch), self._outputs))

    def verify(self, arrays: Sequence[Any]) -> Any:
        inputs = self.fused.graph.inputs
        return super().verify(list(map(self._on_host, arrays, inputs)))

    def machine_code(self, number: int, form: str) -> str:
        step, typical = self.fused.steps[number], self.fused.model.typical
        assert isinstance(step, FusedStep)
        [launches] = self._workshop.launches([step], typical)
        if form == "triton":
            return "\n".join(launch.function.source for launch in launches)
        capability = self.device.target.capability
        binaries = (
            compile_function(x.function, alignment_of(x, typical), capability) for x in launches
        )
        return "\n".join(binary.listings[_LISTINGS[form]] for binary in binaries)

    @cached_property
    def _steps(self) -> list[_Leg]:
        return self._plan(stepwise=True)

    def _plan(self, stepwise: bool) -> list[_Leg]:
        runs: list[list[FusedStep | HostCall]] = []
        for kind, group in itertools.groupby(self.fused.steps, type):
            steps = list(group)
            runs += [steps] if kind is FusedStep and not stepwise else [[step] for step in steps]
        sources, needed = self.fused.sources, set(self._outputs)
        legs = []
        for run in reversed(runs):
            host = run[0] if isinstance(run[0], HostCall) else None
            results = {x: None for step in run for x in step.outputs}
            read = (sources.get(x, x) if host else x for step in run for x in step.inputs)
            taken = tuple({x: None for x in read if x.value is None and x not in results})
            made = tuple(x for x in results if x in needed or host or stepwise)
            spent = tuple(x for x in (*taken, *made) if x not in needed)
            shapes = [self._shaped_as.get(x, x).shape for x in made]
            fused = [step for step in run if isinstance(step, FusedStep)]
            bind = partial(_bind, self._workshop, fused, (*taken, *made), shapes)
            legs.append(_Leg(host, taken, made, spent, lru_cache(_SHAPES_KEPT)(bind)))
            needed.update(taken)
        return legs[::-1]

    def _on_host(self, value: Any, x: Tensor) -> Array:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        return self.device.download(self.device.adopt(value, x.dtype, x.name), x.dtype)

    def _run(
        self,
        legs: Sequence[_Leg],
        arrays: Sequence[Any],
        outer: Mapping[str, int] | None,
        perform: Callable[[Callable[[], None], dict[Tensor, Any], Mapping[str, int]], object],
    ) -> list[Buffer]:
        """`perform(action, values, sizes)` is to call each leg's action."""
        shapes = tuple([x.shape for x in arrays])
        known, checks = self._sizes_for(shapes, tuple(outer.items()) if outer else ())
        values, sizes = dict(zip(self.fused.graph.inputs, arrays, strict=True)), dict(known)
        adopt, empty = self.device.adopt, self.device.empty
        for host, taken, made, spent, bind in legs:
            if host:
                perform(partial(self._run_host, host, values, sizes), values, sizes)
                known, checks = tuple(sizes.items()), enforce_known(checks, sizes)
            else:
                stretch, made_shapes = bind(known)
                buffers = [adopt(values[x], x.dtype, x.name) for x in taken]
                buffers += [empty(s, x.dtype) for s, x in zip(made_shapes, made, strict=True)]
                values.update(zip(taken + made, buffers, strict=True))
                perform(partial(stretch.run, buffers), values, sizes)
            for x in spent:
                del values[x]
        return [values[x] for x in self._outputs]

    def _run_host(self, step: HostCall, values: dict[Tensor, Any], sizes: dict[str, int]) -> None:
        operands = [
            self._on_host(values[self.fused.sources.get(x, x)], x) if x.value is None else x.value
            for x in step.inputs
        ]
        results = run_node(
            step.node, operands, sizes, lambda body, *call: self._bodies[body].run(*call)
        )
        values.update(zip(step.outputs, results, strict=True))


def _read_sizes(
    graph: Graph, shapes: tuple[Sequence[int], ...], outer: Sizes
) -> tuple[Sizes, list[Check]]:
    sizes = dict(outer)
    bind_sizes(graph.inputs, [tuple(shape) for shape in shapes], sizes)
    return tuple(sizes.items()), enforce_known(graph.checks, sizes)


def _bind(
    workshop: Workshop,
    steps: Sequence[FusedStep],
    border: Sequence[Tensor],
    shapes: Sequence[Any],
    known: Sizes,
) -> tuple[Stretch, list[tuple[int, ...]]]:
    sizes = dict(known)
    stretch = Stretch(workshop, steps, border, evaluator(sizes))
    return stretch, [evaluate_shape(shape, sizes) for shape in shapes]
