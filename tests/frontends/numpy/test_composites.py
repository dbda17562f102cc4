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
