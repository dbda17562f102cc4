"""Complex arrays under `tw.jit`, against NumPy."""

import itertools
import warnings

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.interpreter import interpret
from tests.frontends.numpy.helpers import (
    assert_gradients_match,
    assert_matches_numpy,
    assert_same,
    evaluating,
    sample,
)

slow = pytest.mark.slow
PRECISIONS = [np.complex128, pytest.param(np.complex64, marks=slow)]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 30.0, np.inf, -np.inf, np.nan]
UNARY = [
    "negative",
    "conjugate",
    "absolute",
    "square",
    "reciprocal",
    "sqrt",
    "exp",
    "exp2",
    "log",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "sign",
    "rint",
    "isnan",
    "isinf",
    "isfinite",
    "angle",
    "logical_not",
    "arcsin",
    "arctanh",
]


def grid(values, dtype):
    return np.array([complex(*pair) for pair in itertools.product(values, values)], dtype)


def assert_same_specials(found, wanted, given, name):
    """Each part is near NumPy's, and has its infinities, NaNs and, mostly, signs of zero."""
    assert found.dtype == wanted.dtype, name
    if wanted.dtype.kind == "b":
        np.testing.assert_array_equal(found, wanted, name)
        return
    limits = np.finfo(wanted.dtype)
    floor = np.where(np.isfinite(wanted), np.abs(wanted), 0) * limits.eps * 200 + limits.tiny
    for ours, theirs in ((found.real, wanted.real), (found.imag, wanted.imag)):
        same = np.isclose(ours, theirs, limits.eps * 200, np.nan_to_num(floor), equal_nan=True)
        # C leaves the sign open where the argument has no angle.
        same |= ~np.isfinite(given) & np.isnan(wanted) & (np.abs(ours) == np.abs(theirs))
        same &= (
            (theirs != 0)
            | (ours != 0)
            | (np.signbit(ours) == np.signbit(theirs))
            | ~np.isfinite(given)
        )
        assert same.all(), (name, given[~same][:4], found[~same][:4], wanted[~same][:4])


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_functions_give_numpys_values_at_zeros_infinities_and_the_ends_of_the_range(dtype):
    limits = np.finfo(dtype)
    ends = [limits.max, limits.smallest_subnormal * 4, np.log(limits.max) + 0.2, 1e-20]
    z = np.concatenate([grid([*SPECIAL, *ends], dtype), sample(101, dtype=dtype)])
    function = evaluating([f"np.{name}(x)" for name in UNARY])
    with np.errstate(all="ignore"):
        wanted = function(z)
        for name, found in tw.jit(function)(z).items():
            assert_same_specials(found, wanted[name], z, name)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_operators_give_numpys_values_at_zeros_and_infinities(dtype):
    values = grid([0.0, -1.0, 2.0, 0.5, np.inf, np.nan], dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    texts = [f"x {sign} y" for sign in ["+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">="]]
    texts += [f"np.{name}(x, y)" for name in ["maximum", "minimum", "fmax", "fmin", "logical_or"]]
    texts += [f"x ** {n}" for n in (0, 1, 2, 3, 5, -1, -2, 0.5)] + [
        "x * 2.0",
        "1 / x",
        "x * y.real",
    ]
    function = evaluating(texts, "x, y")
    with np.errstate(all="ignore"):
        wanted = function(a, b)
        for name, found in tw.jit(function)(a, b).items():
            assert_same_specials(found, wanted[name], a + b, name)


ARRAY_WORK = [
    "x ** y, 2 ** x, x ** 1.5, x ** np.arange(7), np.expm1(x), np.log1p(x)",
    "x.sum(), x.mean(0), x.var(1, ddof=1), x.std(), np.cumsum(x, 1), x.prod(1), x.any()",
    "x @ y.T.conj(), x.real @ y.T, np.vdot(x, y), np.vecdot(x, y), np.einsum('ij,ij->j', x, y)",
    "x[1:, ::-2].T, x[[2, 0], 1:], np.concatenate([x, y.real]), np.where(abs(x) > 1, x, 1j)",
    "x.view(x.real.dtype), x.imag.copy().astype(x.dtype), x.astype(bool), np.angle(x, True)",
    *(
        pytest.param(text, marks=slow)
        for text in [
            "np.cumprod(x, 1), x.prod(), np.sort(x), x.max(0), x.argmin(), np.unique(x.round())",
            "np.linalg.norm(x), np.linalg.norm(x, 2), np.linalg.norm(x, 1, 0), np.trace(x)",
            "np.convolve(x[0], y[0, :3]), np.correlate(x[0], y[0, :3], 'full'), np.kron(x, y[0])",
            "np.correlate(x[0, :2], y[0], 'same'), np.polyval(x[0], y), np.diff(x), np.gradient(x)",
            "np.pad(x, 1, constant_values=2j), np.roll(x, 2), np.tril(x), np.outer(x[0], y[1])",
            "np.round(x, 1), np.nan_to_num(x / y[0].real.round()), np.isclose(x, y, 1)",
            "np.average(x, 0, y), np.nanmean(x), x.mean(where=y.real > 0)",
            "np.lib.stride_tricks.sliding_window_view(x, 3, 1).sum(-1), np.isreal(x)",
            "x.real[:, :6].copy().view(x.dtype), np.linspace(x[0], 1j, 3), np.stack([x, y], -1)",
            "np.fft.fftshift(x), np.full_like(x, 1j), np.zeros_like(x.real, complex)",
        ]
    ),
]


@pytest.mark.parametrize("text", ARRAY_WORK)
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_array_work(text, dtype):
    x, y = (sample(3, 7, dtype=dtype, seed=seed) for seed in (0, 1))
    assert_matches_numpy(evaluating([f"({text})"], "x, y"), x, y)


def test_promotion_is_numpys():
    texts = ["x * 1j", "x.astype(float) + np.complex64(1)", "n * 1j", "(x * 1j) * n", "x[0] * 2j"]
    assert_matches_numpy(evaluating(texts, "x, n"), sample(5), sample(5, dtype=np.int16))


def test_a_chain_of_maps_is_one_kernel_at_any_size_and_stride():
    jitted = tw.jit(function := lambda z, c: abs(z * z + c) + np.angle(z.conj()))
    z, c = sample(9, 11, dtype=complex), sample(11, dtype=complex)
    for args in [(z, c), (z[:5, :7].copy(), c[:7]), (z[::2, ::-1], c), (z.T, c[:9]), (z[:0], c)]:
        assert_matches_numpy(function, *args, jitted=jitted)
    assert len(jitted.report(z, c).kernels) == 1
    assert jitted.verify(z, c) and jitted.profile(z, c)


def test_complex_numbers_and_captured_arrays_change_without_a_compilation():
    weights = sample(5, dtype=complex)
    jitted = tw.jit(function := lambda x, c: (x * weights + c * c.conjugate() - c.imag, c + 1))
    for c in (1j, 2 - 1j):
        weights *= c
        assert_matches_numpy(function, sample(5), c, jitted=jitted)
    assert len(jitted.compilations) == 1
    assert_matches_numpy(lambda a, b: (a * b, abs(a)), np.complex64(1 + 2j), np.array(3j))


@pytest.mark.parametrize("size", [7, pytest.param(70_001, marks=slow)])
def test_writes_in_place(size):
    def update(z, w, x):
        z[1:4] *= 2j
        z[[0, 5]] = z[2]
        np.add.at(z, [1, 1], 1j)
        w.real[::2] = x[::2]
        w.imag *= 2
        w *= z
        return z

    ours = [sample(size, dtype=complex), sample(2 * size, dtype=np.complex64)[::2], sample(size)]
    theirs = [x.copy() for x in ours]
    assert tw.jit(update)(*ours) is ours[0]
    update(*theirs)
    assert_same(ours, theirs)


def test_a_function_with_no_complex_form_never_treats_them_as_reals():
    z = sample(3, 7, dtype=complex)
    for function in (np.cov, np.median, np.sinc, lambda z: np.clip(z, 0, 1), np.nanmax):
        try:
            with warnings.catch_warnings(action="ignore"):
                assert_matches_numpy(function, z)
        except tw.UnsupportedError as error:
            assert "complex" in str(error)


@slow
def test_a_graph_with_complex_borders_is_fused_saved_and_loaded(tmp_path):
    z = sample(3, 5, dtype=np.complex64)
    graph = tw.jit(function := lambda z: np.fft.fft(np.exp(z) * z[0]) * 1j).graph(z)
    assert_same(interpret(tw.fuse(graph), [z])[0], function(z))
    tw.compile(graph).save(tmp_path / "waves.tw")
    assert_same(tw.load(tmp_path / "waves.tw")(z), function(z))


def test_gradients_pass_through_complex_values():
    def function(x, y):
        z = x + 1j * y
        w = np.exp(z) / (z.conj() + 3) + np.sqrt(z) @ z.T[:, :1] + z**3 + np.sinh(z)
        return [abs(w), np.angle(w), w.imag, (w * w).sum().real]

    assert_gradients_match(function, *(sample(2, 3, dtype=float, seed=n) for n in (0, 1)))


def test_the_gradient_by_a_complex_argument_is_as_in_jax():
    z = np.array([3 + 4j, 0])
    assert_same(tw.grad(lambda z: abs(z).sum())(z), np.array([0.6 - 0.8j, 0]))
    with pytest.raises(tw.InputError, match="one float"):
        tw.grad(lambda z: z.sum())(z)
