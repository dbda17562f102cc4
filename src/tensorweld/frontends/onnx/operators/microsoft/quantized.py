"""The quantised operators that ONNX Runtime's tools put in files."""

from dataclasses import replace

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.dense import transposed
from tensorweld.frontends.onnx.operators.microsoft.attention import (
    attend_projected,
    microsoft,
)
from tensorweld.frontends.onnx.operators.microsoft.variants import converted_as
from tensorweld.frontends.onnx.operators.norms import embedding_norm
from tensorweld.frontends.onnx.operators.quantized import (
    along,
    centered_input,
    packed,
    repeated,
    requantized,
    scale_input,
    stored,
)
from tensorweld.frontends.onnx.operators.recurrent import recurrent
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import ceil_div
from tensorweld.ops import indexing, nn, quantization, views
from tensorweld.ops.maps import cast, where, widen
from tensorweld.ops.matmul import matmul, widening_matmul
from tensorweld.ops.packed import dequantize_blocks, round_to_byte_blocks, unpack
from tensorweld.ops.quantization import centered
from tensorweld.ops.shapes import normalize_axis

_FP4 = [sign * level / 12 for sign in (1, -1) for level in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_LEVELS = _FP4, _NF4
"""The two 4-bit types of bitsandbytes."""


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
    return converted_as("", node.op_type.removeprefix("QLinear"), node, [*operands])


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


@microsoft("QLinearWhere")
def choose(node: OnnxNode) -> Tensor:
    chosen = where(node.input(0), _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, chosen, 7, node.input(1).dtype)


@microsoft("QEmbedLayerNormalization")
def embedding(node: OnnxNode) -> list[Tensor]:
    """Three tables, a scale and a shift are bytes, which stay so until they are read."""
    operands = list(node.operands[:8])
    for position in filter(node.has_input, range(2, 7)):
        codes, scale, zero = node.input(position), *map(node.scalar, (position + 6, position + 11))
        operands[position] = dequantize_blocks(
            codes, scale, zero, bits=8, length=codes.shape[-1], axis=0, block=1
        )
    return embedding_norm(replace(node, operands=operands))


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


def _code_bits(node: OnnxNode, codes: Tensor) -> int:
    bits: int = node.attr("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits")
    if codes.dtype is not DType.UINT8:
        raise ModelError(f"packed weights must be uint8, not {codes.dtype}")
    return bits


@microsoft("MatMulNBits")
def matmul_narrow(node: OnnxNode) -> Tensor:
    """The activations become int8 at `accuracy_level` 4. Float32 serves every other level."""
    node.refuse_flags("weight_prepacked")
    depth, columns, block = node.attr("K"), node.attr("N"), node.attr("block_size")
    if block < 16 or block.bit_count() != 1:
        raise ModelError(f"its block_size must be a power of two from 16 up, not {block}")
    x, codes, zeros = node.input(0), node.input(1), node.optional(3)
    bits, blocks = _code_bits(node, codes), ceil_div(depth, block)
    require_equal(x.shape[-1], depth, "the input's rows must have K elements")
    if codes.size == 0:  # A projection that is left out.
        nothing = views.full((*x.shape[:-1], columns), 0, x.dtype)
        return nothing + node.input(5) if node.has_input(5) else nothing
    codes = views.reshape(codes, (columns, blocks * block * bits // 8))
    scales = views.reshape(node.declared(2), (columns, blocks))
    if zeros is None:
        zeros = views.full(scales.shape if node.has_input(4) else (), 1 << bits - 1, codes.dtype)
    elif zeros.dtype.is_float:
        zeros = views.reshape(node.declared(3), (columns, blocks))
    else:
        zeros = unpack(views.reshape(zeros, (columns, -1)), _code_bits(node, zeros), blocks)
    length = depth
    if node.has_input(4):  # Each term names the block whose scale and zero point it has.
        groups, block = views.narrow(node.input(4), 0, 0, depth), 1
        scales, zeros = (indexing.take(part, groups, 1) for part in (scales, zeros))
    elif node.attr("accuracy_level", 0) == 4 and not zeros.dtype.is_float:  # As in ONNX Runtime.
        x, length = round_to_byte_blocks(x, block), blocks * block
    weight = dequantize_blocks(codes, scales, zeros, bits=bits, length=length, axis=1, block=block)
    return nn.linear(x, views.matrix_transpose(weight), node.optional(5))


@microsoft("MatMulBnb4")
def matmul_by_levels(node: OnnxNode) -> Tensor:
    """Each weight is one of 16 levels times its block's scale. The high half of a byte is first."""
    depth, columns, block = node.attr("K"), node.attr("N"), node.attr("block_size")
    if block < 1 or node.attr("quant_type") not in range(len(_LEVELS)):
        raise ModelError("it needs a positive block_size, and a quant_type of 0 or 1")
    codes, levels = node.input(1), constant(_LEVELS[node.attr("quant_type")], DType.FLOAT32)
    codes = views.reshape(views.stack([codes >> 4, codes & 15], -1), [2 * codes.size])
    weight = indexing.take(levels, views.narrow(codes, 0, 0, depth * columns), 0)
    weight = views.reshape(weight * repeated(node.input(2), 0, block, weight), (columns, depth))
    return matmul(
        node.input(0), views.matrix_transpose(weight) if node.attr("transB", 1) else weight
    )


@microsoft("GatherBlockQuantized")
def gather_blocks(node: OnnxNode) -> Tensor:
    """Only the rows that are picked are dequantised, so the table stays narrow."""
    (table, bits), scales = packed(node, 0), node.declared(2)
    gathered = normalize_axis(node.attr("gather_axis", 0), table.rank)
    blocked = normalize_axis(node.attr("quantize_axis", 1), table.rank)
    block, zeros = node.attr("block_size", 128), stored(node, 3) if node.has_input(3) else None
    if table.dtype.is_float:  # Then one scale may serve a whole row.
        block = block or node.literal(table.shape[blocked])
    if block < 1:
        raise ModelError(f"its block_size cannot be {block}")
    middle = 0
    if isinstance(node.operands[0], Tensor) and not table.dtype.is_float:
        bits = _code_bits(node, table)
        middle = 1 << bits - 1
        zeros = None if zeros is None else unpack(zeros, bits, scales.shape[-1])
    if table.dtype.is_float:
        table = table * repeated(widen(scales), blocked, block, table)
    else:
        zeros = views.full((), middle, table.dtype) if zeros is None else zeros
        length = table.shape[-1] * (8 // bits)
        table = dequantize_blocks(
            table, scales, zeros, bits=bits, length=length, axis=blocked, block=block
        )
    index, count = cast(node.input(1), DType.INT64), table.shape[gathered]
    # Unlike Gather's, an index that is out of range gives zeros.
    index = where(index < 0, index + count, index)
    inside = views.reshape(
        (index >= 0) & (index < count), index.shape + (1,) * (table.rank - 1 - gathered)
    )
    return where(inside, indexing.take(table, index, gathered, clamp=True), 0)
