"""A nest: a loop or a branch, with all that is inside it, as statements that run in order.

A tensor in a nest is either in a register, or in the memory that `Nest.homes` names. Versions of
an array share one home, so a scatter here writes only its part, and its `base` means nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorweld.concurrency import cached_property
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Expr, Literal, Load, Position, Scatter, positions
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Atom, Size, Symbol, substitute
from tensorweld.kernel.stage import FusedStep, Stage
from tensorweld.kernel.traverse import loads_in
from tensorweld.kernel.typical import Typical

ENDLESS = 1 << 62
_LIKELY_COUNT = 16
"""Of trips or elements, where only the data tells."""


class Copy(NamedTuple):
    """A stage that gives an array a home of its own, unless the caller made the two homes one."""

    stage: Stage


class Define(NamedTuple):
    """Gives a symbol its value for the rest of the block. A negative one fails the call."""

    name: str
    value: Expr
    origin: str


class Carried(NamedTuple):
    """A register that is `first` in a loop's first trip, then `following` of the one before."""

    current: Tensor
    first: Expr
    following: Expr
    last: Tensor


class Swap(NamedTuple):
    """After each trip, a home takes the memory of another."""

    source: Tensor
    nbytes: Size


@dataclass(frozen=True, eq=False)
class Loop:
    number: str
    """The symbol that counts its trips."""
    trips: Expr
    going: Expr
    body: Block
    goes_on: Expr
    registers: tuple[Carried, ...]
    swaps: Mapping[Tensor, Swap]
    temporaries: tuple[Tensor, ...]
    """The homes that only its body uses."""
    node: Node
    hindrance: str = ""
    """Why its trips must run in order, if they must."""
    is_shared: bool = False
    """The threads share out its trips."""

    @property
    def count(self) -> Size | None:
        """Its trips, if they are a size, and not so many that only its condition can end it."""
        trips = size_of(self.trips)
        return None if isinstance(trips, int) and trips >= ENDLESS else trips


class Merged(NamedTuple):
    result: Tensor
    arms: tuple[Expr, Expr]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Expr
    arms: tuple[Block, Block]
    registers: tuple[Merged, ...]
    node: Node


Statement: TypeAlias = Stage | Copy | Define | Check | Loop | Branch
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Nest:
    block: Block
    homes: Mapping[Tensor, Tensor]
    """A home that is no constant, operand or result is a temporary, as large as it can get."""
    operands: Mapping[int, Tensor]
    """The homes of those of the node's operands that it reads from memory, by their positions."""
    results: tuple[Tensor, ...]
    sorted_lengths: tuple[Tensor, ...]
    """Stand-ins whose sizes bound what it sorts."""
    typical: Typical

    @property
    def main(self) -> Loop | Branch:
        [statement] = (x for x in self.block if isinstance(x, Loop | Branch))
        return statement


@dataclass(frozen=True, eq=False)
class NestStep(FusedStep):
    """A step that is one nest. `buffers` has the graph's tensor for each operand and result."""

    node: Node = field(kw_only=True)
    nest: Nest = field(kw_only=True)
    buffers: Mapping[Tensor, Tensor] = field(kw_only=True)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple({self.buffers[x]: None for x in self.nest.operands.values()})


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, Loop):
        return (statement.body,)
    return statement.arms if isinstance(statement, Branch) else ()


def statements_in(block: Block) -> Iterator[Statement]:
    """Those inside its loops and branches too."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements_in(inner)


def reads_of(statement: Statement) -> list[Load]:
    """Of registers and of memory, but not by the statements inside it."""
    match statement:
        case Stage(body=Scatter(combine=combine, target=target)) if combine:
            return [*statement.loads, target]
        case Stage():
            return statement.loads
        case Copy():
            return statement.stage.loads
        case Define():
            return loads_in(statement.value)
        case Loop():
            carried = (x for each in statement.registers for x in (each.first, each.following))
            return loads_in(statement.trips, statement.going, statement.goes_on, *carried)
        case Branch():
            return loads_in(statement.condition, *(x for y in statement.registers for x in y.arms))
    return []


def write_of(statement: Statement) -> Load | None:
    """The element that a stage writes at each of its points."""
    stage = statement.stage if isinstance(statement, Copy) else statement
    if not isinstance(stage, Stage):
        return None
    index = stage.body.target.index if isinstance(stage.body, Scatter) else positions(stage.axes)
    return Load(stage.tensor, index)


def homes_written(block: Block, homes: Mapping[Tensor, Tensor]) -> set[Tensor]:
    written: set[Tensor] = set()
    for statement in statements_in(block):
        if isinstance(statement, Loop):
            written.update(statement.swaps)
        elif (write := write_of(statement)) and write.tensor in homes:
            written.add(homes[write.tensor])
    return written


def may_be_endless(block: Block) -> bool:
    return any(isinstance(x, Loop) and x.count is None for x in statements_in(block))


def looks_up(stage: Stage) -> bool:
    """Has it an index from data, or a check, and so may fail?"""
    return any(node.op.name in ("gather", "scatter", "check") for node in stage.nodes)


def is_scalar(statement: Statement) -> bool:
    if not isinstance(statement, Stage):
        return False
    return isinstance(statement.body, Expr | Scatter) and statement.points == 1


def total_of(block: Block, measure: Callable[[Stage], Size]) -> Size:
    """A rough sum over all the stages that it runs. It holds none of the block's own symbols."""
    total: Size = 0
    for statement in reversed(block):
        match statement:
            case Stage():
                total += measure(statement)
            case Copy():
                total += measure(statement.stage)
            case Define():
                total = substitute(total, {Symbol(statement.name): _LIKELY_COUNT})
            case Branch():
                total += sum(total_of(arm, measure) for arm in statement.arms) // 2
            case Loop():
                trips = _LIKELY_COUNT if statement.count is None else statement.count
                middle: dict[Atom, Size] = {Symbol(statement.number): trips // 2}
                total += trips * substitute(total_of(statement.body, measure), middle)
    return total


def work_of(block: Block) -> Size:
    """Its instructions, roughly, where a vector has eight lanes."""
    return total_of(block, lambda stage: stage.points * stage.cost // 8 + stage.cost)


def size_of(expr: Expr) -> Size | None:
    if isinstance(expr, Position | Literal) and expr.dtype is DType.INT64:
        return None if isinstance(expr.value, float) else expr.value
    return None
