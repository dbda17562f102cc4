"""A loop or a branch, and those inside it, as a nest. Bodies become stages as any graph does."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorweld.fusion.borders import Borders, failing_unseen
from tensorweld.fusion.cost import CostModel
from tensorweld.fusion.inlining import build_stages
from tensorweld.fusion.nests.bodies import CONTROL, is_write, straightened, with_views_inside
from tensorweld.fusion.nests.choice import has_large_products, has_large_steady_trips
from tensorweld.fusion.nests.ranges import Ranges
from tensorweld.fusion.nests.statements import NoNest, Places, Statements, element_of
from tensorweld.fusion.nests.trips import arranged
from tensorweld.fusion.updates import earlier_version
from tensorweld.ir.checks import Check
from tensorweld.ir.element import Literal, Load, Position, Scatter, axes_over, positions
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor, constant
from tensorweld.ir.size import Shape, Size, maximum, product, symbol, symbols_of
from tensorweld.kernel.nest import Branch, Carried, Define, Loop, Merged, Nest, Swap, size_of
from tensorweld.kernel.stage import HostStep, Stage
from tensorweld.ops import control, host


def as_nest(node: Node, model: CostModel, fuse: bool) -> tuple[Node, Nest] | None:
    """An equal node and its nest, unless it needs Python or is better off with ordinary kernels."""
    if not model.machine.steers or node.op not in CONTROL:
        return None
    if has_large_steady_trips(node, model):
        return None
    node = with_views_inside(node)
    try:
        return node, _Lowering(model, fuse).nest(node)
    except NoNest:
        return None


class _Lowering:
    def __init__(self, model: CostModel, fuse: bool) -> None:
        self.typical = copy.deepcopy(model.typical)
        self.model = CostModel(replace(model.machine, skips_rows=False), self.typical)
        self.fuse, self.places = fuse, Places()
        self.numbers = itertools.count()

    def nest(self, node: Node) -> Nest:
        places, block = self.places, Statements(self.places, Ranges())
        operands: dict[int, Tensor] = {}
        for position, x in enumerate(node.inputs):
            is_known = x.value is not None or (x.op and x.op.name == "size")
            if not is_known and x not in node.inputs[:position]:
                operands[position] = home = Tensor(x.type)
                places.homes[home if x.size == 1 else x] = home
                if x.size == 1:
                    block.lines.append(Stage(x, axes_over(x.shape, "i"), element_of(home), ()))
        self.control(node, block)
        results = tuple(
            block.store(places.scalar(x), x) if x.size == 1 else places.homes[x]
            for x in node.outputs
        )
        lines = arranged(tuple(block.lines), places.homes, self.model)
        lengths = tuple(places.sorted_lengths)
        return Nest(lines, places.homes, operands, results, lengths, self.typical)

    def control(self, node: Node, block: Statements) -> None:
        if node.op not in CONTROL or any(str in map(type, x) for x in node.attrs["shapes"]):
            raise NoNest
        (self.loop if node.op is control.loop else self.branch)(node, block)

    def loop(self, node: Node, outer: Statements) -> None:
        places, body, carried = self.places, straightened(node.attrs["body"]), node.attrs["carried"]
        (number, *parameters), (goes_on, *results) = body.inputs, body.outputs
        trips, going = map(places.scalar, node.inputs[:2])
        firsts, count = node.inputs[2 : 2 + carried], size_of(trips)
        named = (x.attrs["names"][x.inputs.index(number)] for x in _measures(body, number))
        name = next(named, f"trip_{next(self.numbers)}")
        places.scalars[number] = Position(symbol(name))
        if count is not None:
            self.typical.symbols[name] = max(min(self.typical(count), 1 << 20) // 2, 1)

        state = list(zip(parameters, firsts, results, node.outputs, strict=False))
        arrays = [each for each in state if each[0].size != 1]
        for _, first, _, last in state:
            _require_shape(first.shape, last.shape, node, outer)
        for current, first, _, last in arrays:
            places.homes[current] = outer.house(last, _claimed(first, node, outer))
        for stack in node.outputs[carried:]:
            if (
                count is None
                or stack.size == 1
                or (node.inputs[1].scalar, goes_on.scalar) != (1, 1)
            ):
                raise NoNest
            _require_shape(stack.shape[:1], (maximum(count, 0),), node, outer)
            outer.house(stack)

        made = len(places.temporaries)
        block = Statements(places, outer.ranges.within(name, count), [x[0] for x in arrays])
        self.bind(node, parameters, node.inputs[2:], block, carried)
        self.fill(body, block)
        for current, _, following, _ in state:
            _require_shape(following.shape, current.shape, node, block)
        for stack, row in zip(node.outputs[carried:], results[carried:], strict=True):
            _require_shape(row.shape, stack.shape[1:], node, block)
            self.stack(stack, row, symbol(name), block)
        swaps = self.swaps([(current, following) for current, _, following, _ in arrays], block)
        registers = tuple(
            Carried(current, places.scalar(first), places.scalar(following), last)
            for current, first, following, last in state
            if current.size == 1
        )
        lines, temporaries = tuple(block.lines), tuple(places.temporaries[made:])
        more = places.scalar(goes_on)
        outer.lines.append(
            Loop(name, trips, going, lines, more, registers, swaps, temporaries, node)
        )

    def stack(self, stack: Tensor, row: Tensor, number: Size, block: Statements) -> None:
        over = axes_over(row.shape, "r")
        value = self.places.scalar(row) if row.size == 1 else Load(row, positions(over))
        if row.size != 1:
            self.places.home(row)
        target = Load(stack, (number, *positions(over)))
        update = Scatter(Literal(0, row.dtype), over, target, value, None, is_distinct=True)
        block.lines.append(Stage(stack, axes_over(stack.shape, "i"), update, ()))

    def swaps(self, state: list[tuple[Tensor, Tensor]], block: Statements) -> dict[Tensor, Swap]:
        """A next state that is not where the last one was trades memory with it."""
        swaps: dict[Tensor, Tensor] = {}
        for current, following in state:
            home = self.places.home(following)
            if following not in block.owned or home in swaps.values():
                home = block.copy(following)
            swaps[self.places.homes[current]] = home
        before = {source: home for home, source in swaps.items()}
        for source in [x for x in before if x not in swaps]:
            vacant = before[source]
            while vacant in before:
                vacant = before[vacant]
            swaps[source] = vacant
        used = {self.places.homes[current]: current.nbytes for current, _ in state}
        return {x: Swap(source, used.get(x, 0)) for x, source in swaps.items() if x is not source}

    def branch(self, node: Node, outer: Statements) -> None:
        places, starts = self.places, _starts(node)
        claimed: dict[Tensor, Tensor] = {}
        for x in node.outputs:
            if x in starts:
                claimed[starts[x]] = outer.house(x, _claimed(starts[x], node, outer))
            elif x.size != 1:
                outer.house(x)
        arms, scalars = [], []
        for body in (straightened(node.attrs[name]) for name in ("then", "otherwise")):
            block = Statements(places, outer.ranges)
            self.bind(node, body.inputs, node.inputs[1:], block)
            for parameter, x in zip(body.inputs, node.inputs[1:], strict=True):
                if x in claimed:
                    block.house(parameter, claimed[x])
            self.fill(body, block)
            pairs = list(zip(node.outputs, body.outputs, strict=True))
            for x, value in pairs:
                _require_shape(value.shape, x.shape, node, block)
            self.move([(places.homes[x], value) for x, value in pairs if x.size != 1], block)
            arms.append(tuple(block.lines))
            scalars.append([places.scalar(value) for x, value in pairs if x.size == 1])
        merged = zip((x for x in node.outputs if x.size == 1), *scalars, strict=True)
        registers = tuple(Merged(x, (then, otherwise)) for x, then, otherwise in merged)
        outer.lines.append(
            Branch(places.scalar(node.inputs[0]), (arms[0], arms[1]), registers, node)
        )

    def move(self, moves: list[tuple[Tensor, Tensor]], block: Statements) -> None:
        """Put arrays into homes, as if all at once."""
        moves = [(home, x) for home, x in moves if self.places.home(x) is not home]
        for n, (home, x) in enumerate(moves):
            if any(self.places.homes[x] is earlier for earlier, _ in moves[:n]):
                block.house(saved := Tensor(x.type), block.copy(x))
                moves[n] = home, saved
        for home, x in moves:
            block.copy(x, home)

    def bind(
        self,
        node: Node,
        parameters: Sequence[Tensor],
        operands: Sequence[Tensor],
        block: Statements,
        carried: int = 0,
    ) -> None:
        shapes = (size for x in (*node.inputs, *node.outputs) for size in x.shape)
        known = {*symbols_of(*shapes), *block.ranges.trips}
        for position, (parameter, x) in enumerate(zip(parameters, operands, strict=True)):
            if not known.issuperset(symbols_of(*parameter.shape)):
                raise NoNest
            _require_shape(x.shape, parameter.shape, node, block)
            if position >= carried and x.size == 1:
                self.places.scalars[parameter] = self.places.scalar(x)
            elif position >= carried:
                self.places.homes[parameter] = self.places.home(x)

    def fill(self, body: Graph, block: Statements) -> None:
        hosts = [node for node in body.nodes if node.op.kind is Kind.HOST]
        if any(x.op not in (*CONTROL, host.measure) for x in hosts):
            raise NoNest
        if has_large_products(body.nodes, self.model):
            raise NoNest
        items = self.stages(body, hosts)
        last_read = {
            x: position
            for position, item in enumerate(items)
            for x in (item.reads if isinstance(item, Stage) else item.inputs)
        }
        last_read.update(dict.fromkeys(body.outputs, len(items)))
        block.ranges = block.ranges.slicing(body.nodes)
        unknown = {name for x in hosts for name in x.attrs.get("names", ())}
        unknown -= set(block.ranges.trips)
        waiting = _enforce(body.checks, unknown, block)
        for position, item in enumerate(items):
            block.is_spent = {
                x for x in block.owned if last_read.get(x, 0) <= position
            }.__contains__
            if isinstance(item, Stage):
                block.add(item)
            elif item.node.op is host.measure:
                self.measure(item.node, block)
                unknown -= set(item.node.attrs["names"])
                waiting = _enforce(waiting, unknown, block)
            else:
                self.control(item.node, block)

    def stages(self, body: Graph, hosts: Sequence[Node]) -> list[Stage | HostStep]:
        """A scalar costs nothing to keep, and is then read exactly where the program reads it."""
        kept = [*body.outputs, *failing_unseen(body), *(x for node in hosts for x in node.inputs)]
        kept += [x for node in body.nodes for x in node.outputs if x.size == 1]
        pinned = {x: tuple(range(x.rank)) for x in kept if x.op and x.op.name != "size"}
        writes = [node for node in body.nodes if is_write(node)]
        return build_stages(
            Borders(body, {}, pinned, {}, {}, [], {}), self.model, self.fuse, writes
        )

    def measure(self, node: Node, block: Statements) -> None:
        for name, x, empty in zip(node.attrs["names"], node.inputs, node.outputs, strict=True):
            if size_of(value := self.places.scalar(x)) != symbol(name):
                block.lines.append(Define(name, value, node.origin))
                block.ranges = block.ranges.within(name, None)
            self.places.homes[empty] = self.places.home(constant(np.zeros(0, bool)))


def _measures(body: Graph, x: Tensor) -> list[Node]:
    return [node for node in body.readers[x] if node.op is host.measure]


def _starts(node: Node) -> dict[Tensor, Tensor]:
    """The results that are later versions of a branch's operands, each of its own."""
    starts: dict[Tensor, Tensor] = {}
    for x in node.outputs:
        start = earlier_version(x) if x.size != 1 else None
        if start is not None and start not in starts.values():
            starts[x] = start
    return starts


def _claimed(x: Tensor, node: Node, block: Statements) -> Tensor:
    """A home with an operand's values, in which the node may write."""
    is_free = block.may_take(x) and node.inputs.count(x) == 1
    return block.places.homes[x] if is_free else block.copy(x)


def _require_shape(found: Shape, wanted: Shape, node: Node, block: Statements) -> None:
    if len(found) != len(wanted) or (product(found) == 1) != (product(wanted) == 1):
        raise NoNest
    subject = f"the values of a {node.op.name} must keep their shapes"
    for left, right in zip(found, wanted, strict=True):
        if not (block.ranges.proves(left - right) and block.ranges.proves(right - left)):
            block.lines.append(Check(left, right, True, subject, node.origin))


def _enforce(checks: Sequence[Check], unknown: set[str], block: Statements) -> list[Check]:
    """Gives back the checks that must wait for a symbol."""
    for check in checks:
        margins = [check.right - check.left, *[check.left - check.right] * check.equal]
        if unknown.isdisjoint(check.symbols) and not all(map(block.ranges.proves, margins)):
            block.lines.append(check)
    return [check for check in checks if not unknown.isdisjoint(check.symbols)]
