"""A fused graph as parts that pass numbered values on. The result is plain data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.kernel.stage import FusedStep, HostStep, Step
from tensorweld.plan.backend import Backend, Stretch
from tensorweld.plan.tuning import Tuning

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition


class HostWork(NamedTuple):
    """A node for Python to run, with a layout for each of its subgraphs."""

    node: Node
    constants: tuple[Array | None, ...]
    """For each operand, or None where it is the next value taken."""
    bodies: tuple[tuple[Graph, Layout], ...]


class Part(NamedTuple):
    work: Stretch | HostWork
    taken: tuple[int, ...]
    made: tuple[int, ...]
    spent: tuple[int, ...]
    """The values that nothing reads later."""


class Pairing(NamedTuple):
    """The inputs and outputs that callers hold as complex numbers, and kernels as pairs."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()

    @staticmethod
    def of(source: Graph) -> Pairing:
        sides = source.inputs, source.outputs
        return Pairing(*(tuple(n for n, x in enumerate(xs) if x.dtype.is_complex) for xs in sides))


class Layout(NamedTuple):
    """The inputs are the first values."""

    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[int, TensorType], ...]
    overwrites: tuple[int, ...]
    """The inputs that the graph's further outputs are written into."""
    parts: tuple[Part, ...]
    checks: tuple[Check, ...]
    tuning: Tuning
    pairing: Pairing = Pairing()


def lay_out(
    fused: Partition,
    backend: Backend,
    fuse: Callable[[Graph, Sequence[int]], Partition],
    stepwise: bool = False,
) -> tuple[Layout, list[Tensor]]:
    """Also gives the tensor that each number stands for. `fuse` is for subgraphs.

    With `stepwise`, each step is a part of its own, and all its results are values.
    """
    graph, owners = fused.graph, fused.owners
    # Values are known by the first tensor in their memory. A kernel's result may leave as a view
    # of itself, which is only another shape for its bytes.
    sources = {x: owners.get(source, source) for x, source in fused.sources.items()}
    types = {owner: x.type for x, owner in sources.items()} | {x: x.type for x in graph.inputs}
    overwritten = {sources[x] for x in graph.outputs}.intersection(graph.inputs)
    outputs = [sources[x] for x in graph.outputs if sources[x] not in overwritten]
    runs: list[list[Step]] = []
    for is_native, group in itertools.groupby(fused.steps, lambda x: isinstance(x, FusedStep)):
        steps = list(group)
        runs += [steps] if is_native and not stepwise else [[step] for step in steps]

    def reads(step: Step) -> list[Tensor]:
        variable = (x for x in step.inputs if x.value is None)
        return [
            sources.get(x, x) if isinstance(step, HostStep) else owners.get(x, x) for x in variable
        ]

    last_read = {x: n for n, run in enumerate(runs) for step in run for x in reads(step)}
    last_read.update(dict.fromkeys([*outputs, *overwritten], len(runs)))
    numbers = {x: n for n, x in enumerate(graph.inputs)}
    parts = []
    for position, run in enumerate(runs):
        written = list({owners.get(x, x): None for step in run for x in step.outputs})
        taken = [x for x in (*(y for step in run for y in reads(step)), *written) if x in numbers]
        made = [x for x in written if x not in numbers]
        work: Stretch | HostWork
        if isinstance(host := run[0], HostStep):
            bodies = [x for x in host.node.attrs.values() if isinstance(x, Graph)]
            laid_out = tuple((x, lay_out(fuse(x, ()), backend, fuse)[0]) for x in bodies)
            work = HostWork(host.node, tuple(x.value for x in host.inputs), laid_out)
        else:
            if len(runs) == 1 and not stepwise:  # Then a caller can enter it directly.
                taken, made = list(graph.inputs), outputs
            taken = list(dict.fromkeys(taken))
            made = [x for x in made if stepwise or last_read.get(x, -1) > position]
            kernels = [step for step in run if isinstance(step, FusedStep)]
            code = backend.compile(fused, kernels, [*taken, *made])
            work = Stretch(code, *(tuple(types.get(x, x.type) for x in xs) for xs in (taken, made)))
        numbers.update(zip(made, itertools.count(len(numbers))))
        spent = {x: None for x in (*taken, *made) if last_read.get(x, -1) <= position}
        parts.append(Part(work, *(tuple(numbers[x] for x in xs) for xs in (taken, made, spent))))
    layout = Layout(
        tuple((x.name, x.type) for x in graph.inputs),
        tuple((numbers[x], types[x]) for x in outputs),
        tuple(graph.inputs.index(sources[x]) for x in graph.outputs[len(outputs) :]),
        tuple(parts),
        graph.checks,
        Tuning.of(graph),
    )
    return layout, list(numbers)
