"""A small fixed matrix applied along one axis, spelled out so that its zeros cost nothing."""

from typing import TypeAlias

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import FLOATS, Array
from tensorweld.ir.element import Apply, Expr, Index, Literal, Load, guard
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ops import maps
from tensorweld.ops.shapes import common_dtype, replace_at

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


def _mix_type(x: Tensor, *, matrix: Matrix, axis: int) -> TensorType:
    if not matrix or any(len(row) != x.shape[axis] for row in matrix):
        raise ModelError("each row of the matrix must be as long as the axis")
    return TensorType(common_dtype([x], FLOATS), replace_at(x.shape, axis, len(matrix)))


def _mix_array(x: Array, *, matrix: Matrix, axis: int) -> Array:
    parts = np.moveaxis(x.astype(np.float64), axis, 0)
    zero = np.zeros(parts.shape[1:])
    rows = (
        sum((c * part for c, part in zip(row, parts, strict=True) if c), zero) for row in matrix
    )
    return np.stack(list(rows), axis)


def _mix_element(index: Index, x: Tensor, *, matrix: Matrix, axis: int) -> Expr:
    parts = [Load(x, replace_at(index, axis, n)) for n in range(len(matrix[0]))]

    def combined(row: tuple[float, ...]) -> Expr:
        total: Expr | None = None
        for c, part in sorted(zip(row, parts, strict=True), key=lambda term: term[0] != 1):
            scale = Literal(c, x.dtype)
            if c and total is None:
                total = part if c == 1 else Apply(maps.mul, (part, scale), x.dtype)
            elif abs(c) == 1 and total:
                total = Apply(maps.add if c == 1 else maps.sub, (total, part), x.dtype)
            elif c and total:
                total = Apply(maps.fma, (part, scale, total), x.dtype)
        return total or Literal(0, x.dtype)

    result = combined(matrix[-1])
    for n in reversed(range(len(matrix) - 1)):
        result = guard([n - index[axis]], combined(matrix[n]), result)
    return result


def _mix_vjp(grad: Tensor, out: Tensor, x: Tensor, *, matrix: Matrix, axis: int) -> tuple[Tensor]:
    return (mix(grad, matrix=tuple(zip(*matrix, strict=True)), axis=axis),)


mix: Op = primitive(Op("mix", Kind.REDUCE, _mix_type, _mix_array, _mix_element, _mix_vjp, cost=4))
