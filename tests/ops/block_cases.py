"""Each block, with its formula in NumPy and the shapes of its arguments."""

from functools import partial

import numpy as np
from scipy.special import erf, expit, log_softmax, softmax

from tensorweld.ops import nn
from tests.ops.composing import normal


def standard(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def rms(x, axis=-1):
    return x / np.sqrt((x**2).mean(axis, keepdims=True) + 1e-5)


def attend(q, k, v, mask=0, bend=lambda scores: scores):
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return softmax(bend(q @ k.mT / np.sqrt(q.shape[-1])) + mask, -1) @ v


def rotate(x, cos, sin, first, second):
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def channels(x):
    return x[:, None, None]


ONE = [(3, 5)]
THREE = [(3, 5), (5,), (3, 1)]
IMAGE = [(2, 6, 3, 5), (6,), (6,)]
HEADS = [(2, 3, 4, 5), (2, 3, 7, 5), (2, 3, 7, 2)]
CASES = {
    "relu": (nn.relu, lambda x: np.maximum(x, 0), ONE),
    "leaky_relu": (nn.leaky_relu, lambda x: np.maximum(x, 0.01 * x), ONE),
    "elu": (partial(nn.elu, alpha=2), lambda x: np.where(x > 0, x, 2 * np.exp(x) - 2), ONE),
    "sigmoid": (nn.sigmoid, expit, ONE),
    "tanh": (nn.tanh, np.tanh, ONE),
    "silu": (nn.silu, lambda x: x * expit(x), ONE),
    "gelu": (nn.gelu, lambda x: x * (1 + erf(x / 2**0.5)) / 2, ONE),
    "gelu/tanh": (
        partial(nn.gelu, approximate=True),
        lambda x: x * expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        ONE,
    ),
    "softplus": (nn.softplus, lambda x: np.log(1 + np.exp(x)), ONE),
    "mish": (nn.mish, lambda x: x * np.tanh(np.log(1 + np.exp(x))), ONE),
    "hard_sigmoid": (nn.hard_sigmoid, lambda x: np.clip(x + 3, 0, 6) / 6, ONE),
    "hard_swish": (nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6, ONE),
    "softmax": (partial(nn.softmax, axis=0), lambda x: softmax(x, 0), ONE),
    "log_softmax": (nn.log_softmax, lambda x: log_softmax(x, -1), ONE),
    "relu_add": (nn.relu_add, lambda x, y: np.maximum(x + y, 0), THREE[:2]),
    "add_mul": (nn.add_mul, lambda x, y, z: (x + y) * z, THREE),
    "mul_add": (nn.mul_add, lambda x, y, z: x * y + z, THREE),
    "sigmoid_mul": (nn.sigmoid_mul, lambda x, y: expit(x) * y, THREE[:2]),
    "tanh_scale": (nn.tanh_scale, lambda x, y: np.tanh(x) * y, THREE[:2]),
    "add_relu_mul": (nn.add_relu_mul, lambda x, y, z: np.maximum(x + y, 0) * z, THREE),
    "linear": (nn.linear, lambda x, w, b: x @ w + b, [(2, 3, 5), (5, 7), (7,)]),
    "linear_pair": (nn.linear_pair, lambda x, a, b: (x @ a, x @ b), [(3, 5), (5, 7), (5, 7)]),
    "swiglu": (nn.swiglu, lambda x, g, u: x @ g * expit(x @ g) * (x @ u), [(3, 5), (5, 7), (5, 7)]),
    "layer_norm": (nn.layer_norm, lambda x, g, b: standard(x) * g + b, [(3, 5), (5,), (5,)]),
    "layer_norm/channels": (
        partial(nn.layer_norm, axis=1),
        lambda x, g, b: standard(x, 1) * channels(g) + channels(b),
        IMAGE,
    ),
    "rms_norm": (
        partial(nn.rms_norm, axis=(1, 2)),
        lambda x, g: rms(x, (1, 2)) * g,
        [(2, 3, 5), (3, 5)],
    ),
    "residual_layer_norm": (
        partial(nn.residual_layer_norm, axis=0, return_sum=True),
        lambda x, r: (standard(x + r, 0), x + r),
        ONE * 2,
    ),
    "residual_rms_norm": (
        partial(nn.residual_rms_norm, axis=0),
        lambda x, r, g: rms(x + r, 0) * g[:, None],
        [(3, 5), (3, 5), (3,)],
    ),
    "batch_norm": (
        lambda x, g, b, m, s: nn.batch_norm(x, m, s * s, g, b),
        lambda x, g, b, m, s: (x - channels(m)) * channels(g / np.sqrt(s * s + 1e-5)) + channels(b),
        [*IMAGE, (6,), (6,)],
    ),
    "group_norm": (
        lambda x, g, b: nn.group_norm(x, 3, g, b),
        lambda x, g, b: standard(x.reshape(2, 3, -1)).reshape(x.shape) * channels(g) + channels(b),
        IMAGE,
    ),
    "instance_norm": (
        nn.instance_norm,
        lambda x, g, b: standard(x, (2, 3)) * channels(g) + channels(b),
        IMAGE,
    ),
    "attention": (nn.attention, attend, [*HEADS, (4, 7)]),
    "attention/grouped": (
        nn.attention,
        attend,
        [(1, 6, 4, 5), (1, 2, 3, 5), (1, 2, 3, 2), (6, 1, 3)],
    ),
    "attention/causal": (
        partial(nn.attention, causal=True, causal_offset=2, softcap=3.0),
        partial(
            attend, mask=np.triu(np.full((4, 7), -np.inf), 3), bend=lambda s: 3 * np.tanh(s / 3)
        ),
        HEADS,
    ),
    "rope": (
        nn.rope,
        partial(rotate, first=slice(0, 3), second=slice(3, 6)),
        [(2, 5, 8), (5, 3), (5, 3)],
    ),
    "rope/interleaved": (
        partial(nn.rope, interleaved=True),
        partial(rotate, first=slice(0, 6, 2), second=slice(1, 6, 2)),
        [(2, 5, 6), (5, 3), (5, 3)],
    ),
}


def arguments(name):
    return [normal(*shape, seed=n) for n, shape in enumerate(CASES[name][2])]
