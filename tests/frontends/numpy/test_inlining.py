"""A compiled model, called inside a jitted function."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, assert_same, sample

WEIGHT = sample(5, 7)


def compiled(text, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
    return tw.compile(model)


@pytest.fixture(scope="module")
def dense():
    return compiled(
        "g (float[n, 5] x) => (float[n, 7] y) { h = MatMul(x, w) y = Tanh(h) }", w=WEIGHT
    )


def test_each_call_of_the_model_takes_the_callers_sizes(dense):
    jitted = tw.jit(lambda x: dense(x * 2).sum(0) + dense.run({"x": x[1:]})["y"].max(0))

    def expected(x):
        return np.tanh(x * 2 @ WEIGHT).sum(0) + np.tanh(x[1:] @ WEIGHT).max(0)

    for rows in (3, 4, 9):
        assert_matches_numpy(expected, sample(rows, 5), jitted=jitted)
    assert len(jitted.compilations) == 2


def test_the_steps_around_a_model_fuse_with_it(dense):
    assert len(tw.jit(lambda x: dense(x * 2) + 1).report(sample(3, 5)).kernels) == 1


def test_a_gradient_passes_through_a_model(dense):
    x = sample(3, 5)
    assert_same(tw.grad(lambda x: dense(x).sum())(x), (1 - np.tanh(x @ WEIGHT) ** 2) @ WEIGHT.T)


def test_a_size_that_depends_on_data_is_separate_for_each_call():
    places = compiled("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    jitted = tw.jit(lambda x: (places(np.maximum(x, 0)) * 2, places(x).sum()))
    x = sample(9)
    assert_same(jitted(x), (np.flatnonzero(x > 0)[None] * 2, np.int64(36)))


@pytest.mark.parametrize(
    ("x", "message"),
    [(sample(3, 5, dtype=float), "astype"), (sample(5), "has shape"), (sample(3, 4), "4 is not 5")],
)
def test_an_input_that_does_not_fit_is_refused(dense, x, message):
    with pytest.raises(tw.InputError, match=message):
        tw.jit(lambda x: dense(x))(x)
