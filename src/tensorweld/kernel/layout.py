"""The order of each tensor's axes in memory.

A contraction writes its columns innermost, and every other stage follows the largest thing that
it reads. So a convolutional network runs channels-last, and converts once at each end.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorweld.ir.element import Axis, Contract, Index, Load, Scatter, flatten
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, as_atom, atoms_of
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import loads_in
from tensorweld.kernel.typical import Typical


class Layouts:
    """Axis orders, outermost first. A tensor that has none is row-major."""

    def __init__(self, typical: Typical, pinned: dict[Tensor, tuple[int, ...]]) -> None:
        self.typical = typical
        self._orders = dict(pinned)

    def order(self, x: Tensor) -> tuple[int, ...]:
        return self._orders.get(x) or tuple(range(x.rank))

    def overridden(self, orders: dict[Tensor, tuple[int, ...]]) -> Layouts:
        return Layouts(self.typical, self._orders | orders)

    def offset(self, x: Tensor, index: Index) -> Size:
        order = self.order(x)
        return flatten((index[axis] for axis in order), (x.shape[axis] for axis in order))

    def in_memory_order(self, stage: Stage, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """Some axes of a stage's result, outermost first."""
        wanted = set(axes)
        return tuple(a for n in self.order(stage.tensor) if (a := stage.axes[n]) in wanted)

    def in_reading_order(self, loads: Sequence[Load], axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """The axes, ordered so that the largest of the loads walks forward through memory."""
        real = [axis for axis in axes if axis.extent != 1]
        if len(real) < 2 or not loads:
            return tuple(axes)
        offset = self.leading_offset(loads)
        strides = {axis: self.stride(offset, axis) for axis in real}
        divided = {x for atom in atoms_of(offset) for part in atom.operands for x in atoms_of(part)}
        if all(strides.values()) and divided.isdisjoint(real):
            real.sort(key=lambda axis: -strides[axis])
        elif strides[real[-1]] > 1:
            real.sort(key=lambda axis: strides[axis] == 1)
        ordered = iter(real)
        return tuple(axis if axis.extent == 1 else next(ordered) for axis in axes)

    def leading_offset(self, loads: Sequence[Load]) -> Size:
        """The offset of the load that matters most. Among equals, a chosen layout wins."""

        def weight(load: Load) -> tuple[bool, int, bool]:
            x = load.tensor
            chosen = self.order(x) != tuple(range(x.rank))
            return x.value is None and x.size != 1, self.typical(x.size), chosen

        load = max(loads, key=weight)
        return self.offset(load.tensor, load.index)

    def stride(self, offset: Size, axis: Axis) -> float:
        """How far an offset moves for a step along an axis, on average."""
        if axis not in atoms_of(offset):
            return 0
        last = max(self.typical(axis.extent) - 1, 1)
        return abs(self.typical.at(offset, {axis: last}) - self.typical(offset)) / last

    def choose(self, stage: Stage) -> None:
        """Settle the layout of a stage's result, and of the constants that it reads."""
        body = stage.body
        if isinstance(body, Contract):
            others = tuple(axis for axis in stage.axes if axis != stage.axes[body.column])
            if len(body.over) > 1:  # A convolution's groups stay where its input has them.
                others = self.in_reading_order(loads_in(body.left), others)
            self._orders.setdefault(stage.tensor, (*map(stage.axes.index, others), body.column))
            return
        if stage.tensor not in self._orders:
            loads = loads_in(body.base) if isinstance(body, Scatter) else stage.loads
            axes = self.in_reading_order(loads, stage.axes)
            self._orders[stage.tensor] = tuple(map(stage.axes.index, axes))
        innermost = self.in_memory_order(stage, (a for a in stage.axes if a.extent != 1))[-1:]
        for load in stage.loads:
            if load.tensor.value is not None and load.tensor not in self._orders:
                self._orders[load.tensor] = self._constant_order(stage, load, innermost)

    def _constant_order(
        self, stage: Stage, load: Load, innermost: tuple[Axis, ...]
    ) -> tuple[int, ...]:
        order = range(load.tensor.rank)
        if not innermost or self.stride(self.leading_offset(stage.loads), innermost[0]) != 1:
            return tuple(order)
        return tuple(sorted(order, key=lambda axis: as_atom(load.index[axis]) == innermost[0]))
