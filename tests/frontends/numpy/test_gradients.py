"""Gradients through the public API, against finite differences in float64."""

import dataclasses
import math
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_gradients_match, assert_same, sample

# x is [3, 5] and v is [5]; p is x made to lie between 0.1 and 0.9.
FORMULAS = {
    "arithmetic": """
        x + v; v - x; x * v; x / (v * v + 1); -x; x**2; x**3; p**v; 2**x; p**0.5; p**-1; abs(x)
        x % 0.7; np.fmod(x * 3, p); x // 0.7; np.maximum(x, v); np.fmin(x, v); np.copysign(x, v)
        np.clip(x, -0.5, v); np.where(x > v, x * v, v); np.sign(x) * x; np.floor(x) * v
    """,
    "functions": """
        np.exp(x); np.expm1(x); np.exp2(x); np.log(p); np.log1p(p); np.log2(p); np.log10(p)
        np.sqrt(p); np.cbrt(x); np.sin(x); np.cos(x); np.tan(p); np.tanh(x); np.sinh(x); np.cosh(x)
        np.arcsin(p); np.arccos(p); np.arctan(x); np.arcsinh(x); np.arccosh(p + 1); np.arctanh(p)
        np.arctan2(x, v); np.hypot(x, v); np.logaddexp(x, v); np.sinc(x); special.erf(x)
        special.erfc(x); special.expit(x); special.logit(p); special.xlogy(x, p); np.ldexp(x, 3)
    """,
    "reductions": """
        x.sum(0); x.mean(); x.prod(1); x.max(1); x.min(); x.var(0); x.std(1, ddof=1); np.ptp(x)
        np.linalg.norm(x, axis=1); np.linalg.norm(v, 3); x.cumsum(1); np.cumprod(x, 0); np.sort(x)
        np.median(x, 1); np.average(x, 1, v * v); np.nanmean(np.where(x > 0, np.nan, x))
    """,
    "rearranging": """
        x.T; x.reshape(5, 3); x[::-1, 1::2]; x[[0, 2, 0], [1, 1, 1]]; x[:, None] * v; np.diag(x)
        np.concatenate([x, v[None]]); np.stack([v, v * v]); np.pad(x, 2, 'reflect'); np.pad(v, 1)
        np.tile(v, 2); np.repeat(x, 2, 1); np.roll(x, 2); np.triu(x); np.diff(x); written(x, v)
        np.take_along_axis(x, x.argsort(), 1); np.broadcast_to(v, (2, 5)); np.array([v[0], x[1, 1]])
    """,
    "products": """
        x @ v; x.T @ x; v @ v; np.outer(v, v); np.einsum('ij,j,kj->ik', x, v, x); np.kron(v, x)
        np.convolve(v, x[0]); np.trace(x); np.interp(x, np.arange(5) - 2, v); np.polyval(v, x)
    """,
}


def written(x, v):
    t = x * 2
    t[1:] *= v
    t[[0, 0], [1, 1]] = v[:2]
    np.add.at(t, ([2, 2], [0, 0]), v[2:4])
    t[t > 3] = 0
    return t


@pytest.mark.parametrize("group", FORMULAS)
def test_what_numpy_users_write_has_the_right_gradient(group):
    from scipy import special

    texts = [text for line in FORMULAS[group].strip().splitlines() for text in line.split(";")]
    source = f"lambda x, v: (lambda p: [{', '.join(texts)}])(0.5 + 0.4 * np.tanh(x))"
    function = eval(source, {"np": np, "special": special, "written": written})
    assert_gradients_match(function, sample(3, 5, dtype=float), sample(5, dtype=float))


def test_a_gradient_has_the_containers_and_dtypes_of_its_argument():
    @dataclasses.dataclass
    class Layer:
        weight: np.ndarray
        shift: float

    def loss(params, x):
        layer, [scale] = params["layer"], params["scales"]
        return ((x @ layer.weight + layer.shift) * scale).sum()

    x, weight = sample(3, 5), sample(5, 7)
    params = {"layer": Layer(weight, 0.5), "scales": [2.0], "unused": sample(2), "absent": None}
    value, gradient = tw.value_and_grad(loss)(params, x)
    assert_same(value, loss(params, x))
    assert_same(gradient["layer"].weight, np.tile(2 * x.sum(0)[:, None], 7))
    assert gradient["layer"].shift == 42
    assert gradient["scales"] == [pytest.approx(value / 2)]
    assert_same(gradient["unused"], np.zeros(2, np.float32))
    assert gradient["absent"] is None


