"""Several rows in one loop, for products of a matrix with vectors.

The rows share their loads of a vector and their updates of the columns' totals, and the processor
fetches several streams faster than one. A row's result has the same bits in a bundle or alone.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.ir.element import Axis
from tensorweld.ir.node import Tensor

BUNDLED_ROWS = 4


class Bundle(NamedTuple):
    """Neighbours along `axis`, from the position `top` on."""

    axis: Axis
    top: Axis
    held: list[dict[Tensor, Value]]
    """For each row, the results that stay in registers from one loop to the next."""

    def rows(self, point: Point, is_in_loop: bool) -> list[Point]:
        return [
            replace(point.fix(self.axis, self.top.size + n), held=dict(x) if is_in_loop else x)
            for n, x in enumerate(self.held)
        ]


def run_in_bundles(
    point: Point, axis: Axis, start: Value, stop: Value, body: Callable[[Point, Bundle], None]
) -> None:
    top, middle = Axis(f"{axis.name}top", axis.extent), stop - (stop - start) % BUNDLED_ROWS
    for first, end, count in (start, middle, BUNDLED_ROWS), (middle, stop, 1):
        with point.code.loop(first, end, count) as position:
            body(point.at(top, position), Bundle(axis, top, [{} for _ in range(count)]))
