"""The first half of fusion: which values are stages, and which are computed where they are read.

The walk goes from the outputs back, so that each node is judged knowing every index at which it
is wanted, and by whom.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tensorweld.fusion.arms import lazy_arms, lower_lazily
from tensorweld.fusion.borders import Borders
from tensorweld.fusion.cost import GATHER_COST, MOST_PACKING_COST, TABLE_READS, CostModel
from tensorweld.fusion.fragments import fusion_role
from tensorweld.fusion.updates import deadlines, is_small_write, lower_update
from tensorweld.ir.element import (
    Axis,
    Body,
    Contract,
    Expr,
    Guard,
    Index,
    Literal,
    Load,
    Lookup,
    Reduce,
    Scatter,
    Sort,
    axes_over,
    extents,
    positions,
)
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, product
from tensorweld.kernel.stage import HostStep, Stage
from tensorweld.kernel.traverse import Rebuilder, expressions_of, loads_in
from tensorweld.ops.mixing import mix

# A stage stays small enough for recursion, and for LLVM, whose time is not linear.
_DEEPEST, _MOST_NODES, _MOST_BRANCHES = 48, 400, 48
_MOST_GUARDS = 3
"""Around a value that is wanted in several places. Their arms share no code, so it multiplies."""
_MOST_NESTING = 2
"""Of quotients in an index. Each reshape of a transpose adds one, and triples its length."""
_MOST_RECOMPUTED_NODES = 8
_INLINABLE = (Kind.MAP, Kind.VIEW, Kind.GATHER)


class _Use(Enum):
    MAP = auto()
    COPY = auto()
    """By a stage that only moves it."""
    LOOP = auto()
    """Inside a reduction, scan, sort or scatter."""
    LEFT = auto()
    RIGHT = auto()


_USES = {Kind.MAP: _Use.MAP, Kind.VIEW: _Use.COPY, Kind.GATHER: _Use.COPY}


@dataclass
class _Demand:
    use: _Use
    evaluations: float
    depth: int
    guards: int = 0
    """How many views on the way here choose among their operands."""


class _Chain(NamedTuple):
    """What computing a value in place would take, back to values that are likely to be stored."""

    nodes: int
    cost: int
    bytes_read: int
    follows_product: bool


def build_stages(
    borders: Borders, model: CostModel, fuse: bool, writes: Collection[Node]
) -> list[Stage | HostStep]:
    """The graph as stages and host calls, in order. Without `fuse`, only views are inlined.

    `writes` are to run in the memory of their bases.
    """
    return _Inliner(borders, model, fuse, writes).run()


class _Inliner:
    def __init__(
        self, borders: Borders, model: CostModel, fuse: bool, writes: Collection[Node]
    ) -> None:
        self.borders, self.model, self.fuse = borders, model, fuse
        self.typical = model.typical
        self.arms = lazy_arms(borders) if model.machine.skips_rows else {}
        self.writes, self.deadlines = set(writes), deadlines(borders.graph, writes)
        self.chains = self.estimate_chains()
        self.demands: dict[Tensor, dict[tuple[Node, Index], _Demand]] = defaultdict(dict)
        self.inlined: dict[tuple[Tensor, Index], Expr] = {}
        self.members: dict[Node, dict[Node, None]] = {}
        self.sizes: Counter[Node] = Counter()
        self.branches: Counter[Node] = Counter()

    def estimate_chains(self) -> dict[Tensor, _Chain]:
        graph = self.borders.graph
        chains: dict[Tensor, _Chain] = {}
        # An epilogue ends at a value that a reduction reads, since that has to be kept anyway.
        reduced: set[Tensor] = set()
        for node in reversed(graph.nodes):
            is_sum = node.op.kind is Kind.REDUCE and node.op is not mix
            is_read_through = node.op.kind is Kind.VIEW or _is_slight(node, graph)
            if is_sum or (is_read_through and node.output in reduced):
                reduced.update(node.inputs)
        for node in graph.nodes:
            if node.op.kind not in _INLINABLE:
                continue
            nodes, cost, follows = int(node.op.kind is not Kind.VIEW), node.op.cost, False
            elements, bytes_read = self.typical(node.output.size), 0
            for x in dict.fromkeys(node.inputs):
                chain, as_large = chains.get(x), self.typical(x.size) >= elements
                if as_large and node.op.kind is not Kind.GATHER and x not in reduced:
                    is_product = x.op is not None and (x.op.kind is Kind.CONTRACT or x.op is mix)
                    follows |= chain.follows_product if chain else is_product
                # What a map stretches is judged on its own, and stored if it is worth it.
                stretched = node.op.kind is Kind.MAP and not as_large
                if chain and not stretched and (len(graph.readers[x]) == 1 or chain.nodes < 3):
                    nodes, cost = nodes + chain.nodes, cost + chain.cost
                    bytes_read += chain.bytes_read
                else:
                    bytes_read += min(self.typical(x.size), elements) * x.dtype.itemsize
            chains[node.output] = _Chain(nodes, cost, bytes_read, follows)
        return chains

    def run(self) -> list[Stage | HostStep]:
        bodies: dict[Node, Body] = {}
        stored = {*self.borders.pinned, *(choice.inputs[0] for choice in self.arms.values())}
        for node in reversed(self.borders.graph.nodes):
            if node.op.kind is Kind.HOST:
                continue
            demands = self.demands.pop(node.output, {})
            if (
                node.output in stored
                or node in self.writes
                or (demands and self.is_stage(node, demands))
            ):
                bodies[node] = self.start_stage(node)
            else:
                for (root, index), demand in demands.items():
                    self.inline(node, root, index, demand)
        rebuilder = Rebuilder(expand=self.expand)
        result: list[Stage | HostStep] = []
        for node in self.borders.graph.nodes:
            if node.op.kind is Kind.HOST:
                result.append(HostStep(node))
            elif node in bodies:
                axes, nodes = axes_over(node.output.shape, "i"), tuple(reversed(self.members[node]))
                result.append(Stage(node.output, axes, rebuilder.body(bodies[node]), nodes))
        return result

    def is_stage(self, node: Node, demands: dict[tuple[Node, Index], _Demand]) -> bool:
        if node.op.kind not in _INLINABLE or fusion_role(node.op) is None:
            return True
        if node in self.deadlines and any(
            self.deadlines[node] < root.serial for root, _ in demands
        ):
            return True
        if self.overfills_a_stage(node, demands):
            return True
        elements = self.typical(node.output.size)
        evaluations = sum(demand.evaluations for demand in demands.values())
        if node.op.kind is Kind.VIEW and len(node.inputs) < 2:
            return self.is_table(node, elements, evaluations)
        region_of = self.borders.region_of
        if not self.fuse or any(region_of.get(root) != region_of.get(node) for root, _ in demands):
            return True
        chain, uses = self.chains[node.output], {demand.use for demand in demands.values()}
        if chain.nodes == 0 and _Use.LEFT not in uses and _Use.RIGHT not in uses:
            return len(demands) > _MOST_RECOMPUTED_NODES * 2
        # A product reads its left side many times, and its own result is best finished at once.
        if node.op.kind is not Kind.VIEW:
            if _Use.LEFT in uses or (_Use.RIGHT in uses and chain.cost > MOST_PACKING_COST):
                return True
            if chain.follows_product and (len(demands) > 1 or uses != {_Use.MAP}):
                return True
        # Where gathers want only part of a value, a few copies of its code save computing the rest.
        sampled = evaluations < elements and len(demands) * chain.nodes <= _MOST_NODES // 2
        if len(demands) > 1 and max(chain.nodes, len(demands) // 2) > _MOST_RECOMPUTED_NODES:
            return not sampled
        if node.output.size == 1:  # Back ends move it out of every loop.
            return False
        # A reader that wants neighbours too, as a stencil does, cannot take it a tile at a time.
        shifted = len(demands) > len({root for root, _ in demands})
        return not self.model.recomputing_pays(
            elements, node.output.dtype.itemsize, evaluations, chain.cost, chain.bytes_read, shifted
        )

    def is_table(self, view: Node, elements: int, evaluations: float) -> bool:
        """Is a small view, such as a value for each group's channels, worth laying out in full?"""
        if not self.fuse or not view.inputs or evaluations < TABLE_READS * elements:
            return False
        element = self.lower(view, positions(axes_over(view.output.shape, "i")))
        if not isinstance(element, Load) or not _nesting(element.index):
            return False
        itemsize = view.output.dtype.itemsize
        return not self.model.recomputing_pays(elements, itemsize, evaluations, GATHER_COST, 0)

    def overfills_a_stage(self, node: Node, demands: dict[tuple[Node, Index], _Demand]) -> bool:
        copies = Counter(root for root, _ in demands)
        for (root, index), demand in demands.items():
            if node.inputs and (demand.depth > _DEEPEST or _nesting(index) > _MOST_NESTING):
                return True
            if node.op.kind is not Kind.VIEW and self.sizes[root] > _MOST_NODES:
                return True
            added = copies[root] * _branches(node)
            if added and copies[root] > 1 and demand.guards >= _MOST_GUARDS:
                return True
            if added and self.branches[root] + added > _MOST_BRANCHES:
                return True
        return False

    def start_stage(self, node: Node) -> Body:
        index = positions(axes_over(node.output.shape, "i"))
        if node.op.name == "place" and (node in self.writes or is_small_write(node, self.model)):
            body: Body = lower_update(node, index)
            if (before := node.inputs[0].node) and is_small_write(before, self.model):
                self.writes.add(before)
        else:
            body = self.lower(node, index)
        self.members[node] = {node: None}
        self.branches[node] = _branches(node)
        elements = self.typical(node.output.size)
        match body:
            case Contract():
                columns = max(self.typical(node.output.shape[body.column]), 1)
                depth = self.typical(product(extents(body.over)))
                self.want(node, node, body.left, _Demand(_Use.LEFT, elements // columns * depth, 0))
                self.want(node, node, body.right, _Demand(_Use.RIGHT, columns * depth, 0))
            case Scatter():
                updates = _Demand(_Use.LOOP, self.typical(product(extents(body.over))), 0)
                self.want(node, node, body.base, _Demand(_Use.LOOP, elements, 0))
                self.want(node, node, body.value, updates)
                for load in loads_in(body.target, *filter(None, [body.kept]))[1:]:
                    self.want(node, node, load, updates)
            case _:
                if isinstance(body, Sort) and body.over:
                    elements = self.typical(node.inputs[0].size)
                if isinstance(body, Reduce):
                    elements *= self.typical(product(extents(body.over)))
                use = _USES.get(node.op.kind, _Use.LOOP)
                for expr in expressions_of(body):
                    self.want(node, node, expr, _Demand(use, elements, 0))
        return body

    def inline(self, node: Node, root: Node, index: Index, demand: _Demand) -> None:
        if (node.output, index) not in self.inlined:
            element = self.lower(node, index)
            assert isinstance(element, Expr)
            self.inlined[node.output, index] = element
        self.members[root][node] = None
        self.sizes[root] += 1
        self.branches[root] += _branches(node)
        self.want(root, node, self.inlined[node.output, index], demand)

    def want(self, root: Node, node: Node, expr: Expr, demand: _Demand) -> None:
        """Pass a demand on to the operands that `expr`, an element of `node`, loads."""
        for load in loads_in(expr):
            if load.tensor.node is None or load.tensor not in node.inputs:
                continue
            evaluations = demand.evaluations
            if isinstance(expr, Guard) and node.op.kind is Kind.VIEW:  # One part of the result.
                part, whole = self.typical(load.tensor.size), self.typical(node.output.size)
                evaluations *= min(part / max(whole, 1), 1)
            wanted = _Demand(
                demand.use, evaluations, demand.depth + 1, demand.guards + bool(_branches(node))
            )
            known = self.demands[load.tensor].setdefault((root, load.index), wanted)
            known.depth = max(known.depth, wanted.depth)
            known.guards = max(known.guards, wanted.guards)

    def lower(self, node: Node, index: Index) -> Body:
        assert node.op.lower, f"{node.op.name} has no lowering"
        return lower_lazily(
            node, index, node.op.lower(index, *node.inputs, **node.attrs), self.arms
        )

    def expand(self, load: Load) -> Expr | None:
        if (number := load.tensor.scalar) is not None and all(i == 0 for i in load.index):
            return Literal(number, load.dtype)
        return self.inlined.get((load.tensor, load.index))


def _is_slight(node: Node, graph: Graph) -> bool:
    """Is it one instruction on one tensor, such as a square, that a lone reader can do itself?"""
    if node.op.kind is not Kind.MAP or node.op.cost > 1 or len(graph.readers[node.output]) > 1:
        return False
    return len({x for x in node.inputs if x.scalar is None}) == 1


def _branches(node: Node) -> int:
    """A view of several tensors chooses among them."""
    return max(len(node.inputs) - 1, 0) if node.op.kind is Kind.VIEW else 0


def _nesting(sizes: Iterable[Size]) -> int:
    """How deep the quotients of loop variables lie inside each other."""
    depths: dict[Atom, int] = {}
    for atom in sorted({a for size in sizes for a in atoms_of(size)}, key=lambda a: len(a.key)):
        inner = [depths[a] for size in atom.operands for a in atoms_of(size) if a in depths]
        if inner or isinstance(atom, Axis | Lookup):
            depths[atom] = max(inner, default=-1) + 1
    return max(depths.values(), default=0)
