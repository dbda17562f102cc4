"""`can_fuse`: what a compilation would do with some nodes of a graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorweld import pipeline
from tensorweld.errors import InputError
from tensorweld.fusion import estimates
from tensorweld.fusion.partition import Partition, partition
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.options import Options
from tensorweld.passes.runner import Pass


@dataclass(frozen=True)
class FusionAdvice:
    """True if the nodes end up in one kernel."""

    ok: bool
    patterns: tuple[str, ...]
    reason: str
    """Why not. Empty if they fuse."""
    gain: float
    """The estimated speed-up over a kernel for each primitive. 1.0 if they do not fuse."""

    def __bool__(self) -> bool:
        return self.ok


def can_fuse(
    graph: Graph,
    nodes: Iterable[Node],
    *,
    device: str = "cpu",
    exact: bool = False,
    fuse: bool = True,
    passes: Sequence[Pass] = (),
) -> FusionAdvice:
    """Whether compiling with these options puts the nodes in one kernel, as what, or why not."""
    if not isinstance(graph, Graph):
        raise InputError(f"can_fuse takes a tw.Graph, not {type(graph).__name__}.")
    chosen = set(nodes)
    if not chosen or not chosen <= set(graph.nodes):
        raise InputError("can_fuse takes one or more nodes out of this graph's .nodes.")
    options = Options(device=device, exact=exact, fuse=fuse, passes=passes)
    fused = pipeline.fused(pipeline.optimised(_marked(graph, chosen), options), options)
    marks = {_mark(node) for node in chosen}
    inside = [x for x in fused.graph.nodes if not marks.isdisjoint(x.provenance.marks)]
    if any(node.op.kind is Kind.HOST for node in inside):
        return _refusal("a host step runs in Python, on whole arrays")
    if between := _node_between(fused.graph, set(inside)):
        return _refusal(
            f"{between.op.name} at {between.origin} reads one of these nodes and feeds another, "
            "so fusing them without it would close a cycle"
        )
    holders = _holders(fused, marks)
    if holders and not set.intersection(*holders):
        return _refusal(_why_apart(fused, set.union(*holders)))
    return FusionAdvice(True, tuple(name_patterns(inside)), "", _gain(fused, inside))


def _holders(fused: Partition, marks: set[str]) -> list[set[int]]:
    """For each part of the marked nodes' work, the steps that do it."""
    steps_of: dict[Node, set[int]] = defaultdict(set)
    for number, step in enumerate(fused.steps):
        for node in step.nodes:
            steps_of[node].add(number)
    stored = {x.node for step in fused.steps for x in step.outputs}
    work = [x for x in steps_of if x.op.kind is not Kind.VIEW or x in stored]
    # A pass may leave a view beside a node's work, for readers to look through. That is no part.
    only_views = marks.difference(*(x.provenance.marks for x in work))
    found = [steps_of[x] for x in work if not marks.isdisjoint(x.provenance.marks)]
    return found + [steps_of[x] for x in steps_of if not only_views.isdisjoint(x.provenance.marks)]


def _refusal(reason: str) -> FusionAdvice:
    return FusionAdvice(False, (), reason, 1.0)


def _node_between(graph: Graph, chosen: set[Node]) -> Node | None:
    """A node that is left out, yet lies on a path from one chosen node to another."""
    after: set[Node | None] = set()
    for node in graph.nodes:
        sources = [x.node for x in node.inputs]
        if node in chosen:
            if between := next((x for x in sources if x in after and x), None):
                return between
        elif any(x in after or x in chosen for x in sources):
            after.add(node)
    return None


def _mark(node: Node) -> str:
    return f"asked about {node.serial}"


def _marked(graph: Graph, chosen: set[Node]) -> Graph:
    """A copy in which whatever comes of a chosen node, a region's body too, carries its mark."""
    originals = iter(graph.nodes)

    def remake(node: Node, mark: str) -> tuple[Tensor, ...]:
        attrs = dict(node.attrs)
        if node.op.kind is Kind.REGION:
            attrs["body"] = attrs["body"].rewrite(lambda inner: remake(inner, mark))
        with stamping(mark=mark):
            return node.op.apply(*node.inputs, **attrs)

    def rule(node: Node) -> tuple[Tensor, ...] | None:
        original = next(originals)
        return remake(node, _mark(original)) if original in chosen else None

    return graph.rewrite(rule)


def _why_apart(fused: Partition, steps: set[int]) -> str:
    for crossing in fused.crossings:
        if crossing.producer in steps and not steps.isdisjoint(crossing.consumers):
            node = crossing.tensor.node
            what = f"{node.op.name} at {node.origin}" if node else "a value"
            return f"the result of {what} goes to memory: {crossing.reason}"
    return "they are not connected, and share no rows that one loop could walk"


def _gain(fused: Partition, nodes: list[Node]) -> float:
    """Both ways are costed on the nodes alone, with what they read as inputs."""
    graph, (machine, typical) = fused.graph, fused.model
    new: dict[Tensor, Tensor] = {}
    inputs: list[Tensor] = []
    for node in nodes:
        for x in node.inputs:
            if x not in new and x.value is None:
                inputs.append(new.setdefault(x, Tensor(x.type)))
        new[node.output] = node.with_inputs([new.get(x, x) for x in node.inputs]).output
    inside = set(nodes)
    results = [x.output for x in nodes]
    needed = [x for x in results if x in graph.outputs or not inside.issuperset(graph.readers[x])]
    part = Graph(inputs, [new[x] for x in needed], typical=typical.symbols)

    def seconds(fuse: bool) -> float:
        result = partition(part, machine, fuse)
        return estimates.seconds(result.steps, result.model)

    return seconds(fuse=False) / seconds(fuse=True) if needed else 1.0
