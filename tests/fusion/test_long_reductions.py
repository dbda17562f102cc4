"""Sums down a matrix's columns, in the pass that works along its rows."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import sample


def normal_equations(a, x, r):
    return a.T @ (a @ x)


def both_sides(a, x, r):
    return r @ a, a @ x


def rank_one_update(a, x, r):
    a += np.outer(r, x)
    return r @ a


def logistic_gradient(a, x, r):
    p = 1 / (1 + np.exp(-(a @ x) / 30))
    return (p - r) @ a, p


def extremes_of_shares(a, x, r):
    shares = a / (a * a).sum(1, keepdims=True)
    return shares.max(0), shares.min(0)


FUNCTIONS = normal_equations, both_sides, rank_one_update, logistic_gradient, extremes_of_shares


def arguments(rows, columns, dtype):
    return [sample(*shape, dtype=dtype) for shape in ((rows, columns), (columns,), (rows,))]


def assert_close(function, compiled, *shape):
    ours, theirs = arguments(*shape), [x.astype(float) for x in arguments(*shape)]
    results = [x if isinstance(x, tuple) else (x,) for x in (compiled(*ours), function(*theirs))]
    for found, wanted in zip((*results[0], ours[0]), (*results[1], theirs[0]), strict=True):
        limit = 20 * np.finfo(found.dtype).eps * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=limit)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        *((function, (303, 411, np.float64)) for function in FUNCTIONS[:3]),
        *((function, (2101, 75, np.float32)) for function in FUNCTIONS[3:]),
    ],
)
def test_the_matrix_is_read_once(function, shape):
    compiled = tw.jit(function)
    assert_close(function, compiled, *shape)
    arrays = arguments(*shape)
    sources = "\n".join(x.source() for x in compiled.report(*arrays).kernels)
    loops = sources.split("parallel for")[1:]
    [loop] = [x for x in loops if f"p0 < {shape[0]}" in x.splitlines()[0]]
    assert "accumulate(" in loop
    assert sources.count(f"[{shape[0]}, {shape[1]}] a") == 1


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS[:4])
def test_one_plan_serves_other_sizes(function):
    compiled = tw.jit(function)
    for rows, columns in (515, 400), (514, 403), (512, 416), (517, 390), (3, 5), (0, 7), (9, 0):
        assert_close(function, compiled, rows, columns, np.float64)


def test_the_bits_do_not_depend_on_the_threads():
    arrays = arguments(1003, 801, np.float32)
    one, three = (tw.jit(normal_equations, threads=n)(*arrays) for n in (1, 3))
    np.testing.assert_array_equal(one, three)
