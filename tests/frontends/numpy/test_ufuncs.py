"""Ufuncs and operators: NumPy's dtypes everywhere, and its bits wherever arithmetic is exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import special

import tensorweld as tw
from tests.frontends.numpy.helpers import (
    DTYPES,
    assert_matches_numpy,
    assert_same,
    evaluating,
    sample,
)

APPROXIMATE = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2", "cbrt"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arctan2"),
    *("arcsinh", "arccosh", "arctanh", "hypot", "power", "float_power"),
}
UNORDERED_ZEROS = {"maximum", "minimum", "fmax", "fmin", "sign"}
UFUNCS = sorted(
    {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)


def hard_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        small = [x for x in (-7, -2, -1, 0, 1, 2, 3, 6, 63, 64, 100) if x >= limits.min]
        return np.array([limits.min, limits.min + 1, limits.max, *small], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 7, 89, 1e3]
    sizes += [limits.max, np.inf]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype)


def operands_for(ufunc, x, y):
    if ufunc is np.ldexp:
        return x, np.array([-2000, -1050, -140, -3, 0, 5, 130, 2000], np.int32)
    if ufunc is np.power and y.dtype.kind == "i":
        y = np.maximum(y, 0)
    if ufunc is np.reciprocal and x.dtype.kind != "f":
        x = np.where(x == 0, x + 1, x)
    return (x, y)[: ufunc.nin]


def accepts(ufunc, x, y):
    try:
        ufunc(*operands_for(ufunc, x, y))
    except TypeError:
        return False
    return True


def tiered(dtypes, quick):
    return [
        pytest.param(t, marks=() if t in quick else pytest.mark.slow, id=str(t)) for t in dtypes
    ]


@pytest.mark.parametrize("dtype", tiered(DTYPES, [np.float32, np.int8]))
def test_every_ufunc_on_the_hardest_values(dtype):
    x, y = (np.ravel(grid) for grid in np.meshgrid(*[hard_values(dtype)] * 2))
    x, y = (np.resize(z, (len(z) // 8 + 1, 8)) for z in (x, y))
    with np.errstate(all="ignore"):
        ufuncs = [ufunc for ufunc in UFUNCS if accepts(ufunc, x, y)]
        apply = lambda x, y: [ufunc(*operands_for(ufunc, x, y)) for ufunc in ufuncs]  # noqa: E731
        pairs = zip(ufuncs, tw.jit(apply)(x, y), apply(x, y), strict=True)
    for ufunc, actual, expected in pairs:
        name = ufunc.__name__
        if name in UNORDERED_ZEROS:
            actual, expected = actual + dtype.type(0), expected + dtype.type(0)
        assert_same(actual, expected, exact=name not in APPROXIMATE, where=name)


def test_special_functions_of_scipy():
    def functions(x):
        unary = (special.erf, special.erfc, special.expit, special.log_expit, special.ndtr)
        return [f(x) for f in unary], special.logit(x), special.xlogy(x, x), special.erf(x > 0)

    assert_matches_numpy(functions, hard_values(np.dtype(np.float32)))


def test_a_negative_power_of_an_integer_is_refused_unless_it_is_skipped():
    x, y = np.arange(3), np.array([2, -1, 3])
    with pytest.raises(tw.InputError, match="negative powers"):
        tw.jit(lambda x, y: x**y)(x, y)
    assert_matches_numpy(lambda x, y: np.power(x, y, out=x.copy(), where=y >= 0), x, y)


def test_powers_that_numpy_computes_exactly():
    x = np.concatenate([hard_values(np.dtype(np.float32)), sample(101)])
    powers = ["x**2", "x**2.0", "x**0.5", "x**-1", "x**1", "x**0", "np.power(x, 2)", "(x > 0)**2"]
    assert_matches_numpy(evaluating(powers), x, exact=True)
    raised = tw.jit(lambda x, exponent: x**exponent)
    for exponent in (2, 0.5):
        assert_matches_numpy(
            lambda x, exponent: x**exponent, x, exponent, exact=True, jitted=raised
        )


def test_a_chain_of_arithmetic_is_not_contracted_or_reordered():
    chains = ["x * y + z", "(x + 0.1) + 0.2", "x / 3", "x * 3 * 7", "x / y / z", "x - x + y * 0"]
    x, y, z = (sample(5, 67, seed=seed) for seed in range(3))
    assert_matches_numpy(evaluating([*chains, "1 / np.sqrt(x)"], "x, y, z"), x, y, z, exact=True)


def test_a_python_int_is_compared_by_value_and_otherwise_must_fit():
    x = np.array([0, 5, 255], np.uint8)
    compare = evaluating(["x < n", "n == x", "x > -1", "x != 300", "x.clip(-5, 999)"], "x, n")
    jitted = tw.jit(compare)
    for n in (5, 300, -1, 2**63):
        assert_matches_numpy(compare, x, n, jitted=jitted)
    assert_matches_numpy(np.less, np.array([-1, 2**62, 7]), np.array([2**63, 3, 7], np.uint64))
    add = tw.jit(lambda x, n: x + n)
    assert_same(add(x, 3), x + 3)
    with pytest.raises(OverflowError, match="300 out of bounds"):
        add(x, 300)


OPERANDS = st.one_of(
    st.sampled_from([True, 3, 2.5, np.float32(1.5), np.int8(3), np.float64(2)]),
    st.sampled_from(DTYPES).map(lambda dtype: np.ones((), dtype)),
    st.sampled_from(DTYPES).map(lambda dtype: np.ones(3, dtype)),
)


@settings(max_examples=80)
@given(st.sampled_from(DTYPES), OPERANDS)
def test_result_dtypes_are_numpys(dtype, other):
    texts = ["x + y", "y * x", "x / y", "y // x", "x % y", "x**y", "x > y", "np.maximum(x, y)"]
    texts += ["np.where(x > 0, x, y)", "np.clip(x, y, y)", "np.dot(x, y)", "np.hstack([x, y])"]
    texts += ["x.sum()", "x.mean()", "x.std()", "x.cumsum()", "x.prod()", "np.sqrt(x)", "x**2"]
    function, x = evaluating(texts, "x, y"), np.ones(3, dtype)
    outputs = tw.jit(function).graph(x, other).outputs
    found = {text: output.dtype.numpy for text, output in zip(texts, outputs, strict=True)}
    assert found == {text: value.dtype for text, value in function(x, other).items()}


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.data(), hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=19, max_dims=3)
)
def test_arithmetic_has_numpys_bits_for_any_dtypes_and_shapes(data, shapes):
    x, y = (data.draw(hnp.arrays(st.sampled_from(DTYPES[1:]), s)) for s in shapes.input_shapes)
    texts = ["x + y", "x * y - x", "x / y", "x // y", "x % y", "np.where(x <= y, x, -y)"]
    assert_matches_numpy(evaluating(texts, "x, y"), x, y, exact=True)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, max_side=18), st.sampled_from(DTYPES))
def test_reductions_for_any_dtype_shape_and_axes(data, shape, dtype):
    axes, keep = data.draw(hnp.valid_tuple_axes(len(shape))), data.draw(st.booleans())
    one = axes[0] if axes else None
    names = ("max", "min", "any", "all", *(("sum", "mean", "var") if dtype != "f2" else ()))
    texts = [f"x.{name}({axes}, keepdims={keep})" for name in names]
    texts += [f"x.argmax({one})", f"np.sort(x, {one})", f"(x > 0).cumsum({one})"]
    x = sample(*shape, dtype=dtype)
    assert_matches_numpy(
        evaluating(texts), np.round(x * 8)[...] / 8 if dtype == "f4" and shape else x
    )
