"""Local rules that give reads and writes one form, and take what a write stored from the write."""

from collections.abc import Callable

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, Rule
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ops import indexing, maps, views
from tensorweld.ops.bodies import Scope, size_of, with_checks
from tensorweld.passes.algebra import simplified
from tensorweld.passes.folding import folded
from tensorweld.passes.loops.facts import Facts, Part
from tensorweld.passes.sharing import share_subexpressions
from tensorweld.passes.write_backs import shortened

_MOST_ROUNDS = 4
_MOST_WRITES_PASSED = 16


def rewritten(graph: Graph, rule: Callable[[Node, Scope], Tensor | list[Tensor] | None]) -> Graph:
    """As `Graph.rewrite`, but the rule says which checks and size sources it adds."""
    scope = Scope()
    outputs = scope.run(graph, graph.inputs, lambda node: rule(node, scope))
    return assembled(graph, outputs, scope)


def assembled(graph: Graph, outputs: list[Tensor], scope: Scope) -> Graph:
    named = dict(zip(graph.output_names, outputs, strict=True))
    result = Graph(graph.inputs, named, size_sources=scope.sources, typical=graph.typical)
    return with_checks(result, scope.checks)


def tidied(graph: Graph, facts: Facts) -> Graph:
    for _ in range(_MOST_ROUNDS):
        graph = share_subexpressions(graph)
        rules = _Rules(graph, facts)
        graph = rewritten(graph, rules.rewrite)
        if not rules.changed:
            break
    return graph


def bare(x: Tensor) -> Tensor:
    """The tensor behind any reshapes."""
    while x.node and x.node.op.name == "reshape":
        x = x.node.inputs[0]
    return x


def made_by(x: Tensor, *names: str) -> Node | None:
    return x.node if x.node and x.node.op.name in names else None


def long_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size != 1]


def only_adds_units(node: Node) -> bool:
    """Is it a view that does no more than add and drop axes of size 1?"""
    if node.op.name not in ("reshape", "broadcast"):
        return False
    before, after = ([n for n in x.shape if n != 1] for x in (node.inputs[0], node.output))
    return before == after


