"""Fusion from end to end: a graph in, its steps out, with the reason for every boundary."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensorweld.fusion.bodies import Body, fuse_bodies
from tensorweld.fusion.borders import Borders, settle_borders
from tensorweld.fusion.cost import SMALLER, CostModel, Machine
from tensorweld.fusion.grouping import Grouper
from tensorweld.fusion.groups import Group, Selection
from tensorweld.fusion.halos import Chain, find_chains
from tensorweld.fusion.in_place import Heirs
from tensorweld.fusion.inlining import build_stages
from tensorweld.fusion.long_reductions import cut_reduction
from tensorweld.fusion.nests.lowering import as_nest
from tensorweld.fusion.updates import behind_views, writes_between
from tensorweld.ir.element import Accumulate
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import product
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.nest import NestStep
from tensorweld.kernel.stage import FusedStep, HostStep, Kernel, Stage, Step
from tensorweld.kernel.typical import Typical
from tensorweld.ops import control

_ON_HOST = "a host step runs in Python, on whole arrays"
_STEERED = "a loop or a branch takes whole arrays"
_IN_BANDS = "; in a large call it passes through the cache, a band of lines at a time"


class Crossing(NamedTuple):
    """A value that goes through memory from one step to others, by their numbers."""

    tensor: Tensor
    reason: str
    producer: int
    consumers: tuple[int, ...]


class Partition(NamedTuple):
    graph: Graph
    """The graph whose nodes and tensors the steps refer to."""
    steps: tuple[Step, ...]
    layouts: Layouts
    sources: dict[Tensor, Tensor]
    """For each output and operand of a host step, the stored tensor that has the same bytes."""
    owners: dict[Tensor, Tensor]
    """For each result that is written in place, the first tensor in its memory."""
    crossings: tuple[Crossing, ...]
    model: CostModel
    bodies: dict[Node, tuple[Body, ...]]
    """For each host step."""
    chains: tuple[Chain, ...]

    @property
    def kernels(self) -> list[Kernel]:
        """Those of its own steps, without any in their bodies."""
        return [x for step in self.steps if isinstance(step, FusedStep) for x in step.kernels]

    def buffer_of(self, x: Tensor) -> Tensor:
        """The first tensor in the memory of an output, or of a host step's operand or result."""
        source = self.sources.get(x, x)
        return self.owners.get(source, source)

    def homes(self, node: Node) -> dict[int, int]:
        """For the results of a host step that take an operand's memory, that one's position."""
        operands = {self.buffer_of(x): n for n, x in enumerate(node.inputs)}
        results = enumerate(node.outputs)
        return {n: operands[self.owners[x]] for n, x in results if x in self.owners}


def partition(
    graph: Graph,
    machine: Machine,
    fuse: bool = True,
    overwrites: Sequence[int] = (),
    insist: bool = True,
) -> Partition:
    """The last outputs go into the memory of the inputs at the positions in `overwrites`.

    One that cannot be computed there is stored apart, and copied over once all else is done.
    Without `insist`, it stays apart.
    """
    model, late = CostModel(machine, Typical(graph)), set[int]()
    nester = partial(as_nest, model=model, fuse=fuse)
    while True:
        borders = settle_borders(graph, overwrites, late, machine.steers, nester)
        layouts = Layouts(model.typical, borders.pinned)
        grouper = _group(borders, model, layouts, fuse)
        steps = _assemble(grouper, borders, fuse)
        outputs = {borders.sources[x] for x in borders.graph.outputs}
        heirs = Heirs(steps, layouts, model, outputs, borders.sources)
        results = zip(overwrites, borders.overwritten.items(), strict=True)
        failed = {n for n, pair in results if not heirs.overwrite(*pair)}
        if not failed or not insist:
            break
        assert not failed <= late, "a copy at the end is always safe"
        late |= set(overwrites) if late else failed
    crossings = _find_crossings(steps, grouper, borders)
    owners = heirs.owners()
    steps = tuple(_nested(step, borders) for step in heirs.steps())
    whole = {*borders.pinned, *owners, *owners.values()}
    chains = tuple(find_chains(steps, layouts, model, whole, owners) if fuse else ())
    passed = {x for chain in chains for x in chain.passed}
    crossings = tuple(
        x._replace(reason=x.reason + _IN_BANDS * (x.tensor in passed)) for x in crossings
    )
    fused = Partition(
        borders.graph, steps, layouts, borders.sources, owners, crossings, model, {}, chains
    )

    def fuse_body(body: Graph, overwrites: Sequence[int], insist: bool) -> Partition:
        return partition(body, machine, fuse, overwrites, insist)

    for node in (step.node for step in fused.steps if isinstance(step, HostStep)):
        fused.bodies[node] = fuse_bodies(node, fused.homes(node), model, fuse_body)
    return fused


