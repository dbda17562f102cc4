"""Functions that NumPy and SciPy run themselves, between fused kernels."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.signal
from scipy.linalg import cho_factor, cho_solve

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import placeholder
from tensorweld.ops.host import library
from tests.frontends.numpy.helpers import assert_gradients_match, assert_matches_numpy, sample

slow = pytest.mark.slow
MODULES = {"np": np, "la": np.linalg, "scipy": scipy, "sl": scipy.linalg}
MODULES |= {"image": scipy.ndimage, "signal": scipy.signal}


def function_of(lines, names):
    return eval(f"lambda {names}: [{', '.join(lines.strip().splitlines())}]", dict(MODULES))


def definite(n, dtype=float):
    x = sample(n, n, dtype=dtype)
    return x @ x.conj().T + n * np.eye(n, dtype=dtype)


NUMPY_LINALG = """
    la.solve(a, v), la.solve(a, x.T), la.solve(np.stack([a, a.T]), v), la.inv(a), la.det(a)
    la.slogdet(a), la.cholesky(a, upper=True), la.eigh(a), la.eigvalsh(a, "U"), la.pinv(x)
    la.svd(x), la.svd(x, False), la.svdvals(x), la.qr(x), la.qr(x.T, "complete"), la.qr(x, "r")
    la.qr(x, "raw"), la.cond(a), la.matrix_rank(x), la.lstsq(x.T, v), la.lstsq(x, x[:, :2])
    la.matrix_power(a, -2), la.norm(x, "nuc"), la.norm(x, 2, keepdims=True)
"""
SCIPY_LINALG = """
    sl.solve(a, v, assume_a="pos", overwrite_a=False), sl.solve_triangular(a, x.T, lower=True)
    sl.cho_solve(sl.cho_factor(a), v), sl.lu_solve(sl.lu_factor(a), x.T), sl.inv(a), sl.det(a)
    sl.cholesky(a), sl.lu(x), sl.lu(x, permute_l=True), sl.lu(x, p_indices=True), sl.eigh(a, a + a)
    sl.eigvalsh(a), sl.eigvals(a), sl.svd(x), sl.svdvals(x), sl.qr(x.T), sl.pinv(x), sl.pinvh(a)
    sl.qr(x, mode="economic", pivoting=True), sl.expm(a / 64), sl.solve_sylvester(a, a, a.T)
    sl.solve_banded((1, 1), x[:3], v), sl.solve_continuous_lyapunov(a, a.T)
"""
FOURIER = """
    np.fft.fft(x), np.fft.ifft(x, 5, 0, "ortho"), np.fft.fft2(x), np.fft.fftn(x, (4, -1), (1, 0))
    np.fft.rfft(x.real), np.fft.irfft(x), np.fft.irfft(x, x.shape[1] * 2 + 1), np.fft.hfft(v)
    np.fft.rfft2(x.real), np.fft.irfftn(x), np.fft.ihfft(v.real), np.fft.ifftshift(x, 1)
    scipy.fft.rfftn(x.real, axes=0), scipy.fft.hfft2(x), scipy.fft.dct(x, 3, norm="ortho")
    scipy.fft.idstn(x, s=[3, 5]), scipy.fft.fftshift(x), np.fft.fftfreq(len(v), 0.5) * v
"""
FILTERS = """
    image.gaussian_filter(x, 1.5), image.uniform_filter(x, size=(1, 3)), image.sobel(x.real, 0)
    image.median_filter(x.real, 3), image.convolve(x, a[:2, :3], mode="wrap"), image.zoom(x, 1.5)
    image.binary_dilation(x.real > 1), image.correlate1d(x, [1.0, 2.0, 1.0])
    signal.lfilter([0.5, 0.5], [1, -0.2], x), signal.fftconvolve(x, a[:2, :3], "valid")
    signal.convolve2d(x, a, "same"), signal.convolve(v, v[:4]), signal.savgol_filter(v.real, 5, 2)
    signal.filtfilt(*signal.butter(2, 0.3), x), signal.hilbert(v.real), signal.detrend(x)
    signal.sosfilt(signal.butter(4, 0.3, output="sos"), v)
"""
UNIQUE = """
    np.unique(x.round()), np.unique(x.round(), True, True, True), np.unique_counts(v.real > 0)
    np.unique(x.real[:, :2] > 0, axis=0, return_inverse=True), np.unique(v.round()).sum() + v
