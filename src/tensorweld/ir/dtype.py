"""Element types."""

from __future__ import annotations

from enum import Enum
from string import ascii_lowercase
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorweld.concurrency import cached_property
from tensorweld.errors import UnsupportedError

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """An element type. Its value is NumPy's name for it."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    def __init__(self, name: str) -> None:
        self.is_float = "float" in name
        self.is_complex = "complex" in name
        self.is_inexact = self.is_float or self.is_complex
        self.is_integer = "int" in name
        self.is_signed = name.startswith("int")
        self.bits = 8 if name == "bool" else int(name.lstrip(ascii_lowercase))
        self.itemsize = self.bits // 8

    __hash__ = object.__hash__  # Enum's runs in Python.

    def __str__(self) -> str:
        return str(self.value)

    __repr__ = __str__

    @staticmethod
    def of(dtype: DType | DTypeLike) -> DType:
        """The type that NumPy means by `dtype`, in either byte order."""
        if isinstance(dtype, DType):
            return dtype
        name = np.dtype(dtype).name
        try:
            return DType(name)
        except ValueError:
            known = ", ".join(map(str, DType))
            raise UnsupportedError(f"{name} is not supported. The dtypes are {known}.") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            import ml_dtypes  # Slow to load, and few programs need it.

            return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
        return np.dtype(str(self))

    @property
    def widened(self) -> DType:
        """The type that arithmetic is done in: float32 for the 16-bit floats."""
        return DType.FLOAT32 if self.is_float and self.bits == 16 else self

    @property
    def real(self) -> DType:
        """The type of a complex number's parts, and any other as it is."""
        return DType(f"float{self.bits // 2}") if self.is_complex else self

    @property
    def complex(self) -> DType:
        """The narrowest complex type that holds this float."""
        return DType.COMPLEX128 if self.real is DType.FLOAT64 else DType.COMPLEX64

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return float("-inf")
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return float("inf")
        return 1 if self is DType.BOOL else (1 << self.bits - self.is_signed) - 1


ALL = frozenset(DType)
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
COMPLEX = frozenset(dtype for dtype in DType if dtype.is_complex)
REAL = ALL - COMPLEX
"""The types that have an order, and the only ones that reach fusion and the back ends."""
NUMBERS = FLOATS | INTEGERS
INEXACT = FLOATS | COMPLEX
ARITHMETIC = NUMBERS | COMPLEX
BITS = INTEGERS | {DType.BOOL}
