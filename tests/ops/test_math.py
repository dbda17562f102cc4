from math import erfc

import numpy as np
import pytest
from scipy import special

from tensorweld.ops import math
from tests.ops.composing import evaluate, normal

UNARY = {
    math.tan: np.tan,
    math.asin: np.arcsin,
    math.acos: np.arccos,
    math.atan: np.arctan,
    math.sinh: np.sinh,
    math.cosh: np.cosh,
    math.asinh: np.arcsinh,
    math.acosh: np.arccosh,
    math.atanh: np.arctanh,
    math.exp2: np.exp2,
    math.log2: np.log2,
    math.log10: np.log10,
    math.cbrt: np.cbrt,
    math.rsqrt: lambda x: 1 / np.sqrt(x),
    math.erfc: lambda x: np.array([erfc(value) for value in x]),
}
FLOATS = [np.float16, np.float32, np.float64]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype, count=3000):
    limits, random = np.finfo(dtype), np.random.default_rng(1)
    edges = [0, 1, 0.5, 3, 20, 89, 710.2, np.inf, np.nan, limits.max, limits.smallest_subnormal]
    everywhere = 2.0 ** random.uniform(limits.minexp - limits.nmant, limits.maxexp, count)
    near_one = 1 + normal(count) * 10.0 ** random.uniform(-8, 0, count)
    values = np.concatenate([edges, everywhere, near_one, random.uniform(0, 30, count)])
    return np.concatenate([values, -values]).astype(dtype)


def pairs(dtype):
    values = samples(dtype, 20)
    return tuple(np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(values, values))


def assert_within_ulps(found, exact, ulps, name=""):
    rounded = exact.astype(found.dtype)
    special_value = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(found[special_value], rounded[special_value], name)
    assert (np.signbit(found) == np.signbit(rounded))[exact == 0].all(), name
    spacing = np.spacing(np.abs(rounded) / 2).astype(exact.dtype) * 2
    assert (np.abs(found - exact) / spacing)[~special_value].max() <= ulps, name


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_functions_are_within_a_few_ulps(dtype):
    x = samples(dtype)
    results = evaluate(lambda x: [function(x) for function in UNARY], x, native=True)
    for (function, oracle), found in zip(UNARY.items(), results, strict=True):
        assert_within_ulps(found, oracle(x.astype(np.longdouble)), 6, function.__name__)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    limits = np.finfo(dtype)
    twos = np.arange(limits.minexp - limits.nmant, limits.maxexp).astype(dtype)
    tens, roots = np.arange(-30, 31).astype(dtype), np.arange(-200, 200).astype(dtype)
    arguments = [np.exp2(twos), np.array([f"1e{n:.0f}" for n in tens], dtype), roots**3]
    found = evaluate(
        lambda a, b, c: [math.log2(a), math.log10(b), math.cbrt(c)], *arguments, native=True
    )
    for result, wanted in zip(found, (twos, tens, roots), strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", FLOATS)
def test_hypot_and_logaddexp_do_not_overflow(dtype):
    x, y = pairs(dtype)
    length, total = evaluate(
        lambda x, y: [math.hypot(x, y), math.logaddexp(x, y)], x, y, native=True
    )
    assert_within_ulps(length, np.hypot(x.astype(np.longdouble), y), 2)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(total, np.logaddexp(x, y), rtol=4 * eps, atol=2 * eps)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint8, np.int64])
def test_exact_functions_have_numpys_values(dtype):
    if dtype in FLOATS:
        x, y = pairs(dtype)
    else:
        values = np.array([*range(-9, 10), np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
        x, y = values[:, None], values
    binary = ["floor_divide", "mod", "fmax", "fmin"]
    unary = ["sign", "signbit", "isnan", "isinf", "isfinite"]
    calls = [(name, 2) for name in binary] + [(name, 1) for name in unary]
    results = evaluate(
        lambda *xs: [getattr(math, name)(*xs[:n]) for name, n in calls], x, y, native=True
    )
    for (name, count), found in zip(calls, results, strict=True):
        wanted = getattr(np, name)(*(x, y)[:count])
        np.testing.assert_array_equal(found, wanted, name, strict=True)
        if name in ("floor_divide", "mod", "sign"):
            assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all(), name


def test_clip_keeps_nan_and_lets_the_upper_bound_win():
    x = np.array([-3, 0.5, 4, np.nan])
    found = evaluate(lambda x: [math.clip(x, 0, 1), math.clip(x, 2, 1), math.clip(x, high=1)], x)
    np.testing.assert_array_equal(found, [x.clip(0, 1), x.clip(2, 1), x.clip(None, 1)])


@pytest.mark.parametrize("axes", [None, 1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_variance_and_logsumexp(axes, keepdims):
    x = normal(3, 5, 7) + 1000
    found = evaluate(lambda x: math.variance(x, axes, keepdims, correction=1), x)
    np.testing.assert_allclose(found, x.var(axes, ddof=1, keepdims=keepdims), strict=True)
    x[0, :, 0], x[1, 2, 3] = -np.inf, np.inf
    found = evaluate(lambda x: math.logsumexp(x, axes, keepdims), x)
    np.testing.assert_allclose(found, special.logsumexp(x, axes, keepdims=keepdims), strict=True)