def test_argnums_and_auxiliary_results():
    def loss(x, y, power=2):
        return (x**power * y).sum(), {"largest": x.max()}

    x, y = sample(7), sample(7, seed=1)
    (by_y, by_x), aux = tw.grad(loss, argnums=(-1, 0), has_aux=True)(x, y, power=3)
    assert_same((by_y, by_x, aux), (x**3, 3 * x**2 * y, {"largest": x.max()}))


def test_gradients_nest_to_higher_orders():
    third = tw.grad(tw.grad(tw.grad(lambda t: np.sin(t) * t)))
    assert third(0.7) == pytest.approx(-3 * math.sin(0.7) - 0.7 * math.cos(0.7), rel=1e-12)

    def hessian_times(x, direction):
        return tw.grad(lambda y: tw.grad(lambda z: (z**4).sum())(y) @ direction)(x)

    x, direction = sample(5, dtype=float), sample(5, dtype=float, seed=1)
    assert_same(tw.jit(hessian_times)(x, direction), 12 * x**2 * direction)


def test_an_inner_gradient_treats_the_outer_variable_as_a_constant():
    assert tw.grad(lambda x: x * tw.grad(lambda y: x + y)(x))(3.0) == 1


def test_vjp_uses_the_values_that_it_was_given():
    x, weight = sample(3, 5), sample(5, 7)
    kept, cotangent = (x.copy(), weight.copy()), sample(3, 7)

    def layer(x):
        return {"y": np.tanh(x @ weight), "label": x.argmax()}

    expected = (cotangent * (1 - layer(x)["y"] ** 2) @ weight.T,)
    inside = tw.jit(lambda x: tw.vjp(layer, x)[1]({"y": cotangent, "label": None}))
    assert_same(inside(x), expected)
    result, pull_back = tw.vjp(layer, x)
    assert_same(result, layer(x))
    x[:], weight[:] = 0, 0
    assert_same(pull_back({"y": cotangent, "label": None}), expected)
    with pytest.raises(tw.InputError, match="shape"):
        pull_back({"y": kept[0], "label": None})


def test_a_gradient_taken_anew_in_a_loop_compiles_once():
    x = sample(7)
    for seed in range(3):
        y = sample(7, seed=seed)
        gradient = tw.grad(lambda x: (x * y).sum())  # noqa: B023
        assert_same(gradient(x), y)
    assert gradient.compilations == ["the first call"]


def test_a_gradient_keeps_the_static_arguments_of_a_jitted_function():
    loss = tw.jit(lambda x, axis: x.max(axis).sum(), static="axis")
    x = sample(3, 5)
    assert_same(tw.grad(loss)(x, 1), (x == x.max(1, keepdims=True)).astype(np.float32))


def test_a_gradient_pickles():
    assert_same(pickle.loads(pickle.dumps(tw.grad(np.sum)))(sample(3)), np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x * 2, sample(3), r"one float, not float32 of shape \(3,\)"),
        (lambda x: (x.sum(), 1), sample(3), "one float, not tuple"),
        (lambda x: x.argmax(), sample(3), "one float, not int64"),
        (lambda x: x.sum() * 1.0, np.arange(3), "only floats have gradients"),
        (lambda x: math.gamma(x), 1.0, "np.sqrt, in place of the math module"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with pytest.raises(tw.TensorweldError, match=message):
        tw.grad(function)(argument)


def test_python_may_branch_on_a_number_that_is_differentiated():
    slope = tw.grad(lambda t: t * t if t > 0 else -3 * t)
    assert [slope(2.0), slope(-1.0), slope(4.0)] == [4, -3, 8]


def test_the_training_example_reaches_its_loss():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train.py"))
    assert example["train"]() < example["TARGET_LOSS"]
    assert example["step"].compilations == ["the first call"]


def scattered_product(x):
    totals = np.ones_like(x, shape=2)
    np.multiply.at(totals, [1, 1, 0, 1, 1], x)
    return totals[1] * x[2]


@pytest.mark.parametrize("product", [np.prod, lambda x: np.cumprod(x)[-1], scattered_product])
def test_a_product_with_many_zeros_has_a_derivative_by_all_of_them(product):
    def by(position, function):
        return lambda x: tw.grad(function)(x)[position]

    for position in (4, 0, 1):
        product = by(position, product)
    assert tw.jit(product)(np.array([0.0, 0.0, 5.0, 7.0, 0.0])) == 35
