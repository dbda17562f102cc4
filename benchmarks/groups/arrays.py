"""Array functions spelled out in plain NumPy, with their weights as arguments."""

import numpy as np

from benchmarks.array_engines import array_row
from benchmarks.workload import Group


def mul_add(x, y, z):
    return x * y + z


def add_relu_mul(x, bias, scale):
    return np.maximum(x + bias, 0) * scale


def sigmoid_mul(x, y):
    return 1 / (1 + np.exp(-x)) * y


def tanh_scale(x):
    return np.tanh(x) * 1.5


def batch_norm(x, mean, deviation, gamma, beta):
    return (x - mean) / np.sqrt(deviation * deviation + 1e-5) * gamma + beta


def layer_norm(x, gamma, beta):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * gamma + beta


def residual_rms_norm(x, residual, gamma):
    h = x + residual
    return h / np.sqrt((h * h).mean(axis=-1, keepdims=True) + 1e-6) * gamma


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def row_variance(x):
    return ((x - x.mean(axis=-1, keepdims=True)) ** 2).mean(axis=-1)


def linear_gelu(x, w, b):
    h = x @ w + b
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


def swiglu(x, gate, up):
    h = x @ gate
    return h / (1 + np.exp(-h)) * (x @ up)


def attention(q, k, v):
    scores = q @ np.swapaxes(k, -1, -2) * 0.125
    e = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True) @ v


def relu_add(x, y):
    return np.maximum(x + y, 0)


_SQUARE, _TOKENS, _ROWS, _CHANNELS = (1024, 1024), (4096, 768), (4096, 1024), (64, 1, 1)

GROUP = Group(
    "Array functions",
    [
        array_row("x*y + z 4096x4096", mul_add, *[(4096, 4096)] * 3),
        array_row("relu(x + b)*s 1024x1024", add_relu_mul, _SQUARE, (1024,), (1024,)),
        array_row("sigmoid(x)*y 1024x1024", sigmoid_mul, _SQUARE, _SQUARE),
        array_row("tanh(x)*1.5 1024x1024", tanh_scale, _SQUARE),
        array_row("batch norm 16x64x56x56", batch_norm, (16, 64, 56, 56), *[_CHANNELS] * 4),
        array_row("layer norm 4096x768", layer_norm, _TOKENS, (768,), (768,)),
        array_row("residual RMS norm 4096x768", residual_rms_norm, _TOKENS, _TOKENS, (768,)),
        array_row("softmax 4096x1024", softmax, _ROWS),
        array_row("row variance 4096x1024", row_variance, _ROWS),
        array_row(
            "gelu(x@w + b) 512x768x3072",
            linear_gelu,
            *[(512, 768), (768, 3072), (3072,)],
            flops=2 * 512 * 768 * 3072,
            spread=0.2,
        ),
        array_row(
            "SwiGLU 256x576x1536",
            swiglu,
            *[(256, 576), (576, 1536), (576, 1536)],
            flops=4 * 256 * 576 * 1536,
            spread=0.2,
        ),
        array_row(
            "attention 1x12x1024x64",
            attention,
            *[(1, 12, 1024, 64)] * 3,
            flops=4 * 12 * 1024 * 1024 * 64,
        ),
        array_row(
            "the cost of a call: relu(x + y) 1024",
            relu_add,
            *[(1024,)] * 2,
            target=0.5,
            in_mean=False,
            work=None,
        ),
    ],
    target=1.5,
)
