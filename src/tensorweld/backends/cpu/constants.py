"""Constants in the layouts that kernels read, each made once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.microkernel import Tile
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.pages import copy_in_pieces, release_mapped_pages

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE


class Panels(NamedTuple):
    """A constant as a product's right side: [batch, panel, depth, column, group], zero-padded."""

    source: Tensor
    order: tuple[int, ...]
    """Of its axes other than those of size 1, such that they then reshape to `shape`."""
    shape: tuple[int, int, int]
    """Batch, terms and columns."""
    tile: Tile


class Constants:
    """Large arrays are cut from slabs, which NumPy asks the system to back with huge pages."""

    def __init__(self) -> None:
        self._made: dict[Panels | tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._free: Array = np.empty(0, np.uint8)
        self._given = 0

    def laid_out(self, x: Tensor, order: tuple[int, ...]) -> Tensor:
        if (x, order) not in self._made:
            assert x.value is not None
            array = np.require(x.value.transpose(order), requirements=("C", "A"))
            self._made[x, order] = constant(array, name=x.name)
            release_mapped_pages(x.value)
        return self._made[x, order]

    def packed(self, panels: Panels) -> Tensor:
        if panels not in self._made:
            self._made[panels] = constant(self._pack(panels), name=panels.source.name)
        return self._made[panels]

    def _pack(self, panels: Panels) -> Array:
        source, order, (batch, terms, columns), tile = panels
        assert source.value is not None
        matrices = source.value.squeeze().transpose(order).reshape(batch, terms, columns)
        width, group = tile.columns, tile.group
        if terms % group:
            matrices = np.pad(matrices, ((0, 0), (0, 1), (0, 0)))
        depth, (whole, left) = -(-terms // group), divmod(columns, width)
        packed = self._empty((batch, whole + bool(left), depth, width, group), tile.operands)
        grouped = matrices.reshape(batch, depth, group, columns)
        full = grouped[..., : whole * width].reshape(batch, depth, group, whole, width)
        for member in range(group):  # NumPy copies slowly when the innermost axis is a pair.
            copy_in_pieces(packed[:, :whole, ..., member], full[:, :, member].swapaxes(1, 2))
        if left:
            packed[:, whole] = 0
            packed[:, whole, :, :left] = grouped[..., whole * width :].swapaxes(2, 3)
        release_mapped_pages(source.value)
        return packed

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            large = self._given + size >= _HUGE_PAGE
            alignment = _HUGE_PAGE if large else _ALIGNMENT
            slab = np.empty(max(size, _SLAB * large) + alignment, np.uint8)
            self._free = slab[-slab.ctypes.data % alignment :]
        array, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self._given += size
        return array.view(dtype.numpy).reshape(shape)
