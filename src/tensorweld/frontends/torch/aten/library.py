"""Transforms and factorisations as calls to NumPy, in a program that runs without torch."""

from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.torch.aten.registry import LIBRARY_RULES, Call, lowers
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.ops import views
from tensorweld.ops.host import library


def _transform(
    name: str, call: Call, x: Tensor, axes: Sequence[int], scaling: int, **more: Any
) -> Tensor:
    """torch divides by the length to the power of half of `scaling`, in either direction."""
    norms = ("backward", "ortho", "forward")
    norm = norms[2 - scaling if name.startswith("i") else scaling]
    options = {"axes": tuple(axes), "norm": norm, **more}
    return library.call(f"numpy.fft.{name}", x, dtypes=[call.dtype], **options)[0] if axes else x


@lowers("_fft_c2c", LIBRARY_RULES)
def _complex(call: Call, z: Tensor, axes: Sequence[int], scaling: int, forward: bool) -> Tensor:
    return _transform("fftn" if forward else "ifftn", call, z, axes, scaling)


@lowers("_fft_r2c", LIBRARY_RULES)
def _from_real(call: Call, x: Tensor, axes: Sequence[int], scaling: int, halved: bool) -> Tensor:
    return _transform("rfftn" if halved else "fftn", call, x, axes, scaling)


@lowers("_fft_c2r", LIBRARY_RULES)
def _to_real(call: Call, z: Tensor, axes: Sequence[int], scaling: int, length: Size) -> Tensor:
    return _transform("irfftn", call, z, axes, scaling, s=tuple(call.shape[n] for n in axes))


def _with_status(call: Call, *results: Tensor | None) -> list[Tensor | None]:
    """torch's last result tells of a failure, for which NumPy raises. So it is always zero."""
    status = call.types[-1]
    assert status
    spare = [None] * (len(call.types) - len(results) - 1)
    return [*results, *spare, views.full(status.shape, 0, DType.INT32)]


@lowers("linalg_inv_ex", LIBRARY_RULES)
def _inverse(call: Call, a: Tensor, **_: Any) -> list[Tensor | None]:
    return _with_status(call, *library.call("numpy.linalg.inv", a))


@lowers("linalg_cholesky_ex", LIBRARY_RULES)
def _cholesky(call: Call, a: Tensor, upper: bool = False, **_: Any) -> list[Tensor | None]:
    return _with_status(call, *library.call("numpy.linalg.cholesky", a, upper=upper))


@lowers("_linalg_solve_ex", LIBRARY_RULES)
def _solve(call: Call, a: Tensor, b: Tensor, left: bool = True, **_: Any) -> list[Tensor | None]:
    hint = call.sizes.hint
    if b.rank == 1 or list(map(hint, b.shape)) == list(map(hint, a.shape[:-1])):
        b = views.expand_dims(b, -1)
    turned = (lambda x: x) if left else views.matrix_transpose
    return _with_status(call, turned(*library.call("numpy.linalg.solve", turned(a), b=turned(b))))


@lowers("_linalg_det", LIBRARY_RULES)
def _determinant(call: Call, a: Tensor) -> list[Tensor | None]:
    return [*library.call("numpy.linalg.det", a), None, None]


@lowers("_linalg_slogdet", LIBRARY_RULES)
def _log_determinant(call: Call, a: Tensor) -> list[Tensor | None]:
    return [*library.call("numpy.linalg.slogdet", a, dtypes=[a.dtype, a.dtype.real]), None, None]
