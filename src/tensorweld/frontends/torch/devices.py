"""Which tensors the kernels can take, and how memory passes to and from them without a copy."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import Array, DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}

_OMP_PAUSE_SOFT = 1


def require_supported(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedError(f"tensors on {tensor.device.type} are not supported")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported")
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"{tensor.dtype} is not supported")
    if tensor.is_neg() or tensor._is_zerotensor():
        raise UnsupportedError("tensors whose values are not in memory are not supported")


class _Exported:
    """A DLPack producer. `Tensor.numpy` would stop the user's storage from ever being resized."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch._C._to_dlpack(self.tensor)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(DType.BFLOAT16.numpy)
    return np.from_dlpack(_Exported(tensor))


def to_tensor(array: Array, dtype: DType) -> torch.Tensor:
    if dtype is DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def snapshot(tensor: torch.Tensor) -> Array:
    """A copy that later changes to the tensor do not reach."""
    return to_array(tensor).copy()


def draw_seed() -> Array:
    return to_array(torch.empty((), dtype=torch.int64, device="cpu").random_())


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    # Looked up through torch's own library, to get the OpenMP runtime that it is linked to.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def rest_torch_threads() -> None:
    """Stop torch's idle OpenMP workers, which spin for milliseconds after each operator."""
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)