"""


@pytest.mark.parametrize("dtype", [float, pytest.param(np.complex64, marks=slow)])
@pytest.mark.parametrize(
    "lines",
    [
        UNIQUE,
        *(pytest.param(x, marks=slow) for x in (NUMPY_LINALG, SCIPY_LINALG, FOURIER, FILTERS)),
    ],
    ids=["unique", "numpy.linalg", "scipy.linalg", "fourier", "filters"],
)
def test_results_are_the_librarys_and_one_trace_serves_other_sizes(lines, dtype):
    jitted = tw.jit(function := function_of(lines, "a, x, v"))
    for m, n in [(5, 11), (4, 13), (9, 17)]:
        args = definite(n, dtype), sample(m, n, dtype=dtype), sample(n, dtype=dtype)
        assert_matches_numpy(function, *args, jitted=jitted)
    assert any(kernel.on_host for kernel in jitted.report(*args).kernels)
    assert len(jitted.compilations) == 2 or lines in (FILTERS, FOURIER)


def test_the_report_names_the_call_between_fused_kernels():
    def smooth(x, width):
        return np.tanh(scipy.ndimage.gaussian_filter(np.exp(x) + 1, width)) * 2

    jitted, x = tw.jit(smooth), sample(13, 9)
    for width in (1.0, 2.5):
        assert_matches_numpy(smooth, x, width, jitted=jitted)
    assert len(jitted.compilations) == 1
    report = jitted.report(x, 1.0)
    assert [kernel.on_host for kernel in report.kernels] == [False, True, False]
    assert "scipy.ndimage.gaussian_filter (run by Python)" in str(report)


@pytest.mark.parametrize(
    "function",
    [np.linalg.inv, lambda a: (np.linalg.cholesky(a), a)[1], lambda a: cho_solve(cho_factor(a), a)],
)
def test_the_librarys_error_is_raised_even_if_the_result_is_not_used(function):
    jitted = assert_matches_numpy(lambda a: function(a * 2), definite(3))
    with pytest.raises(np.linalg.LinAlgError):
        jitted(np.zeros((3, 3)))


def test_an_operand_is_never_overwritten():
    x = sample(16, dtype=complex)
    tw.jit(lambda x: scipy.fft.fft(x, overwrite_x=True))(x)
    assert (x == sample(16, dtype=complex)).all()


@pytest.mark.parametrize(
    "function, arguments", [("os.system", ()), ("numpy.fft.fft", (("out", DType.FLOAT32),))]
)
def test_a_graph_can_call_only_what_is_in_the_table_and_only_to_read(function, arguments):
    x = placeholder("x", DType.FLOAT32, [3])
    with pytest.raises(tw.ModelError):
        given = (("a", x.dtype), *arguments)
        operands = [x] * len(given)
        library.step(*operands, function=function, arguments=given, dtypes=(), shapes=())


DIFFERENTIABLE = [
    "la.solve(a, v), la.solve(a, a.T[:, :2]), la.inv(a), la.det(a), *la.slogdet(a)",
    "la.cholesky(a), la.cholesky(a, upper=True), la.eigvalsh(a), abs(la.eigh(a, 'U')[1]) ** 2",
    "np.fft.fft(a, 5), np.fft.ifft2(a, norm='ortho'), np.fft.rfft(v.real, 4), np.fft.irfft(a, 4)",
    "np.fft.irfftn(a, (2, 7), (0, 1)), np.fft.hfft(v), np.fft.ihfft(v.real), np.fft.rfft2(a.real)",
    "sl.solve(a, v), sl.solve(a, v, assume_a='sym'), sl.solve(a, v, True, assume_a='her')",
    "sl.solve_triangular(a, v, 'C'), sl.solve_triangular(a, a.T, 0, True, True), sl.cholesky(a)",
    "sl.cho_solve(sl.cho_factor(a), v), sl.cho_solve((a, True), v), sl.det(a), sl.inv(a)",
    "la.solve(np.stack([a, a.T]), v), la.det(np.stack([a, a * a]))",
    "scipy.fft.dct(a, norm='ortho'), scipy.fft.idst(v, 1, 4, 0, 'ortho')",
]


@pytest.mark.parametrize("is_complex", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "lines",
    [x if n in (0, 3) else pytest.param(x, marks=slow) for n, x in enumerate(DIFFERENTIABLE)],
)
def test_derivatives_match_differences(lines, is_complex):
    inner = function_of(lines, "a, v")

    def function(x, y, u):
        a, v = (x + 1j * (y - np.diag(np.diag(y))), u + 1j * y[0]) if is_complex else (x, u)
        return [part for z in inner(a, v) for part in (z.real, z.imag)]

    x, y = (sample(3, 3, dtype=float, seed=seed) / 4 for seed in (0, 1))
    assert_gradients_match(function, x + np.diag([2.0, 3.0, 4.0]), y, sample(3, dtype=float))


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_the_determinant_has_its_derivative_at_singular_matrices(rank):
    a = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 5]]) * (np.array([0, 0, 1])[:, None] < rank)
    assert_gradients_match(lambda a: [np.linalg.det(a)], a)


def test_a_call_with_no_derivative_is_named():
    with pytest.raises(tw.UnsupportedError, match=r"numpy\.linalg\.qr has no derivative"):
        tw.grad(lambda a: np.linalg.qr(a).R.sum())(definite(3))
