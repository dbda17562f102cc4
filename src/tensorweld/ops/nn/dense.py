"""Blocks around matrix products. Weights are [inputs, outputs]."""

from tensorweld.ir.node import Operand, Tensor
from tensorweld.ops.matmul import matmul
from tensorweld.ops.nn.activations import silu
from tensorweld.ops.regions import block


@block
def linear(x: Tensor, weight: Tensor, bias: Operand | None = None) -> Tensor:
    """x @ weight + bias."""
    product = matmul(x, weight)
    return product if bias is None else product + bias


@block
def linear_pair(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    first_bias: Operand | None = None,
    second_bias: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """Two linear layers that share their input."""
    return linear(x, first, first_bias), linear(x, second, second_bias)


@block
def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """silu(x @ gate)·(x @ up)."""
    return silu(matmul(x, gate)) * matmul(x, up)
