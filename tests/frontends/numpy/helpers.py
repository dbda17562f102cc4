"""Comparing a jitted function with the same function run by NumPy."""

import dataclasses
import zlib

import numpy as np
import pytest

import tensorweld as tw

DTYPES = [np.dtype(code) for code in "?bhilBHILefd"]
TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-12}


def sample(*shape, dtype=np.float32, seed=0):
    """Repeatable values: normal for floats, and small for integers."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    kind = np.dtype(dtype).kind
    if kind == "c":
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    return np.asarray(
        rng.integers(-9 if kind == "i" else 0, 2 if kind == "b" else 10, shape), dtype
    )


def assert_same(actual, expected, exact=False, where="result"):
    """The same containers, types, dtypes and shapes, and the same values or nearly."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if dataclasses.is_dataclass(expected):
        actual, expected = vars(actual), vars(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], exact, f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), where
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, exact, f"{where}[{position}]")
    elif not isinstance(expected, np.ndarray | np.generic):
        is_rounded = isinstance(expected, float) and not exact
        assert actual == (pytest.approx(expected, 1e-12, 1e-12) if is_rounded else expected), where
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if exact or expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(actual, expected, err_msg=where)
            signs = [np.signbit(x) & (x == x) for x in (actual, expected)]
            np.testing.assert_array_equal(*signs, err_msg=f"{where}: the sign of a zero")
        else:
            limit = TOLERANCES[expected.real.itemsize]
            np.testing.assert_allclose(actual, expected, limit, limit, err_msg=where)


def assert_matches_numpy(function, *args, exact=False, jitted=None, **kwargs):
    jitted = jitted or tw.jit(function)
    with np.errstate(all="ignore"):
        expected = function(*args, **kwargs)
    assert_same(jitted(*args, **kwargs), expected, exact)
    return jitted


def evaluating(expressions, names="x"):
    """A function that gives each expression's value by its text, so that one graph tests many."""
    items = ", ".join(f"{text!r}: ({text})" for text in expressions)
    return eval(f"lambda {names}: {{{items}}}", {"np": np})


def assert_gradients_match(function, *args, reference=None, **options):
    """Compare with central differences of `reference`, weighting every element of every result.

    `function` gives a list of arrays. Its arguments are float64 arrays.
    """
    reference = reference or function
    weights = [sample(*np.shape(y), dtype=float, seed=n) for n, y in enumerate(reference(*args))]

    def total(results):
        return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))

    loss = tw.jit(lambda *args: total(function(*args)), **options)
    found = tw.grad(loss, argnums=tuple(range(len(args))))(*args)
    for position, x in enumerate(args):
        expected = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            for step in (1e-6, -1e-6):
                moved = x.copy()
                moved[index] += step
                results = reference(*args[:position], moved, *args[position + 1 :])
                expected[index] += total(results) / (2 * step)
        np.testing.assert_allclose(found[position], expected, 1e-6, 1e-6, err_msg=f"{position=}")
