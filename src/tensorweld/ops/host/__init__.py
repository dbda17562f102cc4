"""Steps that Python runs between kernels: those whose shapes depend on data, and two rare ones.

The former take the name of the symbol that they define. Lists of positions are all that they
make, so the data itself is moved by ordinary gathers.
"""

from collections.abc import Sequence

import numpy as np

from tensorweld.errors import InputError, ModelError
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import FLOATS, Array, DType
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import Size, symbol
from tensorweld.ops.maps import widen_array
from tensorweld.ops.shapes import common_dtype, replace_at


def _measure_type(*sizes: Tensor, names: tuple[str, ...]) -> list[TensorType]:
    if len(sizes) != len(names) or any(x.type != (DType.INT64, ()) for x in sizes):
        raise ModelError("each name needs one int64")
    return [TensorType(DType.BOOL, (symbol(name), 0)) for name in names]


def negative_size(name: str, size: int) -> InputError:
    return InputError(f"The size {name!r} came out as {size}, which is negative.")


def _measure_arrays(*sizes: Array, names: Sequence[str]) -> list[Array]:
    for size, name in zip(sizes, names, strict=True):
        if size < 0:
            raise negative_size(name, int(size))
    return [np.empty((int(size), 0), bool) for size in sizes]


measure = primitive(Op("measure", Kind.HOST, _measure_type, _measure_arrays))
"""Define a symbol for each computed int64. The results are empty, with it as their first size."""

nonzero = primitive(
    Op(
        "nonzero",
        Kind.HOST,
        lambda x, count: TensorType(DType.INT64, (x.rank, symbol(count))),
        lambda x, count: np.argwhere(x).T,
    )
)


def _unique_type(x: Tensor, *, count: str, by_value: bool) -> list[TensorType]:
    if not x.rank:
        raise ModelError("it must have an axis")
    each = TensorType(DType.INT64, (symbol(count),))
    return [each, TensorType(DType.INT64, x.shape[:1]), each]


def _unique_arrays(x: Array, *, count: str, by_value: bool) -> list[Array]:
    _, first, inverse, counts = np.unique(widen_array(x), True, True, True, axis=0)
    order = np.arange(len(first)) if by_value else np.argsort(first)
    return [first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]]


unique = primitive(Op("unique", Kind.HOST, _unique_type, _unique_arrays))
"""For the rows of a tensor: where each kind is first, the kind of each, and how many there are."""


def _suppress_type(corners: Tensor, scores: Tensor, *limits: Tensor, count: str) -> TensorType:
    if corners.rank != 3 or scores.rank != 3 or corners.shape[2] != 4:
        raise ModelError("it takes boxes [batch, n, 4] and scores [batch, classes, n]")
    if len(limits) != 3 or any(limit.rank for limit in limits):
        raise ModelError("it takes three limits, each one number")
    return TensorType(DType.INT64, (symbol(count), 3))


def _suppress_arrays(
    corners: Array, scores: Array, most: Array, overlap: Array, floor: Array, *, count: str
) -> Array:
    low = np.minimum(corners[..., :2], corners[..., 2:])
    high = np.maximum(corners[..., :2], corners[..., 2:])
    areas = (high - low).prod(-1)
    chosen = []
    for batch, category in np.ndindex(scores.shape[:2]):
        row = scores[batch, category]
        left = np.flatnonzero(row > floor)
        left = left[np.argsort(-row[left], kind="stable")]
        for _ in range(min(int(most), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((batch, category, best))
            start = np.maximum(low[batch, best], low[batch, left])
            stop = np.minimum(high[batch, best], high[batch, left])
            shared = np.maximum(stop - start, 0).prod(-1)
            left = left[~(shared / (areas[batch, best] + areas[batch, left] - shared) > overlap)]
    return np.array(chosen, np.int64).reshape(-1, 3)


suppress_boxes = primitive(Op("suppress_boxes", Kind.HOST, _suppress_type, _suppress_arrays))
"""Non-maximum suppression: rows of (batch, class, box), from two opposite corners of each box."""


def _determinant_type(x: Tensor) -> TensorType:
    if x.rank < 2:
        raise ModelError("it takes matrices")
    require_equal(x.shape[-1], x.shape[-2], "a determinant needs a square matrix")
    return TensorType(common_dtype([x], FLOATS), x.shape[:-2])


determinant = primitive(
    Op("determinant", Kind.HOST, _determinant_type, lambda x: np.linalg.det(widen_array(x)))
)


def _fourier_type(
    x: Tensor, *, axis: int, length: Size, inverse: bool, onesided: bool
) -> TensorType:
    if not 0 <= axis < x.rank - 1 or x.shape[-1] not in (1, 2):
        raise ModelError("it needs a signal axis, and a last axis of one or two parts")
    require_at_most(1, length, "a transform cannot be empty")
    count = length // 2 + 1 if onesided and not inverse else length
    parts = 1 if onesided and inverse else 2
    return TensorType(common_dtype([x], FLOATS), (*replace_at(x.shape, axis, count)[:-1], parts))


def _fourier_array(x: Array, *, axis: int, length: int, inverse: bool, onesided: bool) -> Array:
    x = widen_array(x)
    is_real = x.shape[-1] == 1
    signal = x[..., 0] if is_real else x[..., 0] + 1j * x[..., 1]
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    # NumPy's transform of real numbers leaves the first and last frequencies exactly real.
    forward = np.fft.rfft if is_real and onesided else np.fft.fft
    spectrum = (np.fft.ifft if inverse else forward)(signal, length, axis)
    if onesided and not is_real:
        spectrum = spectrum.take(np.arange(length // 2 + 1), axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


fourier = primitive(Op("fourier", Kind.HOST, _fourier_type, _fourier_array))
"""The discrete Fourier transform, with real and imaginary parts along the last axis."""
