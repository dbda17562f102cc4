"""The quantised operators that ONNX Runtime's tools put in files."""

from dataclasses import replace

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators import converters
from tensorweld.frontends.onnx.operators.dense import transposed
from tensorweld.frontends.onnx.operators.microsoft_attention import (
    attend_projected,
    microsoft,
)
from tensorweld.frontends.onnx.operators.quantized import (
    along,
    centered_input,
    repeated,
    requantized,
    scale_input,
    stored,
)
from tensorweld.frontends.onnx.operators.recurrent import recurrent
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import ceil_div
from tensorweld.ops import indexing, nn, quantization, views
from tensorweld.ops.maps import cast, where
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.quantization import centered
from tensorweld.ops.shapes import normalize_axis, replace_at


def _rescaled(sums: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    result = cast(sums, DType.FLOAT32) * scale
    return result if bias is None else result + cast(bias, DType.FLOAT32)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(node: OnnxNode) -> Tensor:
    sums = widening_matmul(centered_input(node, 0, 4, -2), centered_input(node, 1, 5, -1))
    # ONNX Runtime's optimiser may swap the two scales, so a vector of either is for B's columns.
    scale = scale_input(node, 2, sums, -1) * scale_input(node, 3, sums, -1)
    return _rescaled(sums, scale, node.optional(6))


@microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(node: OnnxNode) -> Tensor:
    steps, scale, zero = quantization.quantize_dynamically(node.input(0))
    sums = widening_matmul(centered(steps, zero), centered_input(node, 1, 3, -1))
    return _rescaled(sums, scale * scale_input(node, 2, sums, -1), node.optional(4))


@microsoft("QAttention")
def attention(node: OnnxNode) -> list[Tensor]:
    sums = widening_matmul(centered_input(node, 0, 6, -2), centered_input(node, 1, 7, -1))
    scale = scale_input(node, 3, sums, -2) * scale_input(node, 4, sums, -1)
    projected = _rescaled(sums, scale, node.input(2))
    return attend_projected(node, projected, node.optional(5), node.optional(8))


@microsoft("QGemm")
def gemm(node: OnnxNode) -> Tensor:
    left = transposed(node, centered_input(node, 0, 2, 0), "A")
    right = transposed(node, centered_input(node, 3, 5, 0 if node.attr("transB", 0) else 1), "B")
    sums = widening_matmul(left, right)
    if node.has_input(6):
        sums = sums + node.input(6)
    scale = scale_input(node, 1, sums, 0) * scale_input(node, 4, sums, 1) * node.attr("alpha", 1.0)
    if not node.has_input(7):
        return _rescaled(sums, scale, None)
    return requantized(sums, scale, node.input(7), node.input(8))


def _dequantized(node: OnnxNode, first: int) -> Tensor:
    """From three inputs in a row: the data, its scale and its zero point."""
    x = node.input(first)
    zero = along(node.input(first + 2), x, 1) if node.has_input(first + 2) else None
    return quantization.dequantize(x, along(node.input(first + 1), x, 1), zero)


def _quantized(node: OnnxNode, x: Tensor, first: int, dtype: DType) -> Tensor:
    zero = along(node.input(first + 1), x, 1) if node.has_input(first + 1) else None
    return quantization.quantize(x, along(node.input(first), x, 1), zero, dtype)


def _in_floats(node: OnnxNode, operands: list[Tensor]) -> Tensor:
    """What the operator of the same name without "QLinear" gives."""
    op_type = node.op_type.removeprefix("QLinear")
    source = node.source._replace(domain="", op_type=op_type)
    plain = replace(node, source=source, operands=operands, opset=node.attr("opset", 19))
    result = converters()["", op_type](plain)
    assert isinstance(result, Tensor)
    return result


@microsoft("QLinearAdd", "QLinearMul")
def binary(node: OnnxNode) -> Tensor:
    result = _in_floats(node, [_dequantized(node, 0), _dequantized(node, 3)])
    return _quantized(node, result, 6, node.input(0).dtype)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
@microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def unary(node: OnnxNode) -> Tensor:
    x = _dequantized(node, 0)
    if node.attr("channels_last", 0):
        result = views.move_axis(_in_floats(node, [views.move_axis(x, -1, 1)]), 1, -1)
    else:
        result = _in_floats(node, [x])
    return _quantized(node, result, 3, node.input(0).dtype)


@microsoft("QLinearConcat")
def concat(node: OnnxNode) -> Tensor:
    parts = [_dequantized(node, first) for first in range(2, len(node.operands), 3)]
    return _quantized(node, views.concat(parts, node.attr("axis")), 0, node.input(2).dtype)


@microsoft("DynamicQuantizeLSTM")
def lstm(node: OnnxNode) -> list[Tensor]:
    """Only the weights are quantised, so this is nearer to the float model than it has to be."""

    def weight(position: int) -> Tensor:
        steps, first = node.input(position), 6 + 2 * position
        scale, zero = (
            views.reshape(node.input(n), (steps.shape[0], 1, -1)) for n in (first, first + 1)
        )
        return views.matrix_transpose(quantization.dequantize(steps, scale, zero))

    operands = [node.input(0), weight(1), weight(2), *node.operands[3:8]]
    return recurrent(replace(node, source=node.source._replace(op_type="LSTM"), operands=operands))


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """Bytes as a longer last axis of narrow numbers, the low bits first."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits")
    if x.dtype is not DType.UINT8:
        raise ModelError(f"packed weights must be uint8, not {x.dtype}")
    shifts = cast(views.iota(8 // bits) * bits, DType.UINT8)
    fields = (views.expand_dims(x, -1) >> shifts) & (1 << bits) - 1
    return views.reshape(fields, (*x.shape[:-1], x.shape[-1] * (8 // bits)))


@microsoft("MatMulNBits")
def matmul_narrow(node: OnnxNode) -> Tensor:
    """The product is in floats, which is at least as accurate as any `accuracy_level`."""
    node.refuse_flags("weight_prepacked")
    depth, columns, block = node.attr("K"), node.attr("N"), node.attr("block_size")
    bits, blocks = node.attr("bits", 4), ceil_div(depth, block)
    if node.has_input(4) or node.input(1).size == 0:
        raise UnsupportedError("g_idx" if node.has_input(4) else "weights that are left out")
    x, zero = node.input(0), node.optional(3)
    wide = x.dtype
    steps = cast(views.reshape(_unpacked(node.input(1), bits), (columns, blocks, block)), wide)
    if zero is None:
        steps = steps - (1 << bits - 1)
    else:
        zero = views.reshape(zero, (columns, -1))
        zero = zero if zero.dtype.is_float else views.narrow(_unpacked(zero, bits), 1, 0, blocks)
        steps = steps - views.reshape(cast(zero, wide), (columns, blocks, 1))
    weight = node.rounded(steps * views.reshape(cast(node.input(2), wide), (columns, blocks, 1)))
    weight = views.narrow(views.reshape(weight, (columns, blocks * block)), 1, 0, depth)
    return nn.linear(x, views.matrix_transpose(weight), node.optional(5))


@microsoft("GatherBlockQuantized")
def gather_blocks(node: OnnxNode) -> Tensor:
    """Rows are picked before they are dequantised, so the table stays narrow."""
    table, scales = stored(node, 0), node.input(2)
    gathered = normalize_axis(node.attr("gather_axis", 0), table.rank)
    blocked = normalize_axis(node.attr("quantize_axis", 1), table.rank)
    block, bits = node.attr("block_size", 128), node.attr("bits", 4)
    if gathered >= blocked:
        raise UnsupportedError("blocks that do not lie within the rows that are gathered")
    index, count = cast(node.input(1), DType.INT64), table.shape[gathered]
    # Unlike Gather's, an index that is out of range gives zeros.
    index = where(index < 0, index + count, index)
    inside = views.reshape(
        (index >= 0) & (index < count), index.shape + (1,) * (table.rank - 1 - gathered)
    )
    if table.dtype.is_float:  # Then a scale may be shared along any axis.
        scales = views.broadcast_to(scales, replace_at(table.shape, blocked, scales.shape[blocked]))
        block = block or node.literal(table.shape[blocked])
    if block < 1:
        raise ModelError(f"its block_size cannot be {block}")
    parts = [table, scales, *([stored(node, 3)] if node.has_input(3) else [])]
    rows, scales, *zeros = (indexing.take(x, index, gathered, clamp=True) for x in parts)
    blocked += index.rank - 1
    if table.dtype is DType.UINT8:
        rows = _unpacked(rows, bits)
        zeros = [views.narrow(_unpacked(x, bits), -1, 0, scales.shape[-1]) for x in zeros]
        zeros = zeros or [views.full(scales.shape, 1 << bits - 1, DType.UINT8)]
    spread = (repeated(x, blocked, block, rows) for x in (scales, *zeros))
    return where(inside, quantization.dequantize(rows, *spread), 0)
