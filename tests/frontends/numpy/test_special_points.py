"""Derivatives where a function's code takes a special path, and NaN beside padding."""

import math

import numpy as np
import pytest
from scipy import special

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, evaluating, sample

INF, NAN, PI = np.inf, np.nan, np.pi


def slope(function, order=1):
    inner = function if order == 1 else slope(function, order - 1)
    return tw.grad(lambda x: inner(x).sum())


def mixed(x):
    """The derivative of t**x by t, at t = 2."""
    return tw.grad(lambda t: (t**x).sum())(np.full_like(x, 2))


KNOTS, HEIGHTS = np.array([0.0, 1, 3]), np.array([1.0, 3, 2])
SLOPES = {
    "sinc": (np.sinc, [0, 1e-9, 1], [0, -(PI**2) / 3 * 1e-9, -1]),
    "sinc twice": (slope(np.sinc), [0, 1e-7], [-(PI**2) / 3] * 2),
    "sinc four times": (slope(np.sinc, 3), [0], [PI**4 / 5]),
    "xlogy by x": (lambda x: special.xlogy(x, 3), [0, 2], [math.log(3)] * 2),
    "xlogy by y": (lambda y: special.xlogy(np.array([0, 0, 3.0]), y), [0, 2, 2], [0, 0, 1.5]),
    "xlogy by both": (slope(lambda x: special.xlogy(x, x + 2)), [0], [1]),
    "xlog1py by x": (lambda x: special.xlog1py(x, 2), [0], [math.log(3)]),
    "xlog1py by y": (lambda y: special.xlog1py(0, y), [-1, 2], [0, 0]),
    "weights": (lambda b: special.logsumexp(np.log([1, 2, 5]), b=b), [2, 1, 0], [0.25, 0.5, 1.25]),
    "unweighted": (
        lambda a: special.logsumexp(a, b=np.eye(4)[0]),
        [1, 900, INF, NAN],
        [1, 0, 0, 0],
    ),
    "powers twice": (slope(lambda x: x[:, None] ** np.arange(4.0)), [0, 1], [2, 8]),
    "power by both": (mixed, [0], [0.5]),
    "remainder": (lambda x: x % 2 + x % -2, [-4, 0, 4], [2, 2, 2]),
    "modf": (lambda x: np.modf(x)[0], [-3, 0, 3], [1, 1, 1]),
    "nextafter": (lambda x: np.nextafter(x, 5), [-3, 0, 5], [1, 1, 1]),
    "spacing": (np.spacing, [-3, 1.5], [0, 0]),
    "cbrt": (np.cbrt, [0, -8, INF], [INF, 1 / 12, 0]),
    "arcsin": (np.arcsin, [-1, 0, 1], [INF, 1, INF]),
    "arccos": (np.arccos, [-1, 0, 1], [-INF, -1, -INF]),
    "arcsinh": (np.arcsinh, [0, -1e200], [1, 1e-200]),
    "log2": (np.log2, [0, 1, INF], [INF, 1 / math.log(2), 0]),
    "logit": (special.logit, [1e-30, 0.25, 0.5], [1e30, 16 / 3, 4]),
    "elu": (tw.nn.elu, [1000, 0], [1, 1]),
    "interp": (lambda x: np.interp(x, KNOTS, HEIGHTS), [-1, 0, 1, 3], [0, 2, -0.5, -0.5]),
    "norms": (lambda x: np.linalg.norm(x) + np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "hypot": (lambda x: np.hypot(x, x), [0, 1], [0, math.sqrt(2)]),
    "std": (lambda x: x.std() + np.nanstd(x), [2, 2, 2], [0, 0, 0]),
    "cumprod": (np.cumprod, [1e-200, 1e-200, 1e200], [2, 1, 0]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_special_path_keeps_the_derivative(name):
    function, x, wanted = SLOPES[name]
    np.testing.assert_allclose(slope(function)(np.array(x, float)), wanted, 1e-12, equal_nan=False)


def test_a_box_on_whole_pixels_has_a_derivative_and_spreads_no_nan():
    frame = np.arange(7 * 9, dtype=np.float32).reshape(7, 9, 1)
    box = np.array([[2, 1, 5, 3]], np.float32)
    by_box = tw.grad(lambda box: tw.image.crop_resize(frame, box, (3, 5))[0, 1, 1, 0])(box)
    np.testing.assert_allclose(by_box[0, :2], [1, 9])
    frame[2, 4] = NAN
    np.testing.assert_array_equal(tw.image.crop_resize(frame, box, (3, 5))[0], frame[1:4, 2:7])


SLIDING = [
    f"np.{name}({operands}, {mode!r})"
    for name in ("convolve", "correlate")
    for operands in ("a, v", "v, a")
    for mode in ("full", "same", "valid")
]
MASKING = """
    np.tril(m); np.triu(m, 1); np.diag(v, 1); np.diag(m); np.trace(m); np.gradient(m); np.cov(m)
    np.interp(np.arange(-1, 8) / 2, np.arange(len(v)), v); np.pad(v, 2); np.einsum('ii', m[:, :3])
    np.linalg.matrix_power(m[:, :3], 0); np.sum(m, 0, where=m < 9); np.trapezoid(m); np.diff(m)
""".replace("\n", ";")


def test_nan_and_infinity_reach_just_the_outputs_that_they_reach_in_numpy():
    texts = [*SLIDING, *filter(None, map(str.strip, MASKING.split(";")))]
    function = evaluating(texts, "a, v, m")
    jitted = tw.jit(function)
    for special_value in (NAN, INF, -INF):
        for places in ([0], [1], [3], [1, 2]):
            a, v, m = (sample(*shape, dtype=float) for shape in [(7,), (4,), (3, 5)])
            v[places] = m[1, places] = special_value
            assert_matches_numpy(function, a, v, m, jitted=jitted)
