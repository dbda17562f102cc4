"""Blocks of neural networks, usable inside `tw.jit` and directly on arrays.

Operands promote as in NumPy. `FusionPolicy` says how a block lowers. The weights of dense layers
are [inputs, outputs], and convolutions and pools take [batch, channels, ...].
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.tensors import promoting_function as _public
from tensorweld.ir.node import Tensor
from tensorweld.ops import conv as convolutions
from tensorweld.ops import maps, math, pooling
from tensorweld.ops import nn as blocks


def _square(pool: Callable[..., Tensor], parameter: str) -> Callable[..., Tensor]:
    """Let one int stand for the same size on every spatial axis."""

    @wraps(pool)
    def with_sizes(x: Tensor, **options: Any) -> Tensor:
        if isinstance(options[parameter], int):
            options[parameter] = [options[parameter]] * (x.rank - 2)
        return pool(x, **options)

    return with_sizes


relu = _public(blocks.relu, integers=True)
leaky_relu = _public(blocks.leaky_relu)
elu = _public(blocks.elu)
gelu = _public(blocks.gelu)
silu = _public(blocks.silu)
mish = _public(blocks.mish)
sigmoid = _public(blocks.sigmoid)
tanh = _public(blocks.tanh)
softplus = _public(blocks.softplus)
hard_sigmoid = _public(blocks.hard_sigmoid)
hard_swish = _public(blocks.hard_swish)
softmax = _public(blocks.softmax)
log_softmax = _public(blocks.log_softmax)

relu_add = _public(blocks.relu_add, integers=True)
add_mul = _public(blocks.add_mul, integers=True)
mul_add = _public(blocks.mul_add, integers=True)
add_relu_mul = _public(blocks.add_relu_mul, integers=True)
sigmoid_mul = _public(blocks.sigmoid_mul)
tanh_scale = _public(blocks.tanh_scale)

linear = _public(blocks.linear, integers=True)
linear_pair = _public(blocks.linear_pair, integers=True)
swiglu = _public(blocks.swiglu)
attention = _public(blocks.attention, apart=("mask", "causal_offset"))
rope = _public(blocks.rope)

layer_norm = _public(blocks.layer_norm)
rms_norm = _public(blocks.rms_norm)
residual_layer_norm = _public(blocks.residual_layer_norm)
residual_rms_norm = _public(blocks.residual_rms_norm)
batch_norm = _public(blocks.batch_norm)
group_norm = _public(blocks.group_norm)
instance_norm = _public(blocks.instance_norm)

conv = _public(convolutions.conv)
conv_transpose = _public(convolutions.conv_transpose)
max_pool = _public(_square(pooling.max_pool, "kernel"), integers=True)
average_pool = _public(_square(pooling.average_pool, "kernel"))
adaptive_average_pool = _public(_square(pooling.adaptive_average_pool, "counts"))
global_average_pool = _public(pooling.global_average_pool)


@_public
def logsumexp(
    x: Tensor, axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    return math.logsumexp(x, axis, keepdims)


@_public
def stop_gradient(x: Tensor) -> Tensor:
    """x, but a constant to `tw.grad`."""
    return maps.stop_gradient(x)


__all__ = [name for name, value in globals().items() if isinstance(value, JitFunction)]


def __dir__() -> list[str]:
    return __all__
