"""Constants in the layouts that kernels read, each made once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorweld.backends.cpu.products.tiles import Format, Tile, choose_tile
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import Coded, Index
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.ops.packed import unpack_array
from tensorweld.pages import copy_in_pieces, pieces, release_mapped_pages

_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE
_WORTH_HALVING = 1 << 14
_WORTH_SHARING = 1 << 14
_in_use: WeakValueDictionary[object, Array] = WeakValueDictionary()


class Panels(NamedTuple):
    """A constant as a product's right side: [batch, panel, line, column, group], zero-padded."""

    source: Tensor
    order: tuple[int, ...]
    """Of its axes, such that they then reshape to `shape`, codes once they are unpacked."""
    shape: tuple[int, int, int]
    """Batch, terms and columns."""
    tile: Tile

    def offset(self, index: Index) -> Size:
        """Of a byte of codes, where the source has a row of whole words for each column."""
        (column, byte), width = index, self.tile.columns
        line = column // width * (self.source.shape[1] // 4) + byte // 4
        return (line * width + column % width) * 4 + byte % 4


def panels_of_codes(coded: Coded, target: Target) -> Panels:
    """They are the same whatever multiplies by them."""
    terms, columns = coded.shape
    tile = choose_tile(target, DType.FLOAT32, columns)._replace(format=Format(bits=coded.bits))
    return Panels(coded.codes, (coded.axis, 1 - coded.axis), (1, terms, columns), tile)


class Dense(NamedTuple):
    """A constant with its axes in an order."""

    source: Tensor
    order: tuple[int, ...]


Recipe: TypeAlias = Dense | Panels


class Constants:
    """Large arrays are cut from slabs, which NumPy asks the system to back with huge pages."""

    def __init__(self) -> None:
        self._made: dict[Recipe, Array] = {}
        self._slab = self._free = np.empty(0, np.uint8)
        self._given = 0

    def make(self, recipe: Recipe) -> Array:
        if recipe not in self._made:
            slab, free = self._slab, self._free
            made = self._pack(recipe) if isinstance(recipe, Panels) else _in_order(*recipe)
            self._made[recipe] = shared(made)
            if self._made[recipe] is not made:  # Its room serves the next one.
                self._free = free if slab is self._slab else self._slab
        return self._made[recipe]

    def _pack(self, panels: Panels) -> Array:
        source, order, (batch, terms, columns), tile = panels
        assert source.value is not None
        matrices, group = source.value.transpose(order), tile.group
        dtype = tile.format.element or tile.operands
        if tile.format.bits:
            matrices = _words(source.value, order[0], terms, tile.format.bits)[:, :columns]
            terms, group, dtype = len(matrices), 1, DType.UINT32
        elif dtype is DType.BFLOAT16:
            matrices, dtype = _halves(matrices)[..., -1], DType.UINT16
        matrices = matrices.reshape(batch, terms, columns)
        if terms % group:
            matrices = np.pad(matrices, ((0, 0), (0, -terms % group), (0, 0)))
        width = tile.columns
        depth, (whole, left) = -(-terms // group), divmod(columns, width)
        packed = self._empty((batch, whole + bool(left), depth, width * group), dtype)
        grouped = matrices.reshape(batch, depth, group, columns)
        _fill(packed[:, :whole], grouped[..., : whole * width], tile)
        if left:
            padding = ((0, 0),) * 3 + ((0, width - left),)
            _fill(packed[:, whole:], np.pad(grouped[..., whole * width :], padding), tile)
        release_mapped_pages(source.value)
        return packed

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            large = self._given + size >= _HUGE_PAGE
            alignment = _HUGE_PAGE if large else CACHE_LINE
            slab = np.empty(max(size, _SLAB * large) + alignment, np.uint8)
            self._free = self._slab = slab[-slab.ctypes.data % alignment :]
        array, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        self._given += size
        return array.view(dtype.numpy).reshape(shape)


def shared(array: Array) -> Array:
    """An equal constant of another plan, if there is one. A model's plans all pack its weights."""
    if array.nbytes < _WORTH_SHARING:
        return array
    flat = array.reshape(-1).view(np.uint8)
    sample = flat[:: len(flat) // 61].tobytes()
    twin = _in_use.setdefault((array.shape, array.dtype, sample), array)
    pairs = zip(pieces(flat), pieces(twin.reshape(-1).view(np.uint8)), strict=True)
    return twin if twin is array or all(np.array_equal(a, b) for (_, a), (_, b) in pairs) else array


def _in_order(x: Tensor, order: tuple[int, ...]) -> Array:
    assert x.value is not None
    array = np.require(x.value.transpose(order), requirements=("C", "A"))
    release_mapped_pages(x.value)
    return array


def _fill(panels: Array, grouped: Array, tile: Tile) -> None:
    """Copy [batch, depth, group, column] into whole panels.

    Each member of a group is copied on its own, because NumPy is slow with a short innermost axis.
    """
    batch, count, depth, _ = panels.shape
    if tile.is_paired:
        parts = (tile.vectors // 2, 2, tile.lanes)
        source = grouped.reshape(batch, depth, count, *parts).transpose(4, 0, 2, 1, 3, 5)
    else:
        parts = (grouped.shape[2], count, tile.columns)
        source = grouped.reshape(batch, depth, *parts).transpose(2, 0, 3, 1, 4)
    target = panels.reshape(*source.shape[1:], len(source))
    for member, part in enumerate(source):
        copy_in_pieces(target[..., member], part)


def _words(codes: Array, axis: int, terms: int, bits: int) -> Array:
    """Codes as [line, column], a word holding a column's next terms. Mostly that is a view."""
    each = 32 // bits
    lines = -(-terms // each)
    if axis == 1:
        missing = 4 * lines - codes.shape[1]
        rows = np.pad(codes, ((0, 0), (0, missing))) if missing > 0 else codes[:, : 4 * lines]
        return (rows if rows.strides[1] == 1 else rows.copy()).view("<u4").T
    words = np.zeros((lines, codes.shape[1] * 8 // bits, 4), np.uint8)
    for span, piece in pieces(words):
        rows = codes[span.start * each : span.stop * each]
        fields = unpack_array(rows.view(np.uint8), bits)
        for n in range(each):
            part, (byte, shift) = fields[n::each], divmod(n * bits, 8)
            piece[: len(part), :, byte] |= part << shift
        release_mapped_pages(rows)
    return words.view("<u4")[..., 0]


def _halves(array: Array) -> Array:
    """The 16-bit parts of each element along a new last axis, the most significant last."""
    return array[..., None].view(np.uint16)


def fits_16_bits(x: Tensor, fewest: int = _WORTH_HALVING) -> bool:
    """Many float32 weights were trained or published as bfloat16, and lose nothing as that."""
    if x.value is None or x.value.size < fewest:
        return False
    if x.dtype is not DType.FLOAT32:
        return x.dtype.widened is DType.FLOAT32
    if _halves(x.value.flat[:64])[..., 0].any():
        return False
    return not any(_halves(piece)[..., 0].any() for piece in _in_pieces(x.value))


def is_finite(array: Array) -> bool:
    return not array.size or all(
        np.isfinite(piece).all() for piece in _in_pieces(np.atleast_1d(array))
    )


def _in_pieces(array: Array) -> Iterator[Array]:
    return (piece for _, piece in pieces(array, int(np.argmax(array.strides))))
