"""`can_fuse`: the fuser's own answer about some nodes of a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tensorweld.errors import InputError
from tensorweld.fusion import estimates
from tensorweld.fusion.cost import CPU
from tensorweld.fusion.custom_ops import inline_fragments
from tensorweld.fusion.partition import Partition, partition
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.kernel.typical import Typical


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


def can_fuse(graph: Graph, nodes: Iterable[Node]) -> FusionAdvice:
    """Whether the fuser puts these nodes of the graph in one kernel, as what, and if not, why."""
    if not isinstance(graph, Graph):
        raise InputError(f"can_fuse takes a tw.Graph, not {type(graph).__name__}.")
    chosen = set(nodes)
    if not chosen or not chosen <= set(graph.nodes):
        raise InputError("can_fuse takes one or more nodes out of this graph's .nodes.")
    if between := _node_between(graph, chosen):
        return _refusal(
            f"{between.op.name} at {between.origin} reads one of these nodes and feeds another, "
            "so fusing them without it would close a cycle"
        )
    fused = partition(inline_fragments(_marked(graph, chosen)), CPU)
    marks = {_mark(node) for node in chosen}
    holders: dict[str, set[int]] = defaultdict(set)
    for number, step in enumerate(fused.steps):
        for mark in (mark for node in step.nodes for mark in node.provenance.marks & marks):
            holders[mark].add(number)
    spread = list(holders.values())
    if any(node.op.kind is Kind.HOST for node in chosen):
        return _refusal("a host step runs in Python, on whole arrays")
    if spread and not set.intersection(*spread):
        return _refusal(_why_apart(fused, set.union(*spread)))
    inside = [x for x in fused.graph.nodes if not x.provenance.marks.isdisjoint(marks)]
    return FusionAdvice(True, tuple(name_patterns(inside)), "", _gain(fused.graph, inside))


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


def _gain(graph: Graph, nodes: list[Node]) -> float:
    """Both ways are costed on the nodes alone, with what they read as inputs."""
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
    part = Graph(inputs, [new[x] for x in needed], typical=Typical(graph).symbols)

    def seconds(fuse: bool) -> float:
        result = partition(part, CPU, fuse)
        return estimates.seconds(result.steps, result.model)

    return seconds(fuse=False) / seconds(fuse=True) if needed else 1.0
