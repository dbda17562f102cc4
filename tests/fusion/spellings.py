"""Each formula of a pattern in several NumPy spellings, and the near misses that are not it.

A function's parameter names choose its arguments, from `SHAPES`.
"""

import inspect

import numpy as np
from scipy.special import erf, expit

import tensorweld as tw
from tests.ops.composing import normal

# Square shapes are here on purpose: they let an axis be wrong without an error.
SHAPES = {
    **dict.fromkeys(["x", "y", "z"], (5, 19)),
    **dict.fromkeys(["gamma", "beta", "mean", "var"], (19,)),
    **dict.fromkeys(["w", "u"], (19, 7)),
    **dict.fromkeys(["square", "square_too"], (7, 7)),
    **dict.fromkeys(["k", "v"], (2, 7, 5)),
    "q": (2, 3, 5),
    "mask": (3, 7),
    "b": (7,),
    "full": (5, 7),
    "image": (2, 19, 3, 5),
}


def arguments(function, dtype=np.float32):
    names = inspect.signature(function).parameters
    arrays = {name: normal(*SHAPES[name], dtype=dtype, seed=n) for n, name in enumerate(names)}
    return [np.abs(x) if name == "var" else x for name, x in arrays.items()]


def relu(x):
    return np.maximum(x, 0)


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + erf(x / 2**0.5))


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def gelu_fast(x):
    return x * (0.5 * (np.tanh(x * 0.79788 * (1 + 0.044715 * x * x)) + 1))


