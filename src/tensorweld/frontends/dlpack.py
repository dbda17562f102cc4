"""Arrays of other libraries, which `device="cuda"` takes where they lie."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import Array, DType

_SHORT = 1024
_NAMES = {dtype.value for dtype in DType}


def is_foreign(value: object) -> bool:
    return hasattr(type(value), "__dlpack_device__") and not isinstance(value, np.ndarray)


def described(value: Any) -> Any:
    """A foreign array with a `shape`, `dtype` and `tolist`, none of which DLPack promises."""
    spelled = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if spelled in _NAMES and hasattr(value, "shape") and hasattr(value, "tolist"):
        return value
    return import_module("torch").from_dlpack(value)


def dtype_of(value: Any) -> np.dtype[Any]:
    name = str(value.dtype).removeprefix("torch.")
    try:
        return DType(name).numpy
    except ValueError:
        known = ", ".join(map(str, DType))
        raise UnsupportedError(f"{name} is not supported. The dtypes are {known}.") from None


def stand_in(value: Any) -> Array:
    """An array of its type. Nothing touches it, so it takes no memory."""
    return np.empty(tuple(value.shape), dtype_of(value))


def readable(value: Any) -> Any:
    """On the host if it is short, as the shapes and axes that a plan can depend on are."""
    if not is_foreign(value) or math.prod(value.shape) > _SHORT:
        return value
    return np.array(value.tolist(), dtype_of(value)).reshape(tuple(value.shape))
