"""Fills in a report from the fuser's steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import zip_longest

from tensorweld.fusion.estimates import bytes_moved, bytes_saved, flops
from tensorweld.fusion.partition import Partition
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Size, evaluate, symbols_of
from tensorweld.kernel.nest import NestStep
from tensorweld.kernel.nest_printer import format_nest
from tensorweld.kernel.printer import format_step
from tensorweld.kernel.stage import FusedStep, Step
from tensorweld.ops.bodies import why_sequential
from tensorweld.report.fusion_report import FusionReport
from tensorweld.report.nests import with_nest
from tensorweld.report.records import Boundary, KernelReport, ValueRef


def compose_report(
    fused: Partition,
    nodes_before: int,
    known_sizes: Mapping[str, int],
    machine_code: Callable[[Partition, FusedStep, str], str],
    in_python: Collection[Node],
    seconds: Sequence[float] | None = None,
) -> FusionReport:
    """`machine_code` gives a step's code in a back end's own forms."""
    graph, typical = fused.graph, fused.model.typical
    tensors = [*graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
    symbols = symbols_of(*(size for x in tensors for size in x.shape))
    sizes = {name: known_sizes.get(name, typical.of_symbol(name)) for name in symbols}
    named = {x: ValueRef(x.name, str(x.type)) for x in graph.inputs if x.name}
    for name, x in zip(graph.output_names, graph.outputs, strict=True):
        named[fused.sources[x]] = ValueRef(name, str(x.type))
    numbers: dict[Tensor, int] = {}

    def value_of(size: Size) -> int:
        own = {name: sizes.get(name, typical.of_symbol(name)) for name in symbols_of(size)}
        return max(evaluate(size, own), 0)

    def refer(x: Tensor) -> ValueRef:
        x = fused.sources.get(x, x)
        return named.get(x) or ValueRef(f"%{numbers.setdefault(x, len(numbers))}", str(x.type))

    def render(within: Partition, step: Step, form: str) -> str:
        if not isinstance(step, FusedStep):
            runner = "in Python" if step.node in in_python else "between kernels"
            inner = (render(*x, form) for x in _steps_inside(within, step))
            return "\n".join([f"# {_name_of(step.node)} runs {runner}", *inner])
        if form != "loops":
            return machine_code(within, step, form)
        return format_nest(step.nest) if isinstance(step, NestStep) else format_step(step)

    def describe(within: Partition, step: Step, seconds: float | None = None) -> KernelReport:
        inputs, outputs = (step.inputs, step.outputs) if within is fused else ((), ())
        kernel = KernelReport(
            patterns=tuple(name_patterns(step.nodes)),
            origins=_origins(step.nodes),
            ops=tuple(map(_name_of, step.nodes)),
            flops=flops(step, value_of),
            bytes_moved=bytes_moved(step, value_of),
            on_host=not isinstance(step, FusedStep) and step.node in in_python,
            inputs=tuple(refer(x) for x in inputs if x.value is None),
            outputs=tuple(map(refer, outputs)),
            seconds=seconds,
            _render=partial(render, within, step),
            inside=tuple(describe(*x) for x in _steps_inside(within, step)),
            sequential="" if isinstance(step, FusedStep) else why_sequential(step.node),
        )
        return with_nest(kernel, step.nest, value_of) if isinstance(step, NestStep) else kernel

    kernels = tuple(describe(fused, *x) for x in zip_longest(fused.steps, seconds or ()))
    boundaries = tuple(
        Boundary(refer(x), reason, _origins([x.node] if x.node else []), producer, consumers)
        for x, reason, producer, consumers in fused.crossings
    )
    saved = sum(bytes_saved(step, value_of) for step in fused.steps)
    return FusionReport(kernels, boundaries, nodes_before, saved, sizes)


def _steps_inside(fused: Partition, step: Step) -> list[tuple[Partition, Step]]:
    bodies = () if isinstance(step, FusedStep) else fused.bodies[step.node]
    return [(body.fused, inner) for body in bodies for inner in body.fused.steps]


def _name_of(node: Node) -> str:
    return str(node.attrs["function"]) if node.op.name == "library" else node.op.name


def _origins(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple({node.origin: None for node in nodes if node.origin})
