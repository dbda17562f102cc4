"""What the result does not use contributes exactly zero to a gradient."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.autodiff import gradients
from tensorweld.ir.node import constant
from tensorweld.ops import conv, maps
from tests.autodiff.test_derivatives import CASES
from tests.frontends.numpy.helpers import assert_gradients_match, sample
from tests.ops.composing import evaluate, graph_of, normal

# In these a derivative is 0 by its value, which drops nothing.
ZERO_BY_VALUE = {"powers at zero", "cast", "mix", "recurrence", "cos", "cosh", "fmod", "mod"}
SELECTED = {name: case for name, case in CASES.items() if name not in ZERO_BY_VALUE} | {
    "plain conv": (lambda x, w: conv.conv(x, w, strides=3), normal(2, 3, 11), normal(5, 3, 2)),
    "depthwise": (lambda x, w: conv.conv(x, w, groups=3), normal(2, 3, 7), normal(6, 1, 2)),
}


def steep_at(x, places):
    """`x` itself, but with an infinite derivative at these places."""
    nothing = x - maps.stop_gradient(x)
    return x + maps.sqrt(maps.where(constant(places), nothing, 0))


@pytest.mark.parametrize("share", [0, 0.15, 0.6])
@pytest.mark.parametrize("name", SELECTED)
def test_every_op_leaves_out_the_elements_that_it_does_not_use(name, share):
    function, *arrays = SELECTED[name]
    outputs = graph_of(function, *arrays).outputs
    taken = [np.asarray(np.random.default_rng(5).random(y.shape) < share) for y in outputs]

    def gradient(*xs, unused=None):
        results = function(*(xs if unused is None else map(steep_at, xs, unused)))
        results = results if isinstance(results, list) else [results]
        ys = [maps.where(constant(mask), y, 0) for mask, y in zip(taken, results, strict=True)]
        return [*gradients(ys, [constant(normal(*y.shape, seed=3)) for y in ys], xs), xs[0]]

    wanted = evaluate(gradient, *arrays)[:-1]
    unused = [np.asarray(x == 0) for x in wanted]
    found = evaluate(lambda *xs: gradient(*xs, unused=unused), *arrays)[:-1]
    for pair in zip(found, wanted, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-9, equal_nan=False)


def overwritten(x):
    t = np.sqrt(x)
    t[0], t[[1, 2], [0, 0]] = 0, 1
    return t


SIGNS = np.array([[-1, 1, -1, -1, 1], [-1, 1, 1, 1, 1], [-1, 1, 1, 1, 1]])
X, W = SIGNS * (0.5 + np.abs(sample(3, 5, dtype=float))), sample(5, 7, dtype=float)
FORMULAS = """
    np.where(x > 0, np.tanh(np.log(x) * w[:, 0]) ** 2, x * x)
    np.select([x > 1, x > 0], [np.sqrt(x - 1), np.log(x)], 0)
    np.where(x > 0, np.where(x < 1, np.arcsin(x), np.sqrt(x - 1)), 0)
    np.where(x[:, :1] < 0, 0, np.sqrt(x) * w[:, 1])
    np.maximum(np.log(x * (x > 0)) * w[0, 0] ** 2, -3)
    np.clip(1 / (x * (x > 0)), 0, 9)
    np.log(x * (x > 0)).max(1)
    np.fmax(np.sqrt(x), w[:, 2])
    np.sum(np.sqrt(x) * w[:, 3], where=x > 0)
    np.nanmean(np.log(x), 1)
    np.nan_to_num(np.log(x))
    np.sqrt(x).T.reshape(15)[[3, 5, 14]]
    np.concatenate([np.sqrt(x), x])[1:, 1:]
    np.sort(np.log(x), 1)[:, :2]
    np.triu(np.sqrt(x[1:]), 1)
    np.cumprod(np.sqrt(x[1:, ::-1]), 1)[:, :4]
    np.cumsum(np.sqrt(x[::-1, 1:]), 0)[:2]
    np.where(x[:, 2:3] > 0, np.tanh(np.sqrt(x[:, 1:]) @ w[1:]), 0)
    (w[:, :3] @ np.sqrt(x))[:, 1::3]
    np.sqrt(x[:, 1:]).prod(1)[1:]
    overwritten(x)
""".strip().splitlines()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_selections_hide_nan_and_infinity_from_compiled_gradients():
    function = eval(f"lambda x, w: [{', '.join(FORMULAS)}]")
    assert_gradients_match(function, X, W)


def test_higher_derivatives_leave_the_other_arm_out_for_any_size():
    def derivative(function):
        return tw.grad(lambda x: function(x).sum())

    third = derivative(derivative(derivative(lambda x: np.where(x > 0, np.log(x), x**3)[1:])))
    for x in ([np.nan, -2, 0, 2], [np.inf, 0.5, -1, 0, 1]):
        wanted = [0, *(2 / t**3 if t > 0 else 6 for t in x[1:])]
        np.testing.assert_allclose(third(np.array(x)), wanted, equal_nan=False)


def test_rows_with_missing_data_leave_the_weights_gradient_alone():
    def loss(w, data):
        return np.where(np.isnan(data).any(-1), 0, (np.maximum(data @ w, 0) ** 2).sum(-1)).sum()

    gradient = tw.grad(loss)
    for rows in (3, 9):
        data = sample(2, rows, 5, dtype=float)
        data[1, 2, 3] = np.nan
        whole = data[~np.isnan(data).any(-1)]
        np.testing.assert_allclose(gradient(W, data), 2 * whole.T @ np.maximum(whole @ W, 0))


def test_nan_that_is_used_stays_in_the_gradient():
    def gradient(function, *x):
        return tw.grad(lambda x: function(x).sum())(np.array(x))

    assert np.isnan(gradient(lambda x: np.maximum(np.sqrt(x), 0), -1.0)).all()
    assert np.isnan(gradient(lambda x: np.where(x < 1, np.sqrt(x) ** 2, 0), 0.0)).all()
    np.testing.assert_array_equal(gradient(lambda x: np.log(x).max(), -1.0, 2.0), [-1, 0])


def test_a_custom_derivative_loses_only_its_nan():
    root = tw.custom_op(derivative=lambda grad, result, x: grad / (2 * result))(lambda x: x**0.5)
    centred = tw.custom_op(derivative=lambda grad, result, x: grad - grad.mean())(lambda x: x * 1)
    x = np.array([-1.0, 4.0])
    for op, wanted in [(root, [0, 0.25]), (centred, [-0.5, 0.5])]:
        found = tw.grad(lambda x, op=op: np.where(x > 0, op(x), 0).sum())(x)
        np.testing.assert_array_equal(found, wanted)


def test_a_loss_over_labels_needs_no_masks():
    def loss(w, x, labels):
        scores = tw.nn.log_softmax(np.tanh(x @ w) @ w.T)
        return np.take_along_axis(scores, labels[:, None], 1).mean()

    graph = tw.grad(loss).graph(W, X, np.array([4, 0, 2]))
    assert not [node for node in graph.nodes if node.op is maps.where]
