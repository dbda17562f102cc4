"""NumPy's functions of complex arrays. One that is not named here has no traced form for them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions import library, products, reducing
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implementation_of, implements
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    dtype_of,
    fresh,
    promoted,
    tracer_of,
    view_of,
)
from tensorweld.frontends.numpy.tracing.scalars import plain
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps

_AS_ON_REALS = [
    "shape",
    "ndim",
    "size",
    "result_type",
    "iscomplexobj",
    "isrealobj",
    "real",
    "imag",
    "angle",
    "isreal",
    "iscomplex",
    "array",
    "asarray",
    "asanyarray",
    "ascontiguousarray",
    "copy",
    "astype",
    "copyto",
    "full",
    "full_like",
    "zeros_like",
    "ones_like",
    "empty_like",
    "linspace",
    "tril",
    "triu",
    "diag",
    "fill_diagonal",
    "reshape",
    "ravel",
    "expand_dims",
    "squeeze",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "transpose",
    "swapaxes",
    "matrix_transpose",
    "moveaxis",
    "flip",
    "flipud",
    "fliplr",
    "rot90",
    "broadcast_to",
    "broadcast_arrays",
    "array_split",
    "split",
    "hsplit",
    "vsplit",
    "dsplit",
    "unstack",
    "diagonal",
    "sliding_window_view",
    "meshgrid",
    "concatenate",
    "stack",
    "hstack",
    "vstack",
    "dstack",
    "column_stack",
    "append",
    "tile",
    "repeat",
    "roll",
    "take",
    "take_along_axis",
    "put_along_axis",
    "put",
    "putmask",
    "pad",
    "delete",
    "block",
    "apply_along_axis",
    "compress",
    "extract",
    "nonzero",
    "flatnonzero",
    "argwhere",
    "where",
    "select",
    "sum",
    "prod",
    "mean",
    "nansum",
    "nanprod",
    "nanmean",
    "average",
    "any",
    "all",
    "count_nonzero",
    "cumsum",
    "cumprod",
    "diff",
    "trapezoid",
    "gradient",
    "polyval",
    "isclose",
    "allclose",
    "array_equal",
    "tensordot",
    "dot",
    "inner",
    "outer",
    "matmul",
    "multi_dot",
    "matrix_power",
    "einsum",
    "trace",
    "kron",
    "cross",
    "convolve",
    "fftshift",
    "ifftshift",
]


@implements(complex)
def form_of(function: Any) -> Any:
    if function in _FORMS:
        return _FORMS[function]
    is_shared = function.__name__ in _AS_ON_REALS or library.name_of(function)
    return implementation_of(function) if is_shared else None


def _part(z: Any, read: Callable[[Tensor], Tensor], write: Any) -> Any:
    x = tracer_of(z)
    part = view_of(x, read, write, max(x.layout, Layout.ORDERED))
    part.weak = x.weak
    return part


@implements(np.real)
def real(val: Any) -> Any:
    if type(val) is not Tracer or val.dtype.kind != "c":
        return val if type(val) is Tracer else val.real
    return _part(val, maps.real, lambda whole, part: maps.complex(part, maps.imag(whole)))


@implements(np.imag)
def imag(val: Any) -> Any:
    if type(val) is not Tracer:
        return val.imag
    if val.dtype.kind != "c":
        return _part(val, lambda x: np.zeros_like(val).tensor, None)  # type: ignore[attr-defined]
    return _part(val, maps.imag, lambda whole, part: maps.complex(maps.real(whole), part))


@implements(np.angle)
def angle(z: Any, deg: Any = False) -> Any:
    x = tracer_of(z)
    radians = np.arctan2(x.imag if x.dtype.kind == "c" else 0, x.real)
    return radians * (180 / np.pi) if deg else radians


implements(np.isreal)(lambda x: np.imag(x) == 0)
implements(np.iscomplex)(lambda x: np.imag(x) != 0)


def _on_parts(function: Any, z: Any, *args: Any, **options: Any) -> Any:
    parts = [function(part, *args, **options) for part in (np.real(z), np.imag(z))]
    return fresh(maps.complex(*promoted(*parts)), z)


def _nan_to_num(x: Any, copy: Any = True, *args: Any, **options: Any) -> Any:
    result = _on_parts(np.nan_to_num, x, copy, *args, **options)
    return result if copy or tracer_of(x).is_scalar else x


def _variance(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    if dtype is not None or "mean" in options:
        raise unsupported(hints.missing("np.var of complex numbers with dtype= or mean="))
    return np.var(np.real(a), axis, **options) + np.var(np.imag(a), axis, **options)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    is_of_matrices = (np.ndim(x) if axis is None else np.size(axis)) == 2
    by_singular_values = is_of_matrices and plain(ord) in (2, -2, "nuc")
    return reducing.norm(x if by_singular_values else abs(x), ord, axis, keepdims)


def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    return products.correlate(a, np.conj(v) if dtype_of(v).kind == "c" else v, mode)


_FORMS: dict[Any, Callable[..., Any]] = {
    np.var: _variance,
    np.std: reducing.std,
    np.round: lambda a, decimals=0: _on_parts(np.round, a, decimals),
    np.nan_to_num: _nan_to_num,
    np.vdot: lambda a, b: np.dot(np.conj(np.ravel(a)), np.ravel(b)),
    np.correlate: _correlate,
    np.linalg.norm: _norm,
    np.linalg.vector_norm: lambda x, **options: reducing.vector_norm(abs(x), **options),
    np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": _norm(
        x, ord, (-2, -1), keepdims
    ),
    **{
        getattr(np, x): library.stepping(f"numpy.{x}")
        for x in ["max", "min", "argmax", "argmin", "sort", "argsort"]
    },
}
_FORMS |= {np.around: _FORMS[np.round], np.amax: _FORMS[np.max], np.amin: _FORMS[np.min]}
