"""`tw.nn`, against each block's formula in plain NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal, special

import tensorweld as tw
from tensorweld import nn
from tests.frontends.numpy.helpers import assert_gradients_match, assert_same, sample


def relu(x):
    return np.maximum(x, 0)


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def rotated(x, cos, sin):
    low, high = np.split(x, 2, -1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def convolved(x, w, combine, mode):
    return np.array([[sum(map(combine, image, taps, [mode] * 9)) for taps in w] for image in x])


def windows(x):
    return sliding_window_view(x, 2, axis=-1)[..., ::2, :]


VISIBLE = np.tri(4, dtype=bool)

# x and y are [2, 4, 6], v is [6], c is [4] and w is [6, 3]. Each row is (block, formula).
GROUPS = {
    "activations": lambda x, y, v, c, w: [
        (lambda: nn.relu(x), lambda: relu(x)),
        (lambda: nn.leaky_relu(x, 0.2), lambda: np.where(x > 0, x, 0.2 * x)),
        (lambda: nn.elu(x), lambda: np.where(x > 0, x, np.expm1(x))),
        (lambda: nn.gelu(x), lambda: x * special.ndtr(x)),
        (
            lambda: nn.gelu(x, approximate=True),
            lambda: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        ),
        (lambda: nn.silu(x), lambda: x * special.expit(x)),
        (lambda: nn.mish(x), lambda: x * np.tanh(np.log1p(np.exp(x)))),
        (lambda: nn.sigmoid(x), lambda: special.expit(x)),
        (lambda: nn.tanh(x), lambda: np.tanh(x)),
        (lambda: nn.softplus(x), lambda: np.log1p(np.exp(x))),
        (lambda: nn.hard_sigmoid(x), lambda: np.clip(x / 6 + 0.5, 0, 1)),
        (lambda: nn.hard_swish(x), lambda: x * np.clip(x / 6 + 0.5, 0, 1)),
        (lambda: nn.softmax(x, 1), lambda: special.softmax(x, 1)),
        (lambda: nn.log_softmax(x), lambda: special.log_softmax(x, -1)),
        (lambda: nn.logsumexp(x, 0), lambda: special.logsumexp(x, 0)),
        (lambda: nn.relu_add(x, v), lambda: relu(x + v)),
        (lambda: nn.add_mul(v, x, y), lambda: (v + x) * y),
        (lambda: nn.mul_add(x, v, y), lambda: x * v + y),
        (lambda: nn.add_relu_mul(x, v, 1.5), lambda: relu(x + v) * 1.5),
        (lambda: nn.sigmoid_mul(x, y), lambda: special.expit(x) * y),
        (lambda: nn.tanh_scale(x, v), lambda: np.tanh(x) * v),
    ],
    "norms": lambda x, y, v, c, w: [
        (lambda: nn.layer_norm(x, v, -v), lambda: standard(x, -1) * v - v),
        (lambda: nn.rms_norm(x, v), lambda: rms(x) * v),
        (lambda: nn.residual_layer_norm(x, y, v), lambda: standard(x + y, -1) * v),
        (lambda: nn.residual_rms_norm(x, y, v), lambda: rms(x + y) * v),
        (
            lambda: nn.batch_norm(x, c, c * c, -c, 2.0, eps=0.5),
            lambda: (x - c[:, None]) / np.sqrt(c * c + 0.5)[:, None] * -c[:, None] + 2,
        ),
        (lambda: nn.group_norm(x, 2), lambda: standard(x.reshape(2, 2, 12), 2).reshape(2, 4, 6)),
        (lambda: nn.instance_norm(x, c), lambda: standard(x, 2) * c[:, None]),
    ],
    "dense": lambda x, y, v, c, w: [
        (lambda: nn.linear(x, w, c[:3]), lambda: x @ w + c[:3]),
        (lambda: nn.linear_pair(x, w, w[::-1])[1], lambda: x @ w[::-1]),
        (lambda: nn.swiglu(x, w, w * w), lambda: x @ w * special.expit(x @ w) * (x @ (w * w))),
        (
            lambda: nn.attention(x, y, x + y, mask=VISIBLE),
            lambda: special.softmax(np.where(VISIBLE, x @ y.mT / 6**0.5, -np.inf), -1) @ (x + y),
        ),
        (lambda: nn.rope(x, w[:4], w[2:]), lambda: rotated(x, w[:4], w[2:])),
    ],
    "windows": lambda x, y, v, c, w: [
        (
            lambda: nn.conv(x, y[..., :3], c[:2], pads=1),
            lambda: convolved(x, y[..., :3], signal.correlate, "same") + c[:2, None],
        ),
        (
            lambda: nn.conv_transpose(x, y.swapaxes(0, 1)),
            lambda: convolved(x, y, signal.convolve, "full"),
        ),
        (lambda: nn.max_pool(x, 2), lambda: windows(x).max(-1)),
        (lambda: nn.average_pool(x, [2]), lambda: windows(x).mean(-1)),
        (lambda: nn.adaptive_average_pool(x, 3), lambda: windows(x).mean(-1)),
        (lambda: nn.global_average_pool(x), lambda: x.mean(-1, keepdims=True)),
    ],
}
EACH_POLICY = pytest.mark.parametrize("policy", tw.FusionPolicy)


def arguments(dtype):
    shapes = [(2, 4, 6), (2, 4, 6), (6,), (4,), (6, 3)]
    return [sample(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def side(group, which):
    rows = GROUPS[group]
    return lambda *args: [row[which]() for row in rows(*args)]


@EACH_POLICY
@pytest.mark.parametrize("group", GROUPS)
def test_a_block_computes_its_formula(group, policy):
    args = arguments(np.float32)
    assert_same(tw.jit(side(group, 0), policy=policy)(*args), side(group, 1)(*args))


@pytest.mark.slow
@EACH_POLICY
@pytest.mark.parametrize("group", GROUPS)
def test_a_block_has_the_gradient_of_its_formula(group, policy):
    args = arguments(np.float64)
    assert_gradients_match(side(group, 0), *args, reference=side(group, 1), policy=policy)


def test_blocks_run_directly_on_arrays_and_promote_as_numpy_does():
    x, counts = sample(3, 5), np.arange(5) - 2
    assert_same(nn.relu_add(x, counts), relu(x + counts))
    assert_same(nn.relu(counts), relu(counts))
    assert_same(nn.softmax(counts), special.softmax(counts))
    assert_same(nn.tanh_scale(x, 1.5), np.tanh(x) * 1.5)


def test_a_block_keeps_bfloat16():
    x = sample(3, 5).astype(ml_dtypes.bfloat16)
    assert nn.rms_norm(x, eps=1e-6).dtype == x.dtype


def test_mul_add_rounds_once():
    x = np.float32([1 + 2**-12])
    assert nn.mul_add(x, x, -(x * x)) == 2.0**-24


def test_stop_gradient_makes_a_constant():
    x = sample(5)
    assert_same(tw.grad(lambda x: (x * nn.stop_gradient(x)).sum())(x), x)


def test_direct_lowers_each_block_to_one_region():
    def layer(x, w):
        return nn.layer_norm(nn.swiglu(x, w, w))

    graph = tw.jit(layer, policy=tw.FusionPolicy.DIRECT).graph(sample(3, 5), sample(5, 7))
    assert [node.op.name for node in graph.nodes] == ["region", "region"]


def test_shapes_that_do_not_fit_are_an_input_error():
    with pytest.raises(tw.InputError, match=r"test_nn.py:\d+: matmul"):
        nn.linear(sample(3, 5), sample(7, 5))
