"""Pieces that type rules share."""

from collections.abc import Collection, Iterable

from tensorweld.errors import BadAxis, ModelError
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape, Size


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. Only a literal 1 stretches; symbolic sizes must agree at the call."""
    rank = max(map(len, shapes), default=0)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                result[axis] = require_equal(result[axis], size, "operands must broadcast")
    return tuple(result)


def require_broadcasts_to(shape: Shape, target: Shape) -> None:
    if len(shape) > len(target):
        raise ModelError(f"shape {shape} has more axes than {target}")
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size != 1:
            require_equal(size, wanted, f"shape {shape} must broadcast to {target}")


def require_valid_shape(shape: Shape) -> Shape:
    for size in shape:
        require_at_most(0, size, "a size cannot be negative")
    return shape


def common_dtype(operands: Iterable[Tensor], allowed: Collection[DType]) -> DType:
    dtype, *others = {x.dtype for x in operands}
    if others:
        raise ModelError("the operands must have one dtype")
    if dtype not in allowed:
        raise ModelError(f"it is not defined for {dtype}")
    return dtype


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadAxis(f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted axes that count from the front. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    normal = sorted({normalize_axis(axis, rank) for axis in given})
    if len(normal) != len(given):
        raise ModelError(f"the axes {tuple(given)} repeat")
    return tuple(normal)


def replace_at(items: Shape, axis: int, *new: Size) -> Shape:
    return (*items[:axis], *new, *items[axis + 1 :])
