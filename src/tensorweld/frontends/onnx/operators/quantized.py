"""Quantised operators of the default domain. Their products are exact, in int32."""

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.conv import conv_options
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import Nibbles
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import ceil_div
from tensorweld.ops import conv, quantization, repeating, views
from tensorweld.ops.maps import cast
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.packed import BYTES, dequantize_blocks
from tensorweld.ops.quantization import centered, saturate
from tensorweld.ops.shapes import normalize_axis, replace_at


def repeated(x: Tensor, axis: int, times: int, like: Tensor) -> Tensor:
    """Each element `times` over along `axis`, cut to the length of `like`."""
    length = like.shape[axis]
    blocks = require_equal(x.shape[axis], ceil_div(length, times), "each block needs a scale")
    x = views.reshape(x, replace_at(x.shape, axis, blocks))
    return views.narrow(repeating.repeat(x, axis, times), axis, 0, length)


def along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point for all of `x`, or a vector of them for `axis`, shaped to broadcast."""
    if parameter.size == 1:
        return views.reshape(parameter, ())
    if parameter.rank > 1:
        return parameter
    axis = normalize_axis(axis, x.rank)
    return views.reshape(parameter, (x.shape[axis], *[1] * (x.rank - 1 - axis)))


def centered_input(node: OnnxNode, data: int, zero_point: int, axis: int) -> Tensor:
    """Bytes less their zero point, which may vary along `axis`."""
    x, zero = node.input(data), node.optional(zero_point)
    if not x.dtype.is_integer or x.dtype.bits != 8:
        raise ModelError(f"its input {data} must be int8 or uint8, not {x.dtype}")
    return centered(x, None if zero is None else along(zero, x, axis))


def stored(node: OnnxNode, position: int) -> Tensor:
    """An input that may be a constant of a narrow type, which is widened without loss."""
    if (raw := node.foreign(position)) is None:
        return node.declared(position)
    if raw.dtype.name.startswith(("int", "uint")):
        return constant(raw.astype(np.int8))
    if raw.dtype.name.startswith("float"):
        return constant(raw.astype(np.float32))
    raise UnsupportedError(f"the element type {raw.dtype}")


def packed(node: OnnxNode, position: int) -> tuple[Tensor, int]:
    """`stored`, except that 4-bit integers stay two to a byte, and the bits of an element."""
    if isinstance(value := node.operands[position], Nibbles):
        return constant(value.codes, name=node.source.inputs[position]), 4
    x = stored(node, position)
    return x, x.dtype.bits


def _block_size(node: OnnxNode, parameter: Tensor) -> int:
    """0 unless a scale or zero point is given for each block."""
    block: int = node.attr("block_size", 0)
    if block < 0 or (not block and parameter.rank > 1 and parameter.size != 1):
        raise ModelError(f"a scale of {parameter.rank} axes needs a positive block_size")
    return 0 if parameter.size == 1 else block


def _spread(node: OnnxNode, parameter: Tensor, x: Tensor) -> Tensor:
    axis, block = node.attr("axis", 1), _block_size(node, parameter)
    if block:
        return repeated(parameter, normalize_axis(axis, x.rank), block, x)
    return along(parameter, x, axis)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize(node: OnnxNode) -> Tensor:
    x, scale, zero = node.input(0), stored(node, 1), node.optional(2)
    dtype = node.dtype_attr("output_dtype", DType.UINT8 if zero is None else zero.dtype)
    precision = node.dtype_attr("precision", scale.dtype if scale.dtype.is_float else DType.FLOAT32)
    if not dtype.is_integer or dtype.bits > 16:
        raise UnsupportedError(f"quantising to {dtype}")
    zero = None if zero is None else _spread(node, zero, x)
    return quantization.quantize(x, _spread(node, cast(scale, precision), x), zero, dtype)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize(node: OnnxNode) -> Tensor:
    (x, bits), scale = packed(node, 0), stored(node, 1)
    scale = cast(scale, node.dtype_attr("output_dtype", scale.dtype))
    zero = stored(node, 2) if node.has_input(2) else None
    if x.value is None or x.dtype not in BYTES or not x.rank:
        zero = None if zero is None else _spread(node, zero, x)
        return quantization.dequantize(x, _spread(node, scale, x), zero)
    length, block = x.shape[-1] * (8 // bits), _block_size(node, scale)
    like = views.full((*x.shape[:-1], length), 0, x.dtype)
    axis = normalize_axis(node.attr("axis", 1), x.rank) if scale.size != 1 else 0
    scale, zero = (
        parameter if block else along(parameter, like, axis)
        for parameter in (scale, views.full((), 0, x.dtype) if zero is None else zero)
    )
    return dequantize_blocks(x, scale, zero, bits=bits, length=length, axis=axis, block=block or 1)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(node: OnnxNode) -> tuple[Tensor, Tensor, Tensor]:
    return quantization.quantize_dynamically(node.input(0))


@operator("MatMulInteger")
def matmul_integer(node: OnnxNode) -> Tensor:
    return widening_matmul(centered_input(node, 0, 2, -2), centered_input(node, 1, 3, -1))


def requantized(sums: Tensor, scale: Tensor, output_scale: Tensor, zero: Tensor) -> Tensor:
    """int32 sums, each step of which is worth `scale`, as the steps of the output."""
    factor = scale / cast(along(output_scale, sums, -1), scale.dtype)
    return saturate(cast(sums, scale.dtype) * factor, along(zero, sums, -1), zero.dtype)


def scale_input(node: OnnxNode, position: int, x: Tensor, axis: int) -> Tensor:
    return along(cast(node.input(position), DType.FLOAT32), x, axis)


@operator("QLinearMatMul")
def linear_matmul(node: OnnxNode) -> Tensor:
    sums = widening_matmul(centered_input(node, 0, 2, -2), centered_input(node, 3, 5, -1))
    scale = scale_input(node, 1, sums, -2) * scale_input(node, 4, sums, -1)
    return requantized(sums, scale, node.input(6), node.input(7))


def _convolve(node: OnnxNode, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Padding comes after centring, so it stands for the zero point."""
    return conv.conv(x, weight, bias, dtype=DType.INT32, **conv_options(node, x, weight))


@operator("ConvInteger")
def conv_integer(node: OnnxNode) -> Tensor:
    return _convolve(node, centered_input(node, 0, 2, 1), centered_input(node, 1, 3, 0), None)


@operator("QLinearConv")
def linear_conv(node: OnnxNode) -> Tensor:
    x, weight = centered_input(node, 0, 2, 1), centered_input(node, 3, 5, 0)
    sums = _convolve(node, x, weight, node.optional(8))
    scale = views.reshape(node.input(1), ()) * scale_input(node, 4, sums, 1)
    return requantized(sums, scale, node.input(6), node.input(7))
