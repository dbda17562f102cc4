"""Filters, `unique`, and the functions of complex numbers that have no kernels: their shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, maximum, minimum
from tensorweld.ops import maps
from tensorweld.ops.host.library import Function, Shapes, define
from tensorweld.ops.shapes import normalize_axes, normalize_axis


def _like_first(x: Tensor, **_: Any) -> Shapes:
    return [x.shape]


def _unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    **_: Any,
) -> Shapes:
    values: Sequence[Size | None] = (None,)
    inverse = x.shape
    if axis is not None:
        axis = normalize_axis(axis, x.rank)
        values, inverse = (*x.shape[:axis], None, *x.shape[axis + 1 :]), (x.shape[axis],)
    return [
        values,
        *[(None,)] * return_index,
        *[inverse] * return_inverse,
        *[(None,)] * return_counts,
    ]


define("numpy", "unique", Function(_unique))
define("numpy", "unique_values", Function(_unique))
define("numpy", "unique_counts", Function(lambda x: _unique(x, return_counts=True)))
define("numpy", "unique_inverse", Function(lambda x: _unique(x, return_inverse=True)))
define("numpy", "unique_all", Function(lambda x: _unique(x, True, True, True)))

_IMAGE_FILTERS = """
    correlate correlate1d convolve convolve1d gaussian_filter gaussian_filter1d gaussian_laplace
    gaussian_gradient_magnitude laplace sobel prewitt uniform_filter uniform_filter1d
    minimum_filter minimum_filter1d maximum_filter maximum_filter1d median_filter rank_filter
    percentile_filter spline_filter spline_filter1d shift grey_erosion grey_dilation grey_opening
    grey_closing morphological_gradient morphological_laplace white_tophat black_tophat
    binary_erosion binary_dilation binary_opening binary_closing binary_fill_holes
    distance_transform_edt
"""
define("scipy.ndimage", _IMAGE_FILTERS, Function(_like_first))
define("scipy.ndimage", "zoom rotate affine_transform map_coordinates", Function(None))


def _filtered(first: Tensor, x: Tensor, zi: Tensor | None = None, **_: Any) -> Shapes:
    return [x.shape] if zi is None else [x.shape, zi.shape]


def _convolved(in1: Tensor, in2: Tensor, mode: str = "full", axes: Any = None, **_: Any) -> Shapes:
    def size(axis: int, m: Size, n: Size) -> Size:
        if axis not in normalize_axes(axes, in1.rank):
            return maximum(m, n)
        return m + n - 1 if mode == "full" else maximum(m, n) - minimum(m, n) + 1

    return [in1.shape if mode == "same" else list(map(size, range(in1.rank), in1.shape, in2.shape))]


define("scipy.signal", "lfilter filtfilt sosfilt sosfiltfilt", Function(_filtered))
define("scipy.signal", "savgol_filter medfilt medfilt2d wiener detrend", Function(_like_first))
_CONVOLUTIONS = "convolve correlate fftconvolve oaconvolve convolve2d correlate2d"
define("scipy.signal", _CONVOLUTIONS, Function(_convolved))
define("scipy.signal", "hilbert resample resample_poly decimate welch periodogram", Function(None))


def _reduced(x: Tensor, axis: Any = None, keepdims: bool = False) -> Shapes:
    axes = normalize_axes(axis, x.rank)
    kept = [size for place, size in enumerate(x.shape) if place not in axes]
    return [
        [1 if place in axes else size for place, size in enumerate(x.shape)] if keepdims else kept
    ]


def _along(x: Tensor, axis: int | None = -1, **_: Any) -> Shapes:
    return [(x.size,) if axis is None else x.shape]


def _elementwise(x: Tensor) -> Mapping[str, Any]:
    return {"": x}


def _inverse_function(name: str, slope: Callable[[Tensor], Tensor]) -> None:
    derivative = lambda grads, results, z: [grads[0] * slope(z)]  # noqa: E731
    define("numpy", name, Function(_like_first, derivative, _elementwise))


define("numpy", "prod max min argmax argmin", Function(_reduced))
define("numpy", "cumprod sort argsort", Function(_along))
_inverse_function("arcsin", lambda z: 1 / maps.sqrt(1 - z * z))
_inverse_function("arccos", lambda z: -1 / maps.sqrt(1 - z * z))
_inverse_function("arctan", lambda z: 1 / (1 + z * z))
_inverse_function("arcsinh", lambda z: 1 / maps.sqrt(1 + z * z))
_inverse_function("arccosh", lambda z: 1 / (maps.sqrt(z - 1) * maps.sqrt(z + 1)))
_inverse_function("arctanh", lambda z: 1 / (1 - z * z))