def row_mean(x):
    return x.mean(-1, keepdims=True)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x):
    return (x - row_mean(x)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def layer_norm_by_hand(x):
    centred = x - x.sum(-1)[..., None] / x.shape[-1]
    return (row_mean(centred * centred) + 1e-5) ** -0.5 * centred


def rms_norm(x):
    return x / np.sqrt(row_mean(x**2) + 1e-6)


def channels(x):
    return x.reshape(1, -1, 1, 1)


def batch_norm_as_scale_and_shift(x, mean, var, gamma, beta):
    scale = gamma / np.sqrt(var + 1e-5)
    return x * scale + (beta - mean * scale)


def attention_divided_last(q, k, v):
    scores = q @ k.mT
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return (e @ v) / e.sum(-1, keepdims=True)


def with_its_sum(norm, x, y):
    total = x + y
    return norm(total), total


SPELLINGS = {
    "elementwise_chain": [
        lambda x, gamma: np.sin(x) - gamma,
        lambda x, y: np.where(x > y, x, -y),
    ],
    "relu_add": [
        lambda x, y: relu(x + y),
        lambda x, y: np.maximum(0.0, np.add(y, x)),
        lambda x, y: np.where(x + y > 0, x + y, 0),
        lambda x, y: np.clip(x + y, 0, None),
        lambda x, y: (x + y) * (x + y > 0),
    ],
    "add_mul": [lambda x, y, z: (x + y) * z, lambda x, y, z: z * (y + x)],
    "mul_add": [lambda x, y, z: x * y + z, lambda x, y, z: z + np.multiply(y, x)],
    "affine": [lambda x, gamma, beta: x * gamma + beta, lambda x: 1.5 + 3 * x],
    "sigmoid_mul": [
        lambda x, y: expit(x) * y,
        lambda x, y: y * (1 / (1 + np.exp(-x))),
        lambda x: silu(x),
        lambda x: x * (np.exp(x) / (np.exp(x) + 1)),
    ],
    "tanh_scale": [
        lambda x: np.tanh(x) * 1.5,
        lambda x, gamma: gamma * np.tanh(x),
        lambda x: np.tanh(x) / 3,
    ],
    "add_relu_mul": [
        lambda x, beta, gamma: relu(x + beta) * gamma,
        lambda x, beta: 2 * np.where(beta + x < 0, 0, beta + x),
    ],
    "batch_norm": [
        lambda x, mean, var, gamma, beta: (x - mean) / np.sqrt(var + 1e-5) * gamma + beta,
        lambda x, mean, var, gamma, beta: beta + gamma * (x - mean) * (var + 1e-5) ** -0.5,
        lambda image, mean, var, gamma, beta: (
            (image - channels(mean)) * channels(gamma / np.sqrt(var + 1e-5)) + channels(beta)
        ),
        batch_norm_as_scale_and_shift,
    ],
    "layer_norm": [
        lambda x, gamma, beta: layer_norm(x) * gamma + beta,
        lambda image: layer_norm_by_hand(image),
        lambda x, gamma: gamma * (x - row_mean(x)) / x.std(-1, keepdims=True),
        lambda x: (x - row_mean(x)) / np.sqrt(row_mean(x * x) - row_mean(x) ** 2 + 1e-5),
        lambda image: layer_norm(image.reshape(2, 19, 15)).reshape(image.shape),
        lambda x: (x - row_mean(x)) / np.sqrt(x.std(-1, keepdims=True) ** 2 + 1e-5),
    ],
    "reduction_elementwise": [
        lambda x, y: np.sqrt(((x - y) ** 2).sum(-1)),
        lambda x: 2 * np.abs(x).max(0),
        lambda x: np.exp(x).min() + 1,
    ],
    "sum_div_to_mean": [
        lambda x: x.sum(1) / x.shape[1],
        lambda x: np.sum(x) / x.size,
        lambda x: x.sum(0, keepdims=True) * (1 / 5),
    ],
    "square_mean_to_variance": [
        lambda x: ((x - row_mean(x)) ** 2).mean(-1),
        lambda x: np.square(x - x.mean()).sum() / x.size,
        lambda x: x.var(axis=0),
    ],
    "softmax": [
        lambda x: softmax(x),
        lambda x: softmax(x, 0),
        lambda x: np.exp(x) / np.exp(x).sum(1)[:, None],
        lambda x: np.exp(x) * (1 / np.exp(x).sum(-1, keepdims=True)),
        lambda x: (np.exp(x).T / np.exp(x).sum(1)).T,
        lambda x: np.exp(x - tw.nn.logsumexp(x, -1, keepdims=True)),
    ],
    "matmul_bias": [
        lambda x, w, b: x @ w + b,
        lambda x, w, b: b[None] + np.dot(x, w),
        lambda x, w, b: np.einsum("ij,jk->ik", x, w) + b,
    ],
    "matmul_activation": [
        lambda x, w: relu(x @ w),
        lambda x, w: np.tanh(x @ w),
        lambda x, w: 1 / (1 + np.exp(-(x @ w))),
        lambda x, w: gelu_fast(x @ w),
        lambda x, w: 1 / (1 + np.exp(-x @ w)),
    ],
    "matmul_bias_activation": [
        lambda x, w, b: gelu(x @ w + b),
        lambda x, w, b: gelu_tanh(b + x @ w),
        lambda x, w, b: silu(x @ w + b),
        lambda x, w, b: 1 / (1 + np.exp(-x @ w - b)),
    ],
    "shared_input_matmul": [
        lambda x, w, u: (x @ w, x @ u),
        lambda x, w, u: np.dot(x, w) - np.matmul(x, u),
    ],
    "swiglu": [
        lambda x, w, u: silu(x @ w) * (x @ u),
        lambda x, w, u: (x @ u) * (x @ w) * expit(x @ w),
    ],
    "residual_rms_norm": [
        lambda x, y, gamma: rms_norm(x + y) * gamma,
        lambda x, y: with_its_sum(rms_norm, x, y),
        lambda x, y, gamma: gamma * (x + y) * (1 / np.sqrt(row_mean(np.square(x + y)) + 1e-6)),
    ],
    "residual_layer_norm": [
        lambda x, y, gamma, beta: layer_norm(x + y) * gamma + beta,
        lambda x, y: with_its_sum(layer_norm_by_hand, x, y),
    ],
    "attention": [
        lambda q, k, v, mask: softmax(q @ k.mT * 0.4 + mask) @ v,
        lambda q, k, v, mask: softmax(np.where(mask > -1, q @ k.swapaxes(1, 2) / 3, -np.inf)) @ v,
        lambda q, k, v: np.einsum("hqk,hkd->hqd", softmax(np.einsum("hqd,hkd->hqk", q, k)), v),
        attention_divided_last,
    ],
    "batch_planes": [
        lambda x, y: np.stack([np.sin(x), np.cos(y) + 1]),
        lambda x, y: np.concatenate([x * 2, y[:3] - 1]),
    ],
}

NEAR_MISSES = {
    "elementwise_chain": [lambda x, y: x.T + y.T],
    "relu_add": [lambda x, y: np.maximum(x + y, 0.5), lambda x, y: relu(x) + y],
    "add_mul": [lambda x, y, z: (x + y) / z],
    "mul_add": [lambda x, y, z: x / y + z],
    "affine": [lambda x, y, beta: x * y + beta, lambda x, gamma, y: x * gamma + y],
    "sigmoid_mul": [lambda x: 1 / (1 + np.exp(-x)), lambda x, y: y / (2 + np.exp(-x))],
    "tanh_scale": [lambda x: np.tanh(x * 1.5)],
    "add_relu_mul": [lambda x, beta, gamma: relu((x + beta) * gamma)],
    "batch_norm": [
        lambda x, gamma, beta: layer_norm(x) * gamma + beta,
        lambda x, mean, var, gamma, beta: (x - mean) / (var + 1e-5) * gamma + beta,
    ],
    "layer_norm": [
        lambda square: (square - square.mean(1)) / np.sqrt(square.var(1) + 1e-5),
        lambda x: (x - x.mean(0)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
        lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5),
        lambda x: (x - row_mean(x)) / np.sqrt(row_mean(x * x) + 1e-5),
        lambda x, y: (x - row_mean(y)) / np.sqrt(y.var(1, keepdims=True) + 1e-5),
        lambda x: (x - row_mean(x)) / x.std(1, keepdims=True, ddof=1),
    ],
    "reduction_elementwise": [lambda x: x.max(0)],
    "sum_div_to_mean": [lambda x: x.sum(1) / x.shape[0], lambda x: x.shape[1] / x.sum(1)],
    "square_mean_to_variance": [
        lambda x: (x**2).mean(-1),
        lambda x: ((x - x.mean(0)) ** 2).mean(1),
        lambda square: ((square - square.mean(1)) ** 2).mean(1),
        lambda x: ((x[:, :4] - row_mean(x)) ** 2).mean(1),
    ],
    "softmax": [
        lambda x: np.exp(x).sum(-1, keepdims=True) / np.exp(x),
        lambda square: np.exp(square) / np.exp(square).sum(1),
        lambda x, y: np.exp(x) / np.exp(y).sum(1, keepdims=True),
        lambda x: (e := np.exp(x - x.max(1, keepdims=True))) / e.sum(0),
    ],
    "matmul_bias": [lambda x, w, full: x @ w + full, lambda x, w, b: x @ w * b],
    "matmul_activation": [lambda x, w: np.sin(x @ w), lambda x, w: relu(x) @ w],
    "matmul_bias_activation": [
        lambda x, w, full: relu(x @ w + full),
        lambda x, w, b: relu(x @ w) + b,
        lambda x, w, b: 0.5 * (x @ w + b) * (1 + erf(x @ w + b)),
    ],
    "shared_input_matmul": [lambda x, y, w, u: x @ w + y @ u],
    "swiglu": [
        lambda x, y, w, u: silu(x @ w) * (y @ u),
        lambda x, w, u: expit(x @ w) * (x @ u),
    ],
    "residual_rms_norm": [lambda x, y: rms_norm(x) + y, lambda x, y: layer_norm(x + y)],
    "residual_layer_norm": [lambda x, beta: layer_norm(x + beta), lambda x, y: layer_norm(x * y)],
    "attention": [
        lambda q, k, v: softmax(q @ k.mT, -2) @ v,
        lambda square, square_too: softmax(square @ square_too.T).T @ square,
        lambda x, w: softmax(x) @ w,
    ],
}


def flattened(table):
    return {f"{name}-{n}": (name, f) for name, group in table.items() for n, f in enumerate(group)}
