"""Blocks of neural networks, usable inside `tw.jit` and directly on arrays.

Operands promote as in NumPy. `FusionPolicy` says how a block lowers. The weights of dense layers
are [inputs, outputs], and convolutions and pools take [batch, channels, ...].
"""

from collections.abc import Callable as _Callable
from functools import wraps as _wraps
from typing import Any as _Any

from tensorweld.frontends.numpy.tensors import promoting_function as _public
from tensorweld.ir.node import Tensor as _Tensor
from tensorweld.ops import conv as _convolutions
from tensorweld.ops import maps as _maps
from tensorweld.ops import math as _math
from tensorweld.ops import nn as _blocks
from tensorweld.ops import pooling as _pooling


def _square(pool: _Callable[..., _Tensor], parameter: str) -> _Callable[..., _Tensor]:
    """Let one int stand for the same size on every spatial axis."""

    @_wraps(pool)
    def with_sizes(x: _Tensor, **options: _Any) -> _Tensor:
        if isinstance(options[parameter], int):
            options[parameter] = [options[parameter]] * (x.rank - 2)
        return pool(x, **options)

    return with_sizes


relu = _public(_blocks.relu, integers=True)
leaky_relu = _public(_blocks.leaky_relu)
elu = _public(_blocks.elu)
gelu = _public(_blocks.gelu)
silu = _public(_blocks.silu)
mish = _public(_blocks.mish)
sigmoid = _public(_blocks.sigmoid)
tanh = _public(_blocks.tanh)
softplus = _public(_blocks.softplus)
hard_sigmoid = _public(_blocks.hard_sigmoid)
hard_swish = _public(_blocks.hard_swish)
softmax = _public(_blocks.softmax)
log_softmax = _public(_blocks.log_softmax)

relu_add = _public(_blocks.relu_add, integers=True)
add_mul = _public(_blocks.add_mul, integers=True)
mul_add = _public(_blocks.mul_add, integers=True)
add_relu_mul = _public(_blocks.add_relu_mul, integers=True)
sigmoid_mul = _public(_blocks.sigmoid_mul)
tanh_scale = _public(_blocks.tanh_scale)

linear = _public(_blocks.linear, integers=True)
linear_pair = _public(_blocks.linear_pair, integers=True)
swiglu = _public(_blocks.swiglu)
attention = _public(_blocks.attention, apart=("mask", "causal_offset"))
rope = _public(_blocks.rope)

layer_norm = _public(_blocks.layer_norm)
rms_norm = _public(_blocks.rms_norm)
residual_layer_norm = _public(_blocks.residual_layer_norm)
residual_rms_norm = _public(_blocks.residual_rms_norm)
batch_norm = _public(_blocks.batch_norm)
group_norm = _public(_blocks.group_norm)
instance_norm = _public(_blocks.instance_norm)

conv = _public(_convolutions.conv)
conv_transpose = _public(_convolutions.conv_transpose)
max_pool = _public(_square(_pooling.max_pool, "kernel"), integers=True)
average_pool = _public(_square(_pooling.average_pool, "kernel"))
adaptive_average_pool = _public(_square(_pooling.adaptive_average_pool, "counts"))
global_average_pool = _public(_pooling.global_average_pool)


@_public
def logsumexp(
    x: _Tensor, axis: int | tuple[int, ...] | None = None, keepdims: bool = False
) -> _Tensor:
    """log(sum(exp(x))), without overflow."""
    return _math.logsumexp(x, axis, keepdims)


@_public
def stop_gradient(x: _Tensor) -> _Tensor:
    """x, but a constant to `tw.grad`."""
    return _maps.stop_gradient(x)
