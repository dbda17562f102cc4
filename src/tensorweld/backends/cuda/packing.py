"""The order of axes in which each product's constant right side is kept on the device."""

from collections.abc import Iterable

from tensorweld.backends.cuda.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis, Contract, Load
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import atoms_of
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import loads_in


def packed_orders(stages: Iterable[Stage], target: Target) -> dict[Tensor, tuple[int, ...]]:
    """Tensor cores read along the sum, and the other units along the columns."""
    orders: dict[Tensor, tuple[int, ...]] = {}
    for stage in stages:
        if isinstance(body := stage.body, Contract):
            column = stage.axes[body.column]
            on_tensor_cores = target.precision != "ieee" or body.right.dtype not in (
                DType.FLOAT32,
                DType.FLOAT64,
            )
            nest = (column, *body.over) if on_tensor_cores else (*body.over, column)
            for load in loads_in(body.right):
                if load.tensor.value is not None:
                    orders.setdefault(load.tensor, _following(load, nest))
    return orders


def _following(load: Load, nest: tuple[Axis, ...]) -> tuple[int, ...]:
    def innermost_loop(axis: int) -> int:
        return max((n for n, x in enumerate(nest) if x in atoms_of(load.index[axis])), default=-1)

    return tuple(sorted(range(load.tensor.rank), key=innermost_loop))
