"""Functions that are spelled out in other traced ones, against NumPy's and SciPy's own."""

import numpy as np
import pytest
import scipy
from scipy import special
from scipy.special import softmax

import tensorweld as tw
from tests.frontends.numpy.helpers import (
    assert_gradients_match,
    assert_matches_numpy,
    evaluating,
    sample,
)

X, Y = sample(3, 5), sample(3, 5, seed=1)


def test_numpy_functions():
    expressions = [
        "np.corrcoef(x)",
        "np.corrcoef(x[0], y[0])",
        "np.corrcoef(x, y, rowvar=False)",
        "np.digitize(x, [-1, 0, 1])",
        "np.digitize(np.round(x), [1, 0, -1], right=True)",
        "np.digitize(x, np.sort(y[0]))",
        "np.delete(x, 1, 0)",
        "np.delete(x, [0, -1], axis=1)",
        "np.delete(x, slice(None, None, 2))",
        "np.block([[x, y[:, :2]], [y[0], np.ones(1), 3]])",
        "np.block([x[0], 1.0])",
        "np.unravel_index(x.argmax(), x.shape)",
        "np.unravel_index(x.argsort(None), (5, 1, 3))",
        "np.apply_along_axis(lambda row: row.max() - row, 0, x)",
        "np.apply_along_axis(np.sum, -1, x)",
        "np.logaddexp.reduce(x * 100)",
        "np.logaddexp.reduce(x, axis=1, keepdims=True)",
        "np.r_[x[0], 1.5, y[1]]",
        "np.r_[x, y]",
        "np.r_[0:3, x[0]]",
        "np.c_[x, y[:, 0], np.ones(3)]",
        "np.c_[x[0], y[0]]",
    ]
    assert_matches_numpy(evaluating(expressions, "x, y"), X, Y)


@pytest.mark.parametrize("index", [-1, 6])
def test_unravel_index_refuses_an_index_out_of_range(index):
    with pytest.raises(tw.InputError, match="out of range"):
        tw.jit(lambda flat: np.unravel_index(flat, (2, 3)))(np.array([0, index]))


def normalised(x, weights):
    return [
        softmax(x, axis=1),
        special.softmax(x),
        scipy.special.log_softmax(x, 0),
        special.logsumexp(x),
        special.logsumexp(x, axis=1, keepdims=True),
        special.logsumexp(x, 0, b=weights**2),
    ]


def test_scipys_normalisations_however_they_are_imported():
    x = X * 50
    x[1], x[0, 0] = -np.inf, -np.inf
    assert_matches_numpy(normalised, x, Y)
    assert_gradients_match(normalised, X.astype(float), Y.astype(float))
    [kernel] = tw.jit(lambda x: softmax(x, axis=-1)).report(X).kernels
    assert "softmax" in kernel.patterns


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rare_forms_of_arguments():
    expressions = [
        "np.isclose(x[0, :3], [1, 2, 3], atol=2)",
        "np.cov(x, ddof=9)",
        "np.nanvar(np.where(x > 0, x, np.nan), 0, ddof=2)",
        "np.nanstd(x, 0, ddof=3, keepdims=True)",
        "np.quantile((x * 9).astype(np.int8), [0, 1], axis=1)",
        "np.quantile(x, 1)",
    ]
    assert_matches_numpy(evaluating(expressions), X)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="forms that are new")
def test_widths_by_axis_and_the_size_of_several_axes():
    expressions = ["np.pad(x, {0: 1})", "np.pad(x, {-1: (2, 1)}, 'edge')", "np.size(x, (0, -1))"]
    assert_matches_numpy(evaluating(expressions), X)


def test_astype_keeps_track_of_the_order_that_it_is_given():
    with pytest.raises(tw.UnsupportedError, match="memory layout"):
        tw.jit(lambda x: x.astype(float, order="F").ravel("K"), whole=True)(X)
    assert_matches_numpy(lambda x: x.T.astype(float, order="C").ravel("K"), X)


