"""What a graph fixes before fusion starts: its regions, and the buffers that others must read."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.kernel.nest import Nest
from tensorweld.ops import control, maps, views

_SKIP_NOTHING = ("reshape", "transpose", "broadcast", "concat", "check")
Nester: TypeAlias = Callable[[Node], tuple[Node, Nest] | None]
"""For a node that is to run as a nest, gives an equal node and that nest."""


class Borders(NamedTuple):
    graph: Graph
    """The graph with its regions opened, and copies where a buffer could not serve twice."""
    region_of: dict[Node, int]
    """For nodes that were in a region, its number. They fuse with each other and nothing else."""
    pinned: dict[Tensor, tuple[int, ...]]
    """Tensors that must be stored, and in this order of axes."""
    sources: dict[Tensor, Tensor]
    """For each output and operand of a host step, the tensor whose buffer it is."""
    overwritten: dict[Tensor, Tensor]
    """For some inputs, the stored tensor that is their new value."""
    late_copies: list[Node]
    nests: dict[Node, Nest]


def settle_borders(
    graph: Graph, overwrites: Sequence[int], late: Collection[int], steers: bool, as_nest: Nester
) -> Borders:
    """Of the inputs to overwrite, those that are `late` get their values by a last copy.

    Where the machine `steers`, the results of loops and branches are buffers like any other.
    """
    region_of: dict[Node, int] = {}
    pinned: dict[Tensor, tuple[int, ...]] = {}
    sources: dict[Tensor, Tensor] = {}
    nests: dict[Node, Nest] = {}
    numbers = itertools.count(1)

    def pin(x: Tensor, taken: Collection[Tensor] | None) -> Tensor:
        """`taken` is given for outputs, which each need a buffer that a kernel writes."""
        source, order = _behind_views(x)
        computed = source.node is not None and source.node.op.kind is not Kind.HOST
        if taken is None and not computed and source is x:
            return x
        computed |= steers and source is x and x.op in (control.loop, control.branch)
        if not computed or (source in pinned and x not in sources) or x in (taken or ()):
            with stamping(x.node.origin if x.node else ""):
                x = source = maps.copy(x)
            order = tuple(range(x.rank))
        pinned[source], sources[x] = order, source
        return x

    def open_region(node: Node, number: int) -> list[Tensor]:
        def adopt(inner: Node) -> list[Tensor] | None:
            region_of[inner] = number
            return open_region(inner, number) if inner.op.kind is Kind.REGION else settle(inner)

        body: Graph = node.attrs["body"]
        new = body.replay(node.inputs, adopt)
        return [new.get(x, x) for x in body.outputs]

    def settle(node: Node) -> list[Tensor] | None:
        if node.op.kind is Kind.REGION:
            return open_region(node, next(numbers))
        if node.op.kind is not Kind.HOST:
            return None
        node, nest = as_nest(node) or (node, None)
        read = {node.inputs[n] for n in nest.operands} if nest else node.inputs
        stored = {x: pin(x, None) for x in node.inputs if x in read}
        node = node.with_inputs([stored.get(x, x) for x in node.inputs])
        nests.update({node: nest} if nest else {})
        return list(node.outputs)

    if any(node.op.kind in (Kind.REGION, Kind.HOST) for node in graph.nodes):
        graph = graph.rewrite(settle)
    outputs: dict[Tensor, None] = {}
    for x in graph.outputs:
        outputs[pin(x, outputs)] = None
    results, overwritten, late_copies = list(outputs), {}, list[Node]()
    for n, position in enumerate(overwrites, len(results) - len(overwrites)):
        x = graph.inputs[position]
        if position in late:
            with stamping(getattr(results[n].node, "origin", "")):
                results[n] = pin(views.place(x, results[n], [0] * x.rank, [1] * x.rank), ())
            late_copies += filter(None, [results[n].node])
        overwritten[x] = sources[results[n]]
    graph = graph.with_outputs(results)
    for x in failing_unseen(graph):
        pinned.setdefault(x, tuple(range(x.rank)))
    return Borders(graph, region_of, pinned, sources, overwritten, late_copies, nests)


def failing_unseen(graph: Graph) -> list[Tensor]:
    """What must be stored, or else an element that fails the call might be skipped."""
    may_fail = [x for x in graph.size_sources if x.op and x.op.kind is not Kind.HOST]
    computed = _computed_in_full(graph) if may_fail else set()
    return [x for x in may_fail if x not in computed]


def _computed_in_full(graph: Graph) -> set[Tensor]:
    """Tensors of which fusion will skip no element, whether it stores them or not."""
    full, needed = set(graph.outputs), set(nodes_behind(graph.outputs))
    for node in reversed(graph.nodes):
        if node in needed and node.op.kind not in (Kind.MAP, Kind.VIEW, Kind.GATHER):
            full.update(node.inputs)
        elif not full.isdisjoint(node.outputs):
            if node.op.kind is Kind.MAP or node.op.name in _SKIP_NOTHING:
                full.update(node.inputs)
            elif node.op.kind is Kind.GATHER:
                full.update(node.inputs[1:])
    return full


def _behind_views(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor, and an order of its axes in memory, that has the same bytes as row-major `x`."""
    while x.node and x.node.op.name == "reshape":
        x = x.node.inputs[0]
    if x.node and x.node.op.name == "transpose":
        return x.node.inputs[0], x.node.attrs["order"]
    return x, tuple(range(x.rank))
