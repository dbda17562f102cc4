"""Weights that stay packed: narrow integer codes, with a scale and a zero point for each block.

Codes of `bits` bits fill bytes along the last axis, the low bits first, and are signed if the bytes
are. `length` of them count. Blocks of `block` codes run along `axis`.
"""

from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_at_most
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import (
    Apply,
    Axis,
    Coded,
    Contract,
    Expr,
    Index,
    Literal,
    Load,
    Position,
    load_broadcast,
)
from tensorweld.ir.node import PRIMITIVES, Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import Size, ceil_div, evaluate_shape
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.shapes import replace_at, require_broadcasts_to, require_valid_shape

BYTES = DType.INT8, DType.UINT8
ONE_BLOCK = 1 << 30
"""A block that holds any axis."""
_F32 = DType.FLOAT32
_TINY = 2.0**-120
"""A block whose largest magnitude is below this has no finite inverse scale."""


def unpack_array(codes: Array, bits: int) -> Array:
    """A byte for each code."""
    fields = [codes << 8 - end >> 8 - bits for end in range(bits, 9, bits)]
    return np.stack(fields, -1).reshape(*codes.shape[:-1], codes.shape[-1] * len(fields))


def unpack(codes: Tensor, bits: int, length: Size) -> Tensor:
    """A byte for each of the first `length` codes of a row."""
    if bits < 8:
        fields = views.stack([codes << 8 - end >> 8 - bits for end in range(bits, 9, bits)], -1)
        codes = views.reshape(fields, (*codes.shape[:-1], codes.shape[-1] * (8 // bits)))
    return views.narrow(codes, -1, 0, length)


def _dequantize_type(
    codes: Tensor, scales: Tensor, zeros: Tensor, *, bits: int, length: Size, axis: int, block: int
) -> TensorType:
    if codes.dtype not in BYTES or bits not in (2, 4, 8):
        raise ModelError("codes must have 2, 4 or 8 bits, and be packed in int8 or uint8")
    if scales.dtype.widened is not _F32 or zeros.dtype.widened not in (_F32, *BYTES):
        raise ModelError("scales must be floats of at most 32 bits, and zero points that or bytes")
    shape = require_valid_shape((*codes.shape[:-1], length))
    require_at_most(length, codes.shape[-1] * (8 // bits), "the codes must fill each row")
    for x in (scales, zeros):
        require_broadcasts_to(x.shape, replace_at(shape, axis, ceil_div(shape[axis], block)))
    return TensorType(_F32, shape)


def _dequantize_array(
    codes: Array, scales: Array, zeros: Array, *, bits: int, length: int, axis: int, block: int
) -> Any:
    def spread(x: Array) -> Array:
        x = x.astype(np.float32).reshape((1,) * (codes.ndim - x.ndim) + x.shape)
        return x if x.shape[axis] == 1 else x.take(np.arange(steps.shape[axis]) // block, axis)

    steps = unpack_array(codes, bits)[..., :length]
    return (steps - spread(zeros)) * spread(scales)


def _cast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else Apply(PRIMITIVES["cast"], (x,), dtype)


def _dequantize_element(
    index: Index, codes: Tensor, *parameters: Tensor, bits: int, length: Size, axis: int, block: int
) -> Expr:
    *outer, last = index
    code: Expr = Load(codes, (*outer, last // (8 // bits)))
    if bits < 8:  # Up to the top of a word, and down again with or without its sign.
        word = DType.INT32 if codes.dtype.is_signed else DType.UINT32
        above = _cast(Position(32 - bits - last % (8 // bits) * bits), word)
        code = Apply(maps.shift_left, (_cast(code, word), above), word)
        code = Apply(maps.shift_right, (code, Literal(32 - bits, word)), word)
    place = replace_at(index, axis, index[axis] // block)
    scale, zero = (_cast(load_broadcast(x, place), _F32) for x in parameters)
    return Apply(maps.mul, (Apply(maps.sub, (_cast(code, _F32), zero), _F32), scale), _F32)


dequantize_blocks: Op = primitive(
    Op(
        "dequantize",
        Kind.GATHER,
        _dequantize_type,
        _dequantize_array,
        _dequantize_element,
        cost=6,
    )
)


def round_to_byte_blocks(x: Tensor, block: int) -> Tensor:
    """`x` by way of int8, with a scale for each block of its last axis, which zeros fill up."""
    *rows, length = x.shape
    blocks = ceil_div(length, block)
    padded = views.pad(maps.widen(x), [*[(0, 0)] * len(rows), (0, blocks * block - length)])
    parts = views.reshape(padded, (*rows, blocks, block))
    # Magnitudes are in the order of their bits, NaN highest, and integers compare more cheaply.
    magnitudes = maps.bitcast(parts, DType.INT32) & DType.INT32.highest
    peak = maps.bitcast(reductions.max(magnitudes, -1), _F32)
    inverse = views.expand_dims(127 / maps.maximum(peak, _TINY), -1)
    codes = views.reshape(maps.cast(maps.round(parts * inverse), DType.INT8), padded.shape)
    blocking = {"bits": 8, "length": blocks * block, "axis": len(rows), "block": block}
    return dequantize_blocks(codes, peak * (1 / 127), views.full((), 0, DType.INT8), **blocking)


def _product_type(
    codes: Tensor, scales: Tensor, zeros: Tensor, left: Tensor, *_: Tensor, **blocking: Any
) -> TensorType:
    shape = _dequantize_type(codes, scales, zeros, **blocking).shape
    return TensorType(_F32, (*left.shape[:-1], shape[1 - blocking["axis"]]))


def _product_array(*operands: Array, **blocking: Any) -> Any:
    weights, (left, *scales) = _dequantize_array(*operands[:3], **blocking), operands[3:]
    left = left * scales[0].repeat(blocking["block"], -1) if scales else left
    return left @ (weights.T if blocking["axis"] else weights)


def _product_element(index: Index, *operands: Tensor, **blocking: Any) -> Contract:
    (codes, scales, zeros, x, *x_scales), (*row, column) = operands, index
    axis, block = blocking["axis"], blocking["block"]
    depth = blocking["length"] if axis else codes.shape[0]
    over: tuple[Axis, ...] = (Axis("r0", depth),)
    term = over[0].position
    left: Expr = Load(x, (*row, term))
    if x_scales:
        over = Axis("r0", depth // block), Axis("r1", block)
        term = over[0].position * block + over[1].position
        scale = Load(x_scales[0], (*row, over[0].position))
        left = Apply(maps.mul, (_cast(Load(x, (*row, term)), _F32), scale), _F32)
    place = (column, term) if axis else (term, column)
    right = _dequantize_element(place, codes, scales, zeros, **blocking)
    zero = zeros if zeros.scalar is None else int(zeros.scalar)
    terms, columns = evaluate_shape((depth, scales.shape[1 - axis]), {})
    coded = Coded(
        codes, scales, zero, (terms, columns), blocking["bits"], axis, block, bool(x_scales)
    )
    return Contract(over, left, right, len(row), coded=coded)


packed_matmul: Op = primitive(
    Op("packed_matmul", Kind.CONTRACT, _product_type, _product_array, _product_element, cost=1)
)
"""`(codes, scales, zeros, left)` multiplies by a constant matrix, summing along its `axis`.

With a fifth operand, `left` is int8, and that holds a scale for each of its blocks. Only a pass
makes this, where the operands suit the panels, so a saved graph cannot have it.
"""
