"""What NumPy raises is raised, as an `InputError` of NumPy's class."""

import pickle

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample

FAILING = """
    n ** -1; n ** (n - 1); (n ** (n - 1))[2:]; n += 0.5; np.copyto(n, x); x & x; -(x > 0)
    n[0] = x[1] / 0 * 0; n[:] = x[1] / 0; n.fill(x[1] * 1e30); np.array([x[1] / 0], int)
    n.astype(np.int8)[1] = n[4] * 50; n.astype(np.int8) + 300
    np.average(x, weights=x * 0); np.average(A, 1, x * 0); np.average(A, weights=x)
    np.average(x, weights=x[:1]); np.average(A, 0, x)
    x[5]; x[n + 1]; x[0, 0]; x[x]; x[A > 0]; A[x > 0]; A[x > 0] = 1; np.take(x, n - 6)
    x + A.T; A @ A; x.reshape(2, -1); np.concatenate([x, A]); x[:] = A; np.stack([x, x[1:]])
    A.sum(2); np.expand_dims(x, 3); np.moveaxis(A, 2, 0); x[:0].max(); x[x > 9].argmin()
    x[x > 0] + x; np.take_along_axis(A, n, 0); np.squeeze(A, 0); np.split(x, 2)
"""


def function_of(statement):
    scope = {"np": np}
    exec(f"def function(x, n, A):\n    {statement}", scope)
    return scope["function"]


def arguments():
    return np.array([-1.0, 2, 3, 4, -5]), np.arange(5), sample(3, 5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("statement", FAILING.strip().replace("\n", ";").split(";"), ids=str.strip)
def test_the_error_is_of_numpys_class(statement):
    statement = statement.strip()
    function = function_of(statement if "= " in statement else f"return {statement}")
    with pytest.raises(Exception) as expected:
        function(*arguments())
    with pytest.raises(expected.type) as caught:
        tw.jit(function)(*arguments())
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, expected.type) and str(copy) == str(caught.value)
    # Sizes from data might have broadcast, so NumPy has the last word on those.
    assert isinstance(copy, tw.InputError | OverflowError) or "could not be broadcast" in str(copy)


def test_a_store_that_fails_leaves_the_array_and_the_function_usable():
    @tw.jit
    def store(counts, x):
        counts[1] = x.sum()

    counts = np.zeros(3, np.int16)
    for bad, kind in ((np.nan, ValueError), (np.inf, OverflowError), (32768.0, OverflowError)):
        with pytest.raises(kind, match="test_raising"):
            store(counts, np.array([bad, 0]))
    assert not counts.any()
    store(counts, np.array([-32768.9, 0]))
    assert_same(counts, np.array([0, -32768, 0], np.int16))