GAPPY = np.where(sample(4, 7, dtype=float, seed=2) > 0.6, np.nan, sample(4, 7, dtype=float))
GAPPY[1], GAPPY[2, :6] = np.nan, np.nan


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_that_skip_nan(dtype):
    expressions = [
        "np.nanmedian(x), np.nanmedian(x, 0), np.nanmedian(x, axis=1, keepdims=True)",
        "np.nanquantile(x, 0.3), np.nanquantile(x, [0.0, 0.45, 1.0], 1)",
        "np.nanpercentile(x, [[10], [99]], axis=0, keepdims=True)",
        "np.nanargmax(x), np.nanargmin(x, 0), np.nanargmax(x[2:], 1, keepdims=True)",
        "np.nancumsum(x), np.nancumprod(x, 1)",
        "np.median(x, 1), np.quantile(x[3:], abs(np.nanmean(x)) / 9, axis=0)",
    ]
    assert_matches_numpy(evaluating(expressions), GAPPY.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_counts_and_histograms(dtype):
    expressions = [
        "np.bincount(n), np.bincount(n, x), np.bincount(n > 3, minlength=5), np.bincount(n[:0])",
        "np.histogram(x), np.histogram(x, 7, (-1, 1.5)), np.histogram(x * 0, 3)",
        "np.histogram(n, 9), np.histogram(n * 0.1, 9), np.histogram(x[:0], 2)",
        "np.histogram(x, [-1, 0, 0, 0.5, 2]), np.histogram(x, np.sort(x[:9]))",
        "np.histogram(x, 4, density=True), np.histogram(x, 5, weights=n / 2)",
    ]
    function = evaluating(expressions, "x, n")
    jitted = None
    for size in (201, 77, 1001):
        arrays = sample(size, dtype=dtype), sample(size, dtype=np.uint8)
        jitted = assert_matches_numpy(function, *arrays, jitted=jitted)


def test_insertions_segments_and_running_extremes():
    expressions = [
        "np.insert(x, 0, 9), np.insert(x, -1, [7, 8]), np.insert(x, 2, y[0], axis=0)",
        "np.insert(x, 1, y[:, 0], axis=1), np.insert(x, [1], y[:, :2], axis=1)",
        "np.insert(x, [4, 0, 0], y[:, :3], axis=1), np.insert(x, slice(1, 3), 0, axis=0)",
        "np.insert(x[0], y[0].argmax(), 5), np.delete(x, y[0] > 0, 1)",
        "np.add.reduceat(x, [0, 3, 1, 1], axis=1), np.maximum.reduceat(x, [2, 0])",
        "np.add.reduceat(x.ravel() > 0, y.argsort(None)), np.minimum.reduceat(x, y.argmax(1), 1)",
        "np.maximum.accumulate(x), np.minimum.accumulate(x, axis=-1)",
        "np.minimum.accumulate(x > 0), np.minimum.accumulate((x * 9).astype(np.int8), 1)",
        "np.maximum.accumulate(np.where(y > 1, np.nan, x), axis=1)",
        "np.unwrap(x * 4), np.unwrap(x, axis=0, period=1.5)",
    ]
    assert_matches_numpy(evaluating(expressions, "x, y"), X, Y)


@pytest.mark.parametrize(
    "name", ["gammaln", "psi", "erfcx", "log_ndtr", "erfinv", "erfcinv", "ndtri", "entr"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions(name, dtype):
    function, near = getattr(special, name), np.logspace(-15, -1, 57)
    parts = [np.linspace(0, 31, 1009), np.linspace(0, 2, 1009), np.logspace(-300, 300, 601)]
    parts += [near, 1 - near, 1 + near, 2 - near, 0.5 + near, np.arange(12), [np.inf, np.nan]]
    with np.errstate(over="ignore"):
        x = np.concatenate([*parts, *map(np.negative, parts)]).astype(dtype)
    # Only a logarithm of gamma and its derivative have zeros that cancellation blurs.
    floor = {"gammaln": np.where(x < 0, 1, 0.003), "psi": 1}.get(name, 0)
    if name == "psi":  # SciPy's own loses digits beside the poles.
        x = np.where((x < -0.5) & np.isclose(x, x.round(), 0, 0.02), x.round(), x)
    found, expected = tw.jit(lambda x: function(x))(x), function(x)
    error = 3e-7 if dtype is np.float32 else 3e-13
    tiny = np.finfo(dtype).tiny
    agrees = np.isclose(found, expected, error, error * floor + tiny, equal_nan=True)
    assert found.dtype == dtype and agrees.all(), (x[~agrees], found[~agrees], expected[~agrees])
    assert_gradients_match(lambda x: [function(x)], np.array([0.03, 0.4, 0.5, 0.93]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64])
def test_long_sorts_and_ranks_whatever_the_order_and_the_ties(dtype):
    function = evaluating(
        ["np.sort(x)", "np.median(x + 1)", "np.percentile(-x, [10, 35], axis=-1)"]
    )
    x, jitted = sample(3, 20_011, dtype=dtype), tw.jit(function)
    pipes = np.concatenate([np.sort(x[:, ::2]), np.sort(x[:, 1::2])[:, ::-1]], 1)
    for rows in x, np.sort(x), pipes, (x > 0).astype(dtype), np.ones_like(x):
        assert_matches_numpy(function, rows, jitted=jitted)
