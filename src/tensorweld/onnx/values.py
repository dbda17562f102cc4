"""`OrtValue`: an array that is handed to a session, or that one gives, without a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.onnx.description import element_type as element_type_of
from tensorweld.onnx.errors import InvalidArgument, NotSupported
from tensorweld.pages import address_of

_DLPACK_CPU = 1, 0


def require_cpu(device_type: str) -> None:
    if device_type != "cpu" and str(device_type).lower() != "cpu":
        raise NotSupported(f"A session's values lie on the CPU, not on {device_type!r}.")


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """The caller's memory as an array. The caller keeps it alive."""
    dtype, shape = element_type_of(element_type).dtype, _checked_shape(shape)
    if dtype.hasobject:
        raise InvalidArgument("Strings cannot be bound by their address.")
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not isinstance(address, int | np.integer) or address <= 0:
        raise InvalidArgument(f"{address!r} is not the address of a buffer.")
    memory = {"data": (int(address), False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.ndarray(shape, dtype, np.asarray(SimpleNamespace(__array_interface__=memory)))


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InvalidArgument(f"{list(sizes)} is not a shape.")
    return sizes


class OrtDevice:
    """The CPU."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0


class OrtValue:
    """It holds an array in C order, a list for a sequence, or None before a run has filled it."""

    def __init__(self, held: Any, type_name: str = "") -> None:
        self._held, self._type_name = held, type_name

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is in C order."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray) or type(numpy_obj).__name__ == "MaskedArray":
            raise InvalidArgument(f"A plain array is needed, not {type(numpy_obj).__name__}.")
        return cls(np.asarray(numpy_obj, element_type_of(numpy_obj.dtype).dtype, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits, as a type that NumPy lacks."""
        dtype = element_type_of(onnx_element_type).dtype
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise InvalidArgument(f"An array of {data.dtype} cannot be read as {dtype}.")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(_checked_shape(shape), element_type_of(element_type).dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        if not hasattr(data, "__dlpack__"):  # A bare capsule.
            capsule = data
            data = SimpleNamespace(__dlpack__=lambda **_: capsule)
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise InvalidArgument("The tensor must be contiguous.")
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> Array:
        """The array itself, not a copy."""
        if not self.is_tensor():
            raise InvalidArgument(f"This value holds no tensor, but {type(self._held).__name__}.")
        array: Array = self._held
        return array.view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def update_inplace(self, data: Array | OrtValue) -> None:
        new, own = np.asarray(data), self.numpy()
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise InvalidArgument(
                f"The value is {own.dtype} of shape {own.shape}, and cannot take {new.dtype} of "
                f"shape {new.shape}."
            )
        own[...] = new.reshape(own.shape)

    def data_ptr(self) -> int:
        return address_of(self.numpy())

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return self._type_name or f"tensor({element_type_of(self.numpy().dtype).name})"

    def element_type(self) -> int:
        return element_type_of(self.numpy().dtype).code

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self._type_name.startswith("seq(tensor")