class _Rules:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self.facts, self.graph, self.changed = facts, graph, False
        self.originals = iter(graph.nodes)
        self.read_once: set[Tensor] = set()
        self.rules: dict[str, Rule] = {
            "slice": self.slice,
            "place": self.place,
            "scatter": _combining,
            "where": _nested_where,
            "less": self.comparison,
            "less_equal": self.comparison,
            "check": lambda node: node.inputs[0] if node.inputs[1].scalar else None,
        }

    def rewrite(self, node: Node, scope: Scope) -> Tensor | None:
        original = next(self.originals)
        if len(node.outputs) != 1:
            return None
        result = self.simpler(node)
        if result is None:
            if len(self.graph.readers[original.output]) == 1:
                self.read_once.add(node.output)
        else:
            self.changed = True
        return result

    def simpler(self, node: Node) -> Tensor | None:
        rule = self.rules.get(node.op.name)
        # Weights are left for the passes that pack them.
        fold = folded if node.output.size == 1 else None
        for attempt in (fold, simplified, shortened, rule):
            if attempt and isinstance(result := attempt(node), Tensor):
                return self.settled(result, node)
        return None

    def settled(self, x: Tensor, replaced: Node) -> Tensor:
        is_new = x.node and x.node.serial > replaced.serial
        result = self.simpler(x.node) if x.node and is_new else None
        return x if result is None else result

    def slice(self, node: Node) -> Tensor | None:
        [x], part = node.inputs, Part.of(node)
        if not (source := x.node):
            return None
        if source.op.name == "slice":
            outer = Part.of(source)
            starts = (a + step * b for a, step, b in zip(*outer[:2], part.starts, strict=True))
            steps = (a * b for a, b in zip(outer.steps, part.steps, strict=True))
            return views.strided_slice(source.inputs[0], starts, steps, part.counts)
        if source.op.name == "transpose":
            order = source.attrs["order"]
            back = views.inverse_order(order)
            moved = Part._make(tuple(each[axis] for axis in back) for each in part)
            return views.transpose(self.settled(moved.read(source.inputs[0]), node), order)
        if source.op.name == "reshape" and only_adds_units(source):
            if any(count != 1 for n, count in enumerate(part.counts) if x.shape[n] == 1):
                return None
            [base] = source.inputs
            axes = dict(zip(long_axes(base), long_axes(x), strict=True))
            moved = Part._make(
                tuple(each[axes[n]] if n in axes else unit for n in range(base.rank))
                for each, unit in zip(part, (0, 1, 1), strict=True)
            )
            return views.reshape(self.settled(moved.read(base), node), part.counts)
        # A read that misses every write stays with the newest value, which is the one in memory.
        for _ in range(_MOST_WRITES_PASSED):
            if not (write := made_by(x, "place")):
                break
            if (inside := self.facts.within(part, Part.of(write))) is not None:
                # An array that is read in part would have to be kept, and then copied into place.
                value = write.inputs[1]
                is_whole = inside.counts == value.shape
                is_free = value.value is not None or made_by(bare(value), "broadcast")
                return inside.read(value) if is_whole or is_free else None
            if not self.facts.apart(part, Part.of(write)):
                break
            x = write.inputs[0]
        return None

    def place(self, node: Node) -> Tensor | None:
        (base, value), part = node.inputs, Part.of(node)
        if (read := made_by(value, "slice")) and (read.inputs[0], Part.of(read)) == (base, part):
            return base
        earlier = made_by(base, "place")
        is_unread = base in self.read_once and base not in self.graph.outputs
        if earlier and is_unread and self.facts.within(Part.of(earlier), part) is not None:
            return part.write(earlier.inputs[0], value)
        return None

    def comparison(self, node: Node) -> Tensor | None:
        left, right = map(size_of, node.inputs)
        if left is None or right is None:
            return None
        margin = right - left - (node.op is maps.less)
        if self.facts.holds(margin):
            return constant(True)
        return constant(False) if self.facts.holds(-1 - margin) else None


def _nested_where(node: Node) -> Tensor | None:
    condition, x, y = node.inputs
    if negation := made_by(condition, "not"):
        return maps.where(negation.inputs[0], y, x)
    arms = [x, y]
    for side, arm in enumerate(arms):
        inner = made_by(arm, "where")
        if inner and inner.inputs[0] is condition:
            arms[side] = inner.inputs[1 + side]
    if arms[0] is arms[1]:
        return views.broadcast_to(arms[0], node.output.shape)
    is_same = arms[0] is x and arms[1] is y
    return None if is_same else views.broadcast_to(maps.where(condition, *arms), node.output.shape)


def _combining(node: Node) -> Tensor | None:
    """`h[k] = h[k] + w` as a scatter that adds, which reads nothing."""
    base, updates, *indices = node.inputs
    change = made_by(bare(updates), "add", "sub", "maximum", "minimum")
    if node.attrs["combine"] != "replace" or not change or any(x.size != 1 for x in indices):
        return None
    if base.dtype is DType.BOOL or base.dtype is not base.dtype.widened:
        return None
    sources, clamp = node.attrs["sources"], node.attrs["clamp"]
    for side in (0,) if change.op is maps.sub else (0, 1):
        old, other = change.inputs[side], change.inputs[1 - side]
        read = made_by(bare(old), "gather")
        if not read or read.inputs != (base, *indices) or old.size != change.output.size:
            continue
        if read.attrs == {"sources": sources, "shape": updates.shape, "clamp": clamp}:
            term = views.broadcast_to(
                -other if change.op is maps.sub else other, change.output.shape
            )
            how: indexing.Combine = "add" if change.op is maps.sub else change.op.name  # type: ignore[assignment]
            term = views.reshape(term, updates.shape)
            return indexing.scatter(base, term, indices, sources, how, clamp)
    return None
