"""Boolean masks: selects where the chosen elements need not lie side by side, else compaction."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import (
    DTYPES,
    assert_gradients_match,
    assert_matches_numpy,
    assert_same,
    evaluating,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SELECTS = [
    "x[x > t].sum()",
    "x[x > t].mean()",
    "x[x[:, 0] > t].mean(0)",
    "x[x[:, 0] > t].std(0, ddof=1)",
    "x[:, x[0] > t].prod(1)",
    "(x[x > t] * np.exp(x)[x > t]).sum()",
    "x[x[:, 1] > t, 2].sum()",
    "(x[x[:, 1] > t] @ x[0]).sum()",
    "x[x > t] @ x[x > t]",
    "x[x > t][x[x > t] < 1].sum()",
    "x[0][k[x > t]].sum()",
    "np.nonzero(x > t)[1].mean()",
    "x[np.where(x > t)].max(initial=-9)",
    "np.sort(x[x[:, 0] > t], 1)[:, 1:].sum(0)",
]
COMPACTED = [
    "x[x > t]",
    "x.T[x.T > t] * 2",
    "x[x[:, 0] > t]",
    "x[:, x[0] > t]",
    "x[x > t][::-1]",
    "np.cumsum(x[x > t])",
    "np.sort(x[x > t])",
    "x[x[:, 0] > t] @ x.T",
    "x[x > t][:, None] - x[0][x[0] < t]",
    "np.nonzero(x.reshape(-1, 1, 5) > t)",
    "np.argwhere(x > t)",
    "np.flatnonzero(k * (x > t))",
    "np.compress(x[0] > t, x, 1)",
    "np.extract(x > t, k)",
    "np.arange(x[x > t].size)",
]


def table(rows):
    x = sample(rows, 5, dtype=float)
    return x, np.where(x > 0.3, sample(rows, 5, dtype=int) % 5, 99)


def host_steps(jitted, *args):
    return [step for step in jitted.report(*args).kernels if step.on_host]


def test_reductions_of_a_selection_need_no_host_step():
    function = evaluating(SELECTS, "x, k, t")
    jitted = tw.jit(function)
    for threshold in (0.3, 9.0):
        assert_matches_numpy(function, *table(37), threshold, jitted=jitted)
    assert not host_steps(jitted, *table(37), 0.3)


@pytest.mark.parametrize("rows", [37, pytest.param((37, 4099), marks=pytest.mark.slow)])
def test_other_uses_compact(rows):
    function = evaluating(COMPACTED, "x, k, t")
    jitted = tw.jit(function)
    for count in np.atleast_1d(rows):
        for threshold in (2.5, 9.0, -9.0) if count > 99 else (0.3, 9.0, -9.0):
            assert_matches_numpy(function, *table(count), threshold, jitted=jitted)


def updates(x, c, t):
    y, z, w, rows = x.copy(), x.copy(), x.copy(), x.copy()
    y[y < t] *= 0.1
    m = abs(z) < t
    z[m] = z[m] ** 2 + c[m]
    w[w[:, 0] < t, 1:3] -= c[w[:, 0] < t, :2]
    rows[x[:, 1] < t] = c[0]
    np.add.at(rows, m, c[m])
    return y, z, w, rows


def test_masked_writes_are_selects():
    x, c = sample(37, 5), sample(37, 5, seed=1)
    jitted = assert_matches_numpy(updates, x, c, 0.4)
    assert not host_steps(jitted, x, c, 0.4)
    for rows, threshold in ((9, -9.0), (11, 0.4)):
        assert_matches_numpy(updates, x[:rows], c[:rows], threshold, jitted=jitted)


def test_an_argument_takes_as_many_values_as_its_mask_chooses():
    def fill(x, values):
        x[x < 0] = values

    x, jitted = np.array([[1.0, -2, 3], [-4, -5, 6]]), tw.jit(fill)
    with pytest.raises(ValueError, match="must broadcast"):
        jitted(x, np.ones(2))
    jitted(x, np.array([7.0, 8, 9]))
    assert x.tolist() == [[1, 7, 3], [8, 9, 6]]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 67), (9001,), (0,)])
def test_every_dtype_compacts(shape):
    arrays = [sample(*shape, dtype=dtype) for dtype in DTYPES]
    assert_matches_numpy(lambda xs, m: [x[m] for x in xs], arrays, sample(*shape, seed=1) > 0)


def test_many_wide_rows_are_found_rather_than_all_read():
    x, labels = sample(2003, 151), sample(2003, dtype=int)
    jitted = assert_matches_numpy(lambda x, labels: x[labels == 3].mean(0), x, labels)
    assert host_steps(jitted, x, labels)


def test_the_extreme_of_nothing_is_an_error():
    largest, x = tw.jit(lambda x, t: x[x < t].max()), sample(19)
    with pytest.raises(ValueError, match="max over no elements"):
        largest(x, -9.0)
    assert_same(largest(x, 0.0), x[x < 0].max())


def test_only_the_chosen_elements_can_fail():
    powers, n = tw.jit(lambda n, t: (2 ** n[n > t]).sum()), np.array([3, -1, 2, -4])
    assert powers(n, 0) == 12
    with pytest.raises(ValueError, match="negative powers"):
        powers(n, -2)


def test_gradients_pass_through_masks():
    def function(x):
        y = x.copy()
        y[x > 0] = np.log(x[x > 0])
        return [y, np.sqrt(x[x > 0]).mean(), x[x[:, 0] < 0].sum(0)]

    assert_gradients_match(function, sample(5, 3, dtype=float))


def _writes_inside_and_after(x):
    x = x + 0
    for _ in range(12):
        x[x > 0.1] *= 0.5
    x[x < 0] *= 3
    return x


def _selects_before_and_inside(x):
    low, total = x[x < 0], 0.0
    for i in range(12):
        total += np.sort(x[x > i / 10])[::2].sum() + np.sort(low)[::2].sum() * len(low)
    return total, low


def _counts_in_each_scope(x):
    outer, total = np.unique(np.round(x)), 0.0
    for i in range(12):
        total += np.unique(np.round(x * i)).mean() + outer.mean()
    return total, np.sort(x[x > 0])


@pytest.mark.parametrize(
    "function", [_writes_inside_and_after, _selects_before_and_inside, _counts_in_each_scope]
)
def test_counts_in_a_loop_are_not_those_outside_it(function):
    assert_matches_numpy(function, sample(37, dtype=np.float64))
