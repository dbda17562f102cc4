"""Constants in the layouts that kernels read, each made once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.kernel.layout import Layouts

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE


class Constants:
    """Large arrays are cut from slabs, which NumPy asks the system to back with huge pages."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts = layouts
        self._derived: dict[tuple[Tensor, Hashable], Tensor] = {}
        self._free: Array = np.empty(0, np.uint8)
        self._given = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            large = self._given + size >= _HUGE_PAGE
            alignment = _HUGE_PAGE if large else _ALIGNMENT
            slab = np.empty(max(size, _SLAB * large) + alignment, np.uint8)
            self._free = slab[-slab.ctypes.data % alignment :]
        array, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self._given += size
        return array.view(dtype.numpy).reshape(shape)

    def derived(self, source: Tensor, key: Hashable, make: Callable[[], Array]) -> Tensor:
        if (source, key) not in self._derived:
            self._derived[source, key] = constant(make(), name=source.name)
        return self._derived[source, key]

    def laid_out(self, x: Tensor) -> Tensor:
        value, order = x.value, self._layouts.order(x)
        assert value is not None
        return self.derived(
            x, order, lambda: np.require(value.transpose(order), requirements=("C", "A"))
        )
