"""Normalisation, with the forms that ONNX Runtime fuses with a residual or an embedding."""

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import indexing, maps, nn, reductions, repeating, views
from tensorweld.ops.maps import cast, equal, where
from tensorweld.ops.math import isfinite, rsqrt
from tensorweld.ops.shapes import normalize_axes, normalize_axis, require_broadcasts_to


def _epsilon(node: OnnxNode, default: float = 1e-5) -> float:
    return float(node.attr("epsilon", default))


def _parameter(node: OnnxNode, position: int, like: Tensor) -> Tensor | None:
    """An optional scale or shift, which must not stretch the data."""
    if not node.has_input(position):
        return None
    require_broadcasts_to(node.input(position).shape, like.shape)
    return cast(node.input(position), like.dtype)


def _trailing_axes(node: OnnxNode, x: Tensor) -> tuple[int, ...]:
    return tuple(range(normalize_axis(node.attr("axis", -1), x.rank), x.rank))


def _statistics(x: Tensor, axes: tuple[int, ...], epsilon: float, dtype: DType) -> list[Tensor]:
    """The mean and the inverse of the deviation, which training keeps."""
    mean, _, variance = nn.moments(x, axes)
    return [cast(mean, dtype), cast(rsqrt(variance + epsilon), dtype)]


@operator("LayerNormalization")
def layer_norm(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    axes, epsilon = _trailing_axes(node, x), _epsilon(node)
    result = nn.layer_norm(x, _parameter(node, 1, x), _parameter(node, 2, x), epsilon, axes)
    if node.output_count == 1:
        return [result]
    return [result, *_statistics(x, axes, epsilon, node.dtype_attr("stash_type", DType.FLOAT32))]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    axes, epsilon = _trailing_axes(node, x), _epsilon(node)
    result = cast(nn.rms_norm(x, _parameter(node, 1, x), epsilon, axes), node.input(1).dtype)
    inverse = rsqrt(reductions.mean(x * x, axes, keepdims=True) + epsilon)
    return [result, cast(inverse, node.dtype_attr("stash_type", DType.FLOAT32))]


@operator("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_norm(node: OnnxNode) -> list[Tensor]:
    x, centred = node.input(0), node.op_type == "SkipLayerNormalization"
    bias, epsilon = _parameter(node, 4 if centred else 3, x), _epsilon(node, 1e-12)
    total = (x if bias is None else x + bias) + node.input(1)
    gamma, last = _parameter(node, 2, x), (x.rank - 1,)
    if centred:
        result = nn.layer_norm(total, gamma, _parameter(node, 3, x), epsilon)
        statistics = _statistics(total, last, epsilon, DType.FLOAT32)
    else:
        result = nn.rms_norm(total, gamma, epsilon)
        inverse = rsqrt(reductions.mean(total * total, last, keepdims=True) + epsilon)
        statistics = [views.full(inverse.shape, 0, DType.FLOAT32), cast(inverse, DType.FLOAT32)]
    return [result, *statistics, total]


@operator("EmbedLayerNormalization", domain="com.microsoft")
def embedding_norm(node: OnnxNode) -> list[Tensor]:
    ids = node.input(0)
    batch, length = ids.shape
    positions = node.input(8) if node.has_input(8) else views.iota(length)
    total = indexing.take(node.input(2), ids, 0) + indexing.take(node.input(3), positions, 0)
    if node.has_input(1):
        total = total + indexing.take(node.input(4), node.input(1), 0)
    if node.has_input(7):
        lengths = reductions.sum(cast(equal(node.input(7), 1), DType.INT32), 1)
    else:
        lengths = views.full([batch], 0, DType.INT32)
    result = nn.layer_norm(total, node.input(5), node.optional(6), _epsilon(node, 1e-12))
    return [result, lengths, total]


@operator("BatchNormalization")
def batch_norm(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    gamma, beta, mean, variance = (cast(node.input(n), x.dtype) for n in range(1, 5))
    running = []
    if node.attr("training_mode", 0):
        others = tuple(axis for axis in range(x.rank) if axis != 1)
        batch_mean, _, batch_variance = nn.moments(x, others)
        kept, momentum = (mean, variance), node.attr("momentum", 0.9)
        mean, variance = (views.reshape(y, mean.shape) for y in (batch_mean, batch_variance))
        running = [
            cast(old * momentum + new * (1 - momentum), node.input(3).dtype)
            for old, new in zip(kept, (mean, variance), strict=True)
        ]
    elif node.opset < 14 and any(map(node.has_output, range(1, 5))):
        raise UnsupportedError("training mode before opset 14")
    result = nn.batch_norm(x, mean, variance, gamma, beta, _epsilon(node))
    return [result, *running]


@operator("InstanceNormalization")
def instance_norm(node: OnnxNode) -> Tensor:
    return nn.instance_norm(node.input(0), node.input(1), node.input(2), _epsilon(node))


@operator("GroupNormalization")
def group_norm(node: OnnxNode) -> Tensor:
    (x, gamma, beta), groups = node.inputs, node.attr("num_groups")
    if node.opset < 21:  # The scale and the shift were given for each group.
        gamma, beta = (repeating.repeat(y, 0, x.shape[1] // groups) for y in (gamma, beta))
    return nn.group_norm(x, groups, gamma, beta, _epsilon(node))


@operator("GroupNorm", domain="com.microsoft")
def group_norm_with_activation(node: OnnxNode) -> Tensor:
    channels = -1 if node.attr("channels_last", 1) else 1
    x = views.move_axis(node.input(0), channels, 1)
    result = nn.group_norm(x, node.attr("groups"), node.input(1), node.input(2), _epsilon(node))
    return views.move_axis(nn.silu(result) if node.attr("activation") else result, 1, channels)


@operator("MeanVarianceNormalization")
def mean_variance_norm(node: OnnxNode) -> Tensor:
    """Older bodies take the variance as a difference of means, which cancels badly."""
    x = node.input(0)
    axes = normalize_axes(node.attr("axes", (0, 2, 3)) or None, x.rank)
    _, centred, variance = nn.moments(x, axes)
    return centred / (maps.sqrt(variance) + _epsilon(node, 1e-9))


@operator("LpNormalization")
def lp_norm(node: OnnxNode) -> Tensor:
    x, axis, order = node.input(0), node.attr("axis", -1), node.attr("p", 2)
    if order not in (1, 2):
        raise ModelError(f"its p must be 1 or 2, not {order}")
    # Dividing by the peak first keeps the sum from overflowing or vanishing.
    peak = reductions.max(maps.abs(x), axis, keepdims=True)
    unit = x / where(isfinite(peak) & (peak > 0), peak, 1)
    total = reductions.sum(maps.abs(unit) if order == 1 else unit * unit, axis, keepdims=True)
    length = total if order == 1 else maps.sqrt(total)
    return unit / where(equal(length, 0), 1, length)