def largest_in_memory(fused: Partition) -> int:
    """The typical elements of the largest value that is stored, or of a row of one that is not."""
    typical, largest = fused.model.typical, 0
    for kernel in fused.kernels:
        rows = max(typical(product(kernel.dims)), 1)
        for x in (stage.tensor for stage in kernel.stages):
            largest = max(largest, typical(x.size) // (1 if x in kernel.stored else rows))
    return largest


def _nested(step: Step, borders: Borders) -> Step:
    if not isinstance(step, HostStep) or not (nest := borders.nests.get(node := step.node)):
        return step
    operands = {home: node.inputs[position] for position, home in nest.operands.items()}
    buffers = {home: borders.sources.get(x, x) for home, x in operands.items()}
    buffers.update(zip(nest.results, node.outputs, strict=True))
    return NestStep((), node.outputs, node=node, nest=nest, buffers=buffers)


def _group(borders: Borders, model: CostModel, layouts: Layouts, fuse: bool) -> Grouper:
    grouper = Grouper(model, layouts, fuse)
    writes = {*borders.late_copies}
    writes.update(x for pair in borders.overwritten.items() for x in writes_between(*pair, model))
    items = build_stages(borders, model, fuse, writes)
    read = {x for item in items if isinstance(item, Stage) for x in item.reads}
    for item in items:
        if isinstance(item, HostStep):
            grouper.add_host(item, [borders.sources.get(x, x) for x in item.inputs])
            continue
        if item.nodes[-1] in writes:
            grouper.anchor_readers(behind_views(item.nodes[-1].inputs[0]))
        region = borders.region_of.get(item.nodes[-1])
        if parts := cut_reduction(item, layouts, model):
            first, item = parts
            layouts.choose(first)
            grouper.add(first, region, not isinstance(first.body, Accumulate), is_leaf=False)
        layouts.choose(item)
        grouper.add(item, region, sealed=False, is_leaf=item.tensor not in read)
    return grouper


def _assemble(grouper: Grouper, borders: Borders, fuse: bool) -> tuple[Step, ...]:
    members: dict[Group, list[Stage]] = defaultdict(list)
    readers: dict[Tensor, set[Group | None]] = defaultdict(set)
    for stage, group in grouper.group_of.items():
        members[group].append(stage)
        for x in stage.reads:
            readers[x].add(group)
    for x in borders.pinned:
        readers[x].add(None)

    # A group that only prepares for one other runs as the start of that one's step.
    leader: dict[Group, Group] = {}
    for group in sorted(members, key=lambda group: -group.position):
        results = [stage.tensor for stage in members[group]]
        others = {x and leader[x] for t in results for x in readers[t] if x is not group}
        only = others.pop() if len(others) == 1 else None
        leaving = [x for x in results if readers[x] - {group}]
        leader[group] = only if only and _prepares(group, only, leaving, fuse) else group

    steps: list[tuple[int, Step]] = list(grouper.hosts)
    teams: dict[Group, list[Group]] = defaultdict(list)
    for group in reversed(leader):
        teams[leader[group]].append(group)
    for main, team in teams.items():
        kernels: list[Kernel] = []
        for group in team:
            stored = [x.tensor for x in members[group] if readers[x.tensor] - {group}]
            kernels.append(_kernel_of(group, members[group], tuple(stored)))
        steps.append((main.position, FusedStep(tuple(kernels), kernels[-1].stored)))
    return tuple(step for _, step in sorted(steps, key=lambda pair: pair[0]))


def _prepares(group: Group, reader: Group, results: list[Tensor], fuse: bool) -> bool:
    if group.is_anchored:
        return False
    if all(x.node is None for x in results):  # The partial results of a long reduction.
        return True
    if group.is_lazy:  # Its result has gaps, which only its reader knows to avoid.
        return True
    is_light = group.only_maps or (
        not group.product and any(x.needed for x in group.outside_readers)
    )
    is_small = group.points * SMALLER <= (reader.elements if reader.product else reader.points)
    return fuse and is_light and is_small and group.region == reader.region


def _kernel_of(group: Group, stages: list[Stage], stored: tuple[Tensor, ...]) -> Kernel:
    everything: Selection = [(dim,) for dim in range(len(group.dims))]
    batch = (group.batch_dims(everything) if group.product else None) or [False] * len(everything)
    group.select(sorted(everything, key=lambda dim: not batch[dim[0]]))
    return Kernel(tuple(stages), group.dims, sum(batch), group.rows, stored)


def _find_crossings(
    steps: tuple[Step, ...], grouper: Grouper, borders: Borders
) -> tuple[Crossing, ...]:
    producer = {x: number for number, step in enumerate(steps) for x in step.outputs}
    consumers: dict[Tensor, dict[int, str]] = defaultdict(dict)
    for number, step in enumerate(steps):
        if isinstance(step, HostStep):
            reason = _STEERED if step.node.op in (control.loop, control.branch) else _ON_HOST
            reads = [(borders.sources.get(x, x), reason) for x in step.inputs]
        else:
            pairs = ((x, stage) for stage in step.stages for x in stage.reads)
            reads = [(pair[0], grouper.reasons.get(pair, _ON_HOST)) for pair in pairs]
        for x, reason in reads:
            if producer.get(x, number) != number and consumers[x].get(number, _ON_HOST) == _ON_HOST:
                consumers[x][number] = reason
    return tuple(
        Crossing(x, "; ".join(dict.fromkeys(reasons.values())), producer[x], tuple(reasons))
        for x, reasons in consumers.items()
    )
