"""`tw.vmap` and `tw.jvp`, with each other and with `tw.grad`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample

X, W = sample(7, 5, dtype=float), sample(5, 3, dtype=float)


def looped(function, in_axes, out_axis=0):
    def mapped(*args):
        pairs = list(zip(args, in_axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        examples = (
            [x if axis is None else x.take(n, axis) for x, axis in pairs] for n in range(count)
        )
        return np.stack([function(*example) for example in examples], out_axis)

    return mapped


def difference(function, args, directions, step=1e-6):
    above, below = (
        function(*(x + h * v for x, v in zip(args, directions, strict=True))) for h in (step, -step)
    )
    return (above - below) / (2 * step)


def loss(w, x):
    return (np.tanh(x @ w) ** 2).sum()


def test_a_batch_of_vectors_is_one_product_at_any_size():
    mapped = tw.vmap(lambda x, w, scale: np.tanh(x @ w) * scale, in_axes=(0, None, None))
    for count in (7, 4, 9, 0):
        x = sample(count, 5, dtype=float)
        assert_same(mapped(x, W, count + 0.5), np.tanh(x @ W) * (count + 0.5))
    assert len(mapped.compilations) == 2
    assert [kernel.on_host for kernel in mapped.report(X, W, 1.0).kernels] == [False]


def test_axes_follow_containers_and_keywords():
    def function(params, *, shift):
        return {"y": params["x"][::-1] + shift, "same": (params["w"].sum(), 2), "none": None}

    out_axes = {"y": -1, "same": (None, 0), "none": None}
    found = tw.vmap(function, [{"x": 1, "w": None}], out_axes)({"x": X, "w": W}, shift=X[0])
    assert_same(found, {"y": X[::-1] + X[0], "same": (W.sum(), np.full(5, 2)), "none": None})


def test_gradients_of_each_example_and_of_a_batch():
    each = tw.vmap(tw.grad(loss), (None, 0))(W, X)
    assert_same(each, looped(tw.grad(loss), (None, 0))(W, X))
    assert_same(tw.grad(lambda w: tw.vmap(loss, (None, 0))(w, X).sum())(W), each.sum(0))


def test_maps_nest_and_see_each_others_examples():
    distances = tw.vmap(lambda a: tw.vmap(lambda b: np.linalg.norm(a - b))(X[:4]))(X)
    assert_same(distances, np.linalg.norm(X[:, None] - X[:4], axis=-1))


def test_a_jacobian_and_a_hessian_from_tangents():
    def column(function):
        return lambda v: tw.jvp(function, (X[0],), (v,))[1]

    jacobian = tw.vmap(column(lambda x: np.tanh(x @ W)), out_axes=1)(np.eye(5))
    assert_same(jacobian, (1 - np.tanh(X[0] @ W) ** 2)[:, None] * W.T)
    hessian = tw.vmap(column(tw.grad(lambda x: (x**3).sum())))(np.eye(5))
    assert_same(hessian, np.diag(6 * X[0]))
    assert tw.grad(lambda t: tw.jvp(lambda s: s**3, (t,), (1.0,))[1])(2.0) == 12
    assert tw.jvp(lambda t: t * tw.jvp(lambda s: s * t, (t,), (1.0,))[1], (3.0,), (1.0,)) == (9, 6)


def test_tangents_follow_containers_and_none_holds_a_primal():
    def function(params, count):
        return {"y": params["a"] ** count * params["b"], "at": params["a"].argmax(), "one": 1.0}

    value, slope = tw.jvp(function, ({"a": X, "b": 2.0}, 3), ({"a": X, "b": None}, None))
    assert_same(value["y"], 2 * X**3)
    assert_same(slope, {"y": 6 * X**3, "at": None, "one": np.float64(0)})


def test_what_is_not_used_spoils_no_tangent_and_needs_no_derivative():
    def function(x):
        return np.where(x > 0, np.sqrt(x), 0) * tw.nn.stop_gradient(
            np.linalg.matrix_rank(np.diag(x)) / 2
        )

    assert tw.jvp(function, [np.array([-1.0, 0, 4])], [np.ones(3)])[1].tolist() == [0, 0, 0.25]


def test_a_custom_derivative_is_kept():
    @tw.custom_op(derivative=lambda grad, result, x, scale: (grad * scale * 2, (grad * x).sum()))
    def rounded(x, scale):
        return np.round(x) * scale

    mapped = tw.vmap(rounded, (0, None))
    by_x, by_scale = tw.grad(lambda x, s: mapped(x, s).sum(), (0, 1))(X, np.float64(3))
    assert_same((by_x, by_scale), (np.full_like(X, 6), X.sum()))
    assert_same(tw.jvp(mapped, (X, np.float64(3)), (X, None))[1], X * 6)


def test_an_index_out_of_range_fails_the_call():
    mapped = tw.vmap(lambda row, n: row[n])
    assert_same(mapped(X, np.arange(7) - 3), X[np.arange(7), np.arange(7) - 3])
    with pytest.raises(IndexError):
        mapped(X, np.arange(7))


def test_sizes_may_depend_on_an_example_until_the_result():
    def function(row):
        return np.unique(row.round()).sum() + row

    assert_same(tw.vmap(function)(X), looped(function, [0])(X))
    with pytest.raises(tw.UnsupportedError, match="cannot be stacked"):
        tw.vmap(lambda row: np.unique(row))(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.vmap(np.add)(X, X[:3]), "one size"),
        (lambda: tw.vmap(np.add, (0,))(X, X), "does not fit the 2 positional"),
        (lambda: tw.vmap(np.add)(X, 1.0), "single number"),
        (lambda: tw.vmap(np.sin, None)(X), "needs an argument"),
        (lambda: tw.vmap(np.sin, 2)(X), "out of range"),
        (lambda: tw.vmap(np.sin, "rows"), "takes axes"),
        (lambda: tw.vmap(np.sin, 0, None)(X), "differs between"),
        (lambda: tw.jvp(np.sin, X, X), "tuple of primals"),
        (lambda: tw.jvp(np.sin, [X], [X[0]]), "tangent has shape"),
        (lambda: tw.jvp(np.sin, [np.arange(3)], [X[0]]), "only floats"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(tw.InputError, match=message):
        call()


STEPS = [
    lambda x, y: np.tanh(x @ y),
    lambda x, y: x.T * np.sin(y[0]),
    lambda x, y: np.where(x > y, x, y[::-1] / 2),
    lambda x, y: np.cumsum(x, 1) - y.max(0),
    lambda x, y: np.sort(x, 0) * y.mean(),
    lambda x, y: x[y[0].argsort()] + np.eye(3),
    lambda x, y: np.concatenate([x[1:], np.prod(np.cos(y), 0, keepdims=True)]),
    lambda x, y: np.linalg.solve(np.tanh(y) + 4 * np.eye(3), x),
    lambda x, y: (np.fft.fft(x) * np.exp(1j * y)).imag,
    lambda x, y: np.einsum("ii,jk->kj", y, x) / 3,
    lambda x, y: np.pad(x, 1, "reflect")[:3, 2:] * np.linalg.slogdet(y + 5 * np.eye(3))[1],
]
AXES = st.sampled_from([0, 1, -1, None])


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(range(len(STEPS))), min_size=1, max_size=3), AXES, AXES, AXES)
def test_random_programs_against_loops_and_differences(steps, first, second, out_axis):
    def function(x, y):
        for step in steps:
            x = STEPS[step](x, y)
        return x

    axes, out_axis = (0 if first is second is None else first, second), out_axis or 0
    args, directions = (
        [
            sample(3, 3, dtype=float, seed=seed + n)
            if axis is None
            else np.moveaxis(sample(5, 3, 3, dtype=float, seed=seed + n), 0, axis)
            for n, axis in enumerate(axes)
        ]
        for seed in (0, 2)
    )
    plain = looped(function, axes, out_axis)
    slope = difference(plain, args, directions)
    outside = tw.jvp(tw.vmap(function, axes, out_axis), args, directions)
    inside = tw.vmap(lambda *xs: tw.jvp(function, xs[:2], xs[2:]), axes * 2, out_axis)
    for found in (outside, inside(*args, *directions)):
        np.testing.assert_allclose(found, (plain(*args), slope), 1e-5, 1e-6)
