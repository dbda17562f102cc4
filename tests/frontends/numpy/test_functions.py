"""NumPy's functions and methods, against NumPy, with literal and then symbolic sizes."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, evaluating, sample

# x is [a, b, c], m is [b, c], v is [c], and i is [4] with values that index any axis.
CASES = {
    "reductions": """
        x.sum(); x.sum(1); x.sum((0, -1), keepdims=True); x.sum(()); np.prod(m, 0); x.max(-1)
        np.min(x); np.amax(x, (0, 1)); x.mean(0); np.mean(x, dtype=np.float64); x.var(1)
        x.std(-1, ddof=1, keepdims=True); x.argmax(); np.argmin(x, 1, keepdims=True)
        x.argmax(keepdims=True); (x > 1).any(1); np.all(x); x.sum(1, where=m > 0, initial=2)
        x.max(0, where=x < 0, initial=-3); np.ptp(x, 1); np.count_nonzero(x > 0, 2)
        np.add.reduce(x); np.maximum.reduce(x, 1); x.sum() / x.size; x.sum(0) / len(x)
        np.mean([m, m * m], axis=0); np.max([v[0], v[1]]); x / np.prod(x.shape)
    """,
    "statistics": """
        np.linalg.norm(x); np.linalg.norm(x, axis=-1, keepdims=True); np.linalg.norm(v, 1)
        np.linalg.norm(v, np.inf); np.linalg.norm(v, 3); np.linalg.norm(m, 1); np.median(x, 1)
        np.linalg.norm(m, np.inf); np.linalg.norm(m, 'fro'); np.median(m); np.cov(m)
        np.average(x, 2, v * v + 1); np.nanmean(np.where(x > 1, np.nan, x), (0, 2))
        np.nanmax(np.where(x > 0, np.nan, x), 0); np.nansum(np.where(x > 1, np.nan, x))
        np.nanstd(np.where(x > 1, np.nan, x)); np.trapezoid(m); np.diff(x, 2, 1)
        np.diff(m, prepend=0); np.gradient(m, 0.5)
    """,
    "ordered": """
        x.cumsum(); np.cumsum(x, 1); np.cumprod(m, 0); np.sort(x, 1); np.sort(m, None)
        x.argsort(kind='stable'); np.add.accumulate(m); np.searchsorted(np.sort(v), m)
        np.searchsorted(np.sort(v), v, 'right'); np.interp(m, np.arange(len(v)) - 2, v)
        np.quantile(m, 0.3); np.percentile(x, [10, 100], 1, keepdims=True)
        np.maximum.accumulate(m, 1)
    """,
    "shapes": """
        x.T; x.mT; x.reshape(-1); x.reshape(x.shape[0], -1); x.reshape((-1, x.shape[2]), order='F')
        x.transpose(1, 0, 2); np.moveaxis(x, 0, -1); x.swapaxes(0, 2); x.ravel(); x.T.flatten()
        np.expand_dims(m, (0, 2)); x[:1].squeeze(); np.flip(x, 1); np.fliplr(m); np.rot90(m)
        np.broadcast_to(v, x.shape); np.atleast_2d(v); np.tile(m, (2, 1, 3)); np.repeat(m, 2, 0)
        v.repeat(3); np.roll(x, 2, 1); np.roll(m, -9); np.roll(x, (1, -1), (0, 2))
        np.meshgrid(v, i); np.diag(v, 1); np.diag(m, -1); np.tril(x); np.triu(m, 1)
        np.lib.stride_tricks.sliding_window_view(m, (2, 3)); np.ascontiguousarray(m.T)
    """,
    "joining": """
        np.concatenate([x, x * 2], 1); np.concatenate((m, v[None])); np.concatenate([v, i], None)
        np.stack([m, m + 1], -1); np.hstack([v, 1.5, v]); np.vstack([m, v]); np.dstack([m, m])
        np.column_stack([v, m.T]); np.append(m, v); np.array_split(x, 3, 2); np.split(x, [1, 3], 1)
        np.split(i, 2); np.array([v, v * 2]); np.array([[v[0], 1], [2.5, v[1]]]); np.asarray(x)
        np.pad(m, 2); np.pad(m, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4)))
        np.pad(m, (9, 2), 'edge'); np.pad(m, 11, 'reflect'); np.pad(v, (13, 1), 'symmetric')
        np.pad(m, 9, 'wrap')
    """,
    "indexing": """
        x[1]; x[-1, 2]; x[0, 1, 2]; x[0, 1, 2, ...]; x[..., ::-2]; x[:, None, 1:-1]; x[1:100, 3:1]
        x[:, -100:2]; x[i]; x[:, i]; x[i, :, i]; x[:, i, i]; x[0, :, i]; x[i[:, None], i]
        x[[0, 1], ..., 2]; x[:, [0, 2], None, [1, 1]]; x[i[0]]; m[[]]; x[x.shape[0] - 1]
        x[:, : x.shape[1] // 2]; m[np.arange(m.shape[0]), m.argmax(1)]; np.take(x, i, 1); x.take(i)
        np.take(v, i * 9, mode='wrap'); np.take(v, i * 9, mode='clip'); i[np.arange(4) > 1]
        np.take_along_axis(x, x.argsort(1, kind='stable'), 1); np.eye(3)[i]; list(i)
    """,
    "products": """
        x @ m.T; m @ v; v @ m.T; v @ v; x.dot(v); np.dot(m, x.mT); np.dot(v, 2); np.inner(m, m)
        np.outer(v, i); np.vdot(m, m); np.tensordot(x, m); np.tensordot(x, x, ([0, 2], [0, 2]))
        np.einsum('abc,bc->ac', x, m); np.einsum('...c,c', x, v); np.einsum('bc->cb', m)
        np.einsum(m, [0, 1], v, [1]); np.trace(m); np.kron(m, i); np.cross(m[:, :3], v[:3])
        np.vecdot(x, v); np.convolve(v, i); np.convolve(i, v, 'same'); np.correlate(i, v, 'same')
        np.correlate(v, i); np.linalg.matrix_power(m[:3, :3], 3); np.multiply.outer(i, v)
    """,
    "elementwise": """
        np.where(x > 0, x, 0); np.where(m > 0, 1, 0.5); np.where(v[0] > 0, v[1], v[2])
        x.clip(-1, 1); np.clip(x, None, v); np.clip(i, -500, 0.5); x.round(1); np.round(m * 90, -1)
        x.astype(np.float64); (x * 3).astype('i2'); x.astype(bool); np.nan_to_num(m / (v * 0))
        np.isclose(m, m + 1e-5); np.sinc(m); np.select([m > 1, m < 0], [m, -m], 7); np.isin(i, [1])
        np.polyval(i, m); np.zeros_like(x); np.ones_like(m, int); np.full_like(v, 2.5); m.real
        np.full(m.shape, v); np.zeros(m.shape) + m; np.linspace(0, 1, m.shape[1]) * m; m.copy()
        np.arange(1, len(v), 2); np.eye(len(v)); x.ndim; x.shape; x.dtype; np.result_type(x, 1.0)
    """,
}


def arguments(a, b, c, dtype):
    arrays = (sample(*shape, dtype=dtype) for shape in [(a, b, c), (b, c), (c,)])
    return *arrays, np.array([1, -2, 0, 1])


def function_of(group):
    lines = CASES[group].strip().splitlines()
    return evaluating([text.strip() for line in lines for text in line.split(";")], "x, m, v, i")


@pytest.mark.parametrize("group", CASES)
def test_a_function_gives_what_numpy_gives(group):
    assert_matches_numpy(function_of(group), *arguments(3, 5, 7, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("group", CASES)
def test_so_it_does_for_integers_and_once_sizes_are_symbolic(group):
    function = function_of(group)
    jitted = tw.jit(function)
    for sizes in [(3, 5, 7), (2, 6, 9), (4, 7, 10)]:
        assert_matches_numpy(function, *arguments(*sizes, np.int16), jitted=jitted)
