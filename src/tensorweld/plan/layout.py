"""A fused graph as parts that pass numbered values on. The result is plain data."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.kernel.stage import FusedStep, HostStep, Step
from tensorweld.ops.host import measure
from tensorweld.plan.backend import Backend, Stretch
from tensorweld.plan.tuning import Tuning

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition


class Subplan(NamedTuple):
    graph: Graph
    layout: Layout
    results: tuple[int | None, ...]
    """Where each output lies: a position among the layout's inputs and then its outputs. None
    stands for a loop's condition that is always true."""


class HostWork(NamedTuple):
    """A node for Python to run, with a layout for each of its subgraphs."""

    node: Node
    constants: tuple[Array | None, ...]
    """For each operand, or None where it is the next value taken."""
    bodies: tuple[Subplan, ...]
    homes: dict[int, int]
    """For the results that go into an operand's memory, its position. The others are made."""
    made: tuple[TensorType, ...]
    trips: Stretch | None = None
    """What `Backend.repeat` gave for a loop."""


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
    fused: Partition, backend: Backend, stepwise: bool = False
) -> tuple[Layout, list[Tensor]]:
    """Also gives the tensor that each number stands for.

    With `stepwise`, each step is a part of its own, and all its results are values.
    """
    graph, owners = fused.graph, fused.owners
    # Values are known by the first tensor in their memory. A kernel's result may leave as a view
    # of itself, which is only another shape for its bytes.
    sources = {x: fused.buffer_of(x) for x in fused.sources}
    types = {owner: x.type for x, owner in sources.items()} | {x: x.type for x in graph.inputs}
    overwritten = {sources[x] for x in graph.outputs}.intersection(graph.inputs)
    outputs = [sources[x] for x in graph.outputs if sources[x] not in overwritten]
    runs = [[step] for step in fused.steps] if stepwise else _runs(fused.steps)

    def reads(step: Step) -> list[Tensor]:
        variable = (x for x in step.inputs if x.value is None)
        is_host = isinstance(step, HostStep)
        return [fused.buffer_of(x) if is_host else owners.get(x, x) for x in variable]

    def types_of(buffers: Iterable[Tensor]) -> tuple[TensorType, ...]:
        return tuple(types.get(x, x.type) for x in buffers)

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
            taken, constants = reads(host), tuple(x.value for x in host.inputs)
            bodies = tuple(
                Subplan(body.source, lay_out(body.fused, backend)[0], body.results)
                for body in fused.bodies[host.node]
            )
            work = HostWork(host.node, constants, bodies, fused.homes(host.node), types_of(made))
        else:
            if len(runs) == 1 and not stepwise:  # Then a caller can enter it directly.
                taken, made = list(graph.inputs), outputs
            taken = list(dict.fromkeys(taken))
            made = [x for x in made if stepwise or last_read.get(x, -1) > position]
            kernels = [step for step in run if isinstance(step, FusedStep)]
            code = backend.compile(fused, kernels, [*taken, *made])
            work = Stretch(code, types_of(taken), types_of(made))
        numbers.update(zip(made, itertools.count(len(numbers))))
        spent = {x: None for x in (*taken, *made) if last_read.get(x, -1) <= position}
        parts.append(Part(work, *(tuple(numbers[x] for x in xs) for xs in (taken, made, spent))))
    layout = Layout(
        tuple((x.name, x.type) for x in graph.inputs),
        tuple((numbers[x], types[x]) for x in outputs),
        tuple(numbers[sources[x]] for x in graph.outputs if sources[x] in overwritten),
        tuple(parts),
        graph.checks,
        Tuning.of(graph),
    )
    if any(isinstance(part.work, HostWork) for part in parts):
        layout = _with_less_python(layout, types_of(numbers), backend, stepwise)
    return layout, list(numbers)


def _runs(steps: Sequence[Step]) -> list[list[Step]]:
    """Kernels go together, and each host step alone."""
    groups = itertools.groupby(steps, lambda x: isinstance(x, FusedStep) or x.node)
    return [list(group) for _, group in groups]


def left_to_python(fused: Partition, layout: Layout) -> Iterator[Node]:
    """The host steps, at any depth, that the device has not taken over."""
    for (step, *_), part in zip(_runs(fused.steps), layout.parts, strict=False):
        if isinstance(step, HostStep) and isinstance(part.work, HostWork):
            yield step.node
            for body, plan in zip(fused.bodies[step.node], part.work.bodies, strict=True):
                yield from left_to_python(body.fused, plan.layout)


def _with_less_python(
    layout: Layout, types: Sequence[TensorType], backend: Backend, stepwise: bool
) -> Layout:
    """Let the device run all the parts as one stretch, or else each loop and branch that it can."""

    def joined(
        parts: Sequence[Part], taken: Sequence[int], made: Sequence[int], checks: Sequence[Check]
    ) -> Part | None:
        if (code := backend.join(parts, types, taken, made, checks)) is None:
            return None
        stretch = Stretch(code, *(tuple(types[n] for n in xs) for xs in (taken, made)))
        return Part(stretch, tuple(taken), tuple(made), ())

    def alone(part: Part) -> Part:
        if not isinstance(part.work, HostWork) or not part.work.bodies:
            return part
        if native := joined([part], list(dict.fromkeys(part.taken)), part.made, ()):
            return native._replace(spent=part.spent)
        return part._replace(work=part.work._replace(trips=backend.repeat(part.work)))

    nodes = [part.work.node for part in layout.parts if isinstance(part.work, HostWork)]
    measured = {name for node in nodes if node.op is measure for name in node.attrs["names"]}
    waiting = [check for check in layout.checks if not measured.isdisjoint(check.symbols)]
    border = range(len(layout.inputs)), [number for number, _ in layout.outputs]
    if not stepwise and (whole := joined(layout.parts, *border, waiting)):
        checks = tuple(check for check in layout.checks if check not in waiting)
        return layout._replace(parts=(whole,), checks=checks)
    return layout._replace(parts=tuple(map(alone, layout.parts)))
