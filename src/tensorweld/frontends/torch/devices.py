"""Which tensors the kernels can take, and how memory passes to and from them without a copy."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import Array, DType

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.value): dtype for dtype in DType}

_OMP_PAUSE_SOFT = 1


def require_supported(tensor: torch.Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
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
        return torch._C._to_dlpack_versioned(self.tensor)  # The old form is read-only to NumPy.


def to_array(tensor: torch.Tensor) -> Any:
    """What an executable takes: a NumPy view, or else the CUDA tensor itself."""
    if tensor.is_conj():
        tensor = tensor.resolve_conj()
    if tensor.is_cuda:
        return tensor
    if tensor.dtype is torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(DType.BFLOAT16.numpy)
    return np.from_dlpack(_Exported(tensor))


def to_tensor(array: Array | torch.Tensor, dtype: DType) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if dtype is DType.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def snapshot(tensor: torch.Tensor) -> Array:
    """A copy that later changes to the tensor do not reach."""
    return np.array(to_array(tensor.detach().cpu()), order="C")


def copy_of(operand: Array | torch.Tensor) -> Array:
    return snapshot(operand) if isinstance(operand, torch.Tensor) else operand.copy()


def devices_of(value: Any) -> list[torch.device]:
    """Of the tensors that an operator gives."""
    results = value if isinstance(value, list | tuple) else [value]
    return [x.device for x in results if isinstance(x, torch.Tensor)]


def selecting(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def draw_seed() -> Any:
    return to_array(torch.empty((), dtype=torch.int64, device="cpu").random_())


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    # Looked up through torch's own library, to get the OpenMP runtime that it is linked to.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def rest_torch_threads() -> None:
    """Stop torch's idle OpenMP workers, which spin for milliseconds after each operator."""
    if pause := _openmp_pause():
        pause(_OMP_PAUSE_SOFT)
