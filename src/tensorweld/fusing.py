"""Fusion's result as a graph: a region for each kernel."""

from collections.abc import Sequence

from tensorweld import pipeline
from tensorweld.errors import InputError
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.kernel.nest import NestStep
from tensorweld.kernel.stage import HostStep
from tensorweld.ops.regions import enclose, region
from tensorweld.options import Options
from tensorweld.passes.complex_pairs import with_borders_of
from tensorweld.passes.runner import Pass


def fuse(
    graph: Graph, *, device: str = "cpu", exact: bool = False, passes: Sequence[Pass] = ()
) -> Graph:
    """The graph as a compilation with these options sees it, with each kernel as one region."""
    if not isinstance(graph, Graph):
        raise InputError(f"fuse takes a tw.Graph, not {type(graph).__name__}.")
    options = Options(device=device, exact=exact, passes=passes)
    source, graph = graph, pipeline.optimised(graph, options)
    fused = pipeline.fused(graph, options)
    new: dict[Tensor, Tensor] = {x: x for x in graph.inputs}

    def copy(node: Node) -> None:
        inputs = [new.get(x, x) for x in node.inputs]
        new.update(zip(node.outputs, node.with_inputs(inputs).outputs, strict=True))

    named = {source: x for x, source in fused.sources.items()}
    for step in fused.steps:
        if isinstance(step, HostStep | NestStep):
            copy(step.node)
            continue
        if not step.results:
            continue
        # An output that is a view of a result comes out of the region too, since it is no copy.
        results = [*step.results, *(named[x] for x in step.results if named.get(x, x) is not x)]
        nodes = nodes_behind(results, stop=new)
        operands = list({x: None for node in nodes for x in node.inputs if x in new})
        inner = {x: Tensor(x.type) for x in operands}
        for node in nodes:
            inner[node.output] = node.with_inputs([inner.get(x, x) for x in node.inputs]).output
        body = Graph([inner[x] for x in operands], [inner[x] for x in results])
        with stamping(step.nodes[-1].origin, made_by="fuse"):
            name = "+".join(name_patterns(step.nodes)) or step.nodes[-1].op.name
            outputs = enclose(region, [new[x] for x in operands], body, name=name)
        new.update(zip(results, outputs, strict=True))
    result = Graph(
        graph.inputs,
        dict(zip(graph.output_names, (new[x] for x in fused.graph.outputs), strict=True)),
        checks=graph.checks,
        size_sources=[new[x] for x in fused.graph.size_sources],
        typical=graph.typical,
    )
    return with_borders_of(source, result)
