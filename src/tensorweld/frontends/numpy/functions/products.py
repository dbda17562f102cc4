"""Products that are not ufuncs."""

import functools
import operator
import string
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions import making
from tensorweld.frontends.numpy.functions.ufunc_rules import product
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    element_type,
    fresh,
    promote,
    tensor_of,
    tracer_of,
    view_of,
)
from tensorweld.frontends.numpy.tracing.scalars import to_axes
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer
from tensorweld.ir.node import Tensor
from tensorweld.ops import einsum as contractions


def _factors(*operands: Any, dtype: Any = None) -> list[Tensor]:
    """These functions make arrays of their operands first, so a Python number is not weak."""
    common = promote(*map(tracer_of, operands)) if dtype is None else element_type(dtype)
    return [tensor_of(operand, common) for operand in operands]


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    x, y = _factors(a, b)
    summed = [to_axes(side) for side in axes] if np.iterable(axes) else operator.index(axes)
    return fresh(contractions.tensordot(x, y, summed), is_scalar=False)


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        return tracer_of(a) * tracer_of(b)
    return tensordot(a, b, (-1, -2)) if np.ndim(b) > 2 else fresh(product(*_factors(a, b)))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) > 1 else dot(a, b)


implements(np.vdot)(lambda a, b: dot(np.ravel(a), np.ravel(b)))
implements(np.outer, np.linalg.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
implements(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    return functools.reduce(dot, arrays)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    count = operator.index(n)
    if count < 0:
        a, count = np.linalg.inv(a), -count
    if count < 2:
        return a if count else np.zeros_like(a) + making.eye(a.shape[-1], dtype=a.dtype)
    half = matrix_power(a, count // 2)
    return half @ half @ a if count % 2 else half @ half


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    if isinstance(operands[0], str):
        equation, *arrays = operands
    else:  # Each array is followed by a list of its axes' numbers, and the result's may end it.
        letters = string.ascii_uppercase + string.ascii_lowercase

        def spelled(labels: Any) -> str:
            return "".join("..." if label is Ellipsis else letters[label] for label in labels)

        arrays = list(operands[:-1:2])
        output = "->" + spelled(operands[-1]) if len(operands) % 2 else ""
        equation = ",".join(map(spelled, operands[1::2])) + output
    result = contractions.einsum(equation, *_factors(*arrays, dtype=dtype))
    if len(arrays) == 1 and result.rank and type(arrays[0]) is Tracer:
        return _perhaps_a_view(arrays[0], result)
    return Tracer(result, Layout.UNKNOWN if result.rank > 1 else Layout.DENSE, is_scalar=True)


def _perhaps_a_view(source: Tracer, result: Tensor) -> Tracer:
    """NumPy's einsum of one array is a view of it if nothing is summed."""
    before = source.tensor

    def read(whole: Tensor) -> Tensor:
        if whole is not before:
            raise unsupported("np.einsum's operand has been written to since. Copy the result.")
        return result

    return view_of(source, read, None, Layout.UNKNOWN)


@implements(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (making.array(x, ndmin=rank) for x in (a, b))
    spread = np.expand_dims(a, range(1, 2 * rank, 2)) * np.expand_dims(b, range(0, 2 * rank, 2))
    return spread.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    a, b = (np.moveaxis(tracer_of(x), axis, -1) for x in (a, b))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise invalid("np.cross takes vectors of three elements.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.moveaxis(np.stack(parts, -1), -1, axis)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = (np.atleast_1d(tracer_of(x)) for x in (a, v))
    if a.ndim != 1 or v.ndim != 1 or mode not in ("full", "same", "valid"):
        raise invalid("np.convolve takes two vectors, and 'full', 'same' or 'valid'.")
    a, v = (v, a) if v.size > a.size else (a, v)
    widths = {"full": v.size - 1, "same": (v.size // 2, (v.size - 1) // 2), "valid": 0}

    def windows(x: Any) -> Any:
        return np.lib.stride_tricks.sliding_window_view(np.pad(x, widths[mode]), v.size)

    if mode == "valid" or v.dtype.kind in "biu":
        return windows(a) @ v[::-1]
    # An infinite weight must not meet the padding.
    return np.vecdot(np.conj(windows(a)), np.where(windows(np.ones_like(a, bool)), v[::-1], 0))


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if np.size(v) > np.size(a):
        return correlate(v, a, mode)[::-1].copy()
    return convolve(a, tracer_of(v)[::-1], mode)


@implements(np.cov)
def cov(m: Any, *, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Any:
    rows = np.atleast_2d(m if rowvar else m.T).astype(np.float64)
    centred = rows - rows.mean(axis=1, keepdims=True)
    lost = (0 if bias else 1) if ddof is None else ddof
    return np.squeeze(centred @ centred.T / max(rows.shape[1] - lost, 0))
