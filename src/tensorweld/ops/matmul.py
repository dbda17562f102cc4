"""The matrix product."""

from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import ARITHMETIC, Array, DType
from tensorweld.ir.element import Apply, Axis, Contract, Expr, Index, Reduce, load_broadcast
from tensorweld.ir.node import PRIMITIVES, Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import product
from tensorweld.ops import maps, views
from tensorweld.ops.shapes import broadcast_shapes, common_dtype

_FEW = 4
"""A right side of up to this many rows and columns would leave the vectors nearly empty."""


def product_dtype(left: Tensor, right: Tensor, result: DType | None) -> DType:
    if left.dtype in (DType.UINT8, DType.INT8) and (right.dtype, result) == (
        DType.INT8,
        DType.INT32,
    ):
        return DType.INT32
    if left.dtype is not right.dtype and left.dtype.widened is right.dtype.widened is result:
        return result  # Weights of 16 bits need not be widened beforehand.
    operands = common_dtype((left, right), ARITHMETIC)
    wider = DType.INT32 if operands is DType.INT16 else operands.widened
    if result and (result is operands or result is not wider):
        raise ModelError("only 16-bit operands can have a wider result, of int32 or float32")
    return result or operands


def sum_of_products(over: tuple[Axis, ...], left: Expr, right: Expr, dtype: DType | None) -> Reduce:
    """A contraction as an ordinary sum, in `dtype` or else in the operands' widened one."""
    wide = dtype or left.dtype.widened
    factors = tuple(
        x if x.dtype is wide else Apply(PRIMITIVES["cast"], (x,), wide) for x in (left, right)
    )
    return Reduce(maps.add, 0, over, Apply(maps.mul, factors, wide))


def _matmul_type(left: Tensor, right: Tensor, *, dtype: DType | None = None) -> TensorType:
    if left.rank < 2 or right.rank < 2:
        raise ModelError("both operands must have two axes or more")
    dtype = product_dtype(left, right, dtype)
    require_equal(left.shape[-1], right.shape[-2], "the inner sizes of a product must agree")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return TensorType(dtype, (*batch, left.shape[-2], right.shape[-1]))


def _matmul_array(left: Array, right: Array, dtype: DType | None = None) -> Any:
    if dtype is DType.INT32:  # Exact in float64, which NumPy multiplies far faster than integers.
        return np.matmul(left, right, dtype=np.float64).astype(np.int64)
    return np.matmul(maps.widen_array(left), maps.widen_array(right))


def _matmul_element(
    index: Index, left: Tensor, right: Tensor, *, dtype: DType | None = None
) -> Contract | Reduce:
    *batch, row, column = index
    depth = Axis("r0", left.shape[-1])
    a = load_broadcast(left, (*batch, row, depth.position))
    b = load_broadcast(right, (*batch, depth.position, column))
    # One column has nothing to share between dot products, and one row does not repay packing.
    one_row = product(left.shape[:-1]) == 1 and right.value is None
    tiny = right.shape[-1] in range(_FEW + 1) and left.shape[-1] in range(_FEW + 1)
    if right.shape[-1] != 1 and not one_row and not tiny:
        return Contract((depth,), a, b, len(index) - 1)
    return sum_of_products((depth,), a, b, dtype)


def _matmul_vjp(grad: Tensor, out: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    left_grad = grad @ views.matrix_transpose(right)
    if right.rank == 2:  # One product over the whole batch, rather than a sum of many.
        left, grad = (_as_matrix(x) for x in (left, grad))
    return left_grad, views.matrix_transpose(left) @ grad


def _as_matrix(x: Tensor) -> Tensor:
    return views.reshape(x, (product(x.shape[:-1]), x.shape[-1]))


_matmul = primitive(
    Op("matmul", Kind.CONTRACT, _matmul_type, _matmul_array, _matmul_element, _matmul_vjp, cost=1)
)


def _with_vectors(left: Tensor, right: Tensor, **attrs: DType) -> Tensor:
    if left.rank == 1 and right.rank > 0:
        result = _with_vectors(views.expand_dims(left, 0), right, **attrs)
        return views.squeeze(result, -2 if right.rank > 1 else -1)
    if right.rank == 1:
        return views.squeeze(_matmul(left, views.expand_dims(right, 1), **attrs), -1)
    return _matmul(left, right, **attrs)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`np.matmul`, vectors included. The `@` of two tensors takes only matrices."""
    return _with_vectors(left, right)


def widening_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`matmul` of int16, summed exactly in int32: the core of a quantised layer."""
    return _with_vectors(left, right, dtype=DType.INT32)
