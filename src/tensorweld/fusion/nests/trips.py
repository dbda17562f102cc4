"""How each loop of a nest makes its trips: in order, or on several threads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorweld.fusion.cost import WORK_PER_THREAD, CostModel
from tensorweld.fusion.nests.dependence import Trips, accesses_in
from tensorweld.fusion.nests.ranges import Ranges
from tensorweld.ir.element import Expr, Literal
from tensorweld.ir.node import Tensor
from tensorweld.kernel.nest import (
    Block,
    Branch,
    Define,
    Loop,
    Statement,
    work_of,
)


def arranged(block: Block, homes: Mapping[Tensor, Tensor], model: CostModel) -> Block:
    return _Arranger(homes, model).block(block, Ranges(), may_share=True)


def _is_true(expr: Expr) -> bool:
    return isinstance(expr, Literal) and bool(expr.value)


class _Arranger:
    def __init__(self, homes: Mapping[Tensor, Tensor], model: CostModel) -> None:
        self.homes, self.typical = homes, model.typical

    def block(self, block: Block, ranges: Ranges, may_share: bool) -> Block:
        lines: list[Statement] = []
        for statement in block:
            if isinstance(statement, Define):
                ranges = ranges.within(statement.name, None)
            elif isinstance(statement, Loop):
                statement = self.loop(statement, ranges, may_share)
            elif isinstance(statement, Branch):
                then, otherwise = (self.block(x, ranges, may_share) for x in statement.arms)
                statement = replace(statement, arms=(then, otherwise))
            lines.append(statement)
        return tuple(lines)

    def loop(self, loop: Loop, outside: Ranges, may_share: bool) -> Loop:
        hindrance = self.hindrance(loop, outside)
        is_shared = may_share and not hindrance
        is_shared &= not outside.trips or self.typical(work_of((loop,))) >= WORK_PER_THREAD
        inside = outside.within(loop.number, loop.count)
        body = self.block(loop.body, inside, may_share and not is_shared)
        return replace(loop, body=body, hindrance=hindrance, is_shared=is_shared)

    def hindrance(self, loop: Loop, outside: Ranges) -> str:
        if not (_is_true(loop.going) and _is_true(loop.goes_on)):
            return "each trip decides whether there is another"
        if loop.registers:
            return "each trip needs a number from the one before"
        if loop.swaps:
            return "each trip needs an array from the one before"
        accesses = list(accesses_in(loop.body, self.homes))
        if (home := Trips(loop, outside).clash(accesses)) is not None:
            return f"a trip may touch what another writes in {home.type}"
        return ""
