"""The attention operators that ONNX Runtime's optimiser and model builder put in files."""

from functools import partial

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.attention import (
    combined,
    distances,
    per_sample,
    rotate,
    rotate_input,
)
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, maximum
from tensorweld.ops import indexing, maps, nn, views
from tensorweld.ops.maps import cast, where
from tensorweld.ops.nn.transformer import merge_heads, split_heads

microsoft = partial(operator, domain="com.microsoft")


def refuse_extras(
    node: OnnxNode, *, inputs_from: int, outputs_from: int, flags: tuple[str, ...] = ()
) -> None:
    """These operators grow with each release, and what is new must not be ignored."""
    for position in filter(node.has_input, range(inputs_from, len(node.operands))):
        raise UnsupportedError(f"its input {position}")
    for position in filter(node.has_output, range(outputs_from, node.output_count)):
        raise UnsupportedError(f"its output {position}")
    for flag in flags:
        if node.attr(flag, 0) > 0:
            raise UnsupportedError(f"the attribute {flag}")


def _visible_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """From a mask of ones and zeros, or from each sample's end, or its end and then its start."""
    if mask.rank in (2, 3):
        return views.expand_dims(mask > 0, (1, 2)[: 4 - mask.rank])
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.rank} axes")
    if mask.size == 2 * batch:
        ends, starts = map(per_sample, views.split(mask, (batch, batch), 0))
        return (views.iota(keys) >= starts) & (views.iota(keys) < ends)
    require_equal(mask.size, batch, "the mask must give the length of each sample")
    return views.iota(keys) < per_sample(mask)


def _attend(
    node: OnnxNode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    past: Size,
) -> Tensor:
    masks = [] if bias is None else [bias]
    if padding is not None:
        visible = _visible_keys(padding, query.shape[0], key.shape[2])
        penalty = views.full((), node.attr("mask_filter_value", -10000.0), query.dtype)
        masks.append(where(visible, 0, penalty))
    scale, causal = node.attr("scale", 0) or None, bool(node.attr("unidirectional", 0))
    return merge_heads(nn.attention(query, key, value, combined(masks), scale, causal, past))


def attend_projected(
    node: OnnxNode,
    projected: Tensor,
    padding: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """Self-attention on queries, keys and values that lie side by side, and the new cache."""
    widths = node.attr("qkv_hidden_sizes", None) or (projected.shape[-1] // 3,) * 3
    require_equal(sum(widths), projected.shape[-1], "the weights must hold all three projections")
    query, key, value = (
        split_heads(part, node.attr("num_heads")) for part in views.split(projected, widths, -1)
    )
    if past is not None:
        keys, values = (views.squeeze(part, 0) for part in views.split(past, (1, 1), 0))
        key, value = views.concat([keys, key], 2), views.concat([values, value], 2)
    result = _attend(node, query, key, value, padding, bias, key.shape[2] - query.shape[2])
    return [result, views.stack([key, value], 0)] if node.has_output(1) else [result]


@microsoft("Attention")
def attention(node: OnnxNode) -> list[Tensor]:
    refuse_extras(
        node, inputs_from=6, outputs_from=2, flags=("do_rotary", "past_present_share_buffer")
    )
    projected = nn.linear(node.input(0), node.input(1), node.optional(2))
    return attend_projected(node, projected, node.optional(3), node.optional(4), node.optional(5))


def _unpacked(x: Tensor) -> list[Tensor]:
    """The parts of [batch, length, heads, parts, depth], each as [batch, heads, length, depth]."""
    parts = views.split(x, [1] * (3 if x.shape[3] == 3 else 2), 3)
    return [views.move_axis(views.squeeze(part, 3), 2, 1) for part in parts]


@microsoft("MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> list[Tensor]:
    refuse_extras(node, inputs_from=8, outputs_from=3)
    heads = node.attr("num_heads")
    parts: list[Tensor] = []
    biased: list[bool] = []
    for x in map(node.input, filter(node.has_input, range(3))):
        found = _unpacked(x) if x.rank == 5 else [split_heads(x, heads) if x.rank == 3 else x]
        parts += found
        biased += [x.rank != 4] * len(found)  # Keys with heads come from a cache, bias included.
    if len(parts) != 3:
        raise ModelError("it needs a query, a key and a value")
    if node.has_input(3):
        biases = views.split(node.input(3), [heads * x.shape[3] for x in parts], 0)
        parts = [
            x + views.reshape(bias, (heads, 1, x.shape[3])) if wanted else x
            for x, bias, wanted in zip(parts, biases, biased, strict=True)
        ]
    query, key, value = parts
    past: Size = 0
    if node.has_input(6):
        past = node.input(6).shape[2]
        key, value = views.concat([node.input(6), key], 2), views.concat([node.input(7), value], 2)
    result = _attend(node, query, key, value, node.optional(4), node.optional(5), past)
    return [result, key, value]


def _appended(cache: Tensor | None, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """A cache of `length`, with each sample's new rows at its own start and zeros after them."""
    batch, heads, count, depth = new.shape
    step = views.iota(length, 1) - starts
    shape = (batch, heads, length, depth)
    moved = indexing.gather(new, [step], (0, 1, None, 3), shape, clamp=True)
    fresh = where(step < count, moved, 0)
    if cache is None:
        return fresh
    grown = views.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)])
    return where(step < 0, grown, fresh)


def _grouped_heads(node: OnnxNode) -> list[Tensor]:
    heads, groups = node.attr("num_heads"), node.attr("kv_num_heads")
    if node.has_input(1):
        return [
            split_heads(node.input(n), count) for n, count in enumerate((heads, groups, groups))
        ]
    return views.split(split_heads(node.input(0), heads + 2 * groups), (heads, groups, groups), 1)


@microsoft("GroupQueryAttention")
def group_query_attention(node: OnnxNode) -> list[Tensor]:
    """The cache either grows by the new tokens, or has room for them already."""
    flags = ("smooth_softmax", "sliding_window_cache", "kv_cache_bit_width")
    refuse_extras(node, inputs_from=11, outputs_from=3, flags=flags)
    query, key, value = _grouped_heads(node)
    batch, _, count, _ = query.shape
    if key.shape[2] == 0:
        raise UnsupportedError("a cache that is shared with another layer")
    totals = per_sample(node.input(5)) + 1
    # A prompt that is padded on the right has fewer tokens than rows, and no past.
    starts = maps.maximum(totals - count, 0)
    if node.attr("do_rotary", 0):
        positions = views.reshape(starts, (batch, 1)) + views.iota(count)
        positions = node.input(9) if node.has_input(9) else positions
        cos, sin = (indexing.take(node.input(n), positions, 0) for n in (7, 8))
        interleaved = node.attr("rotary_interleaved", 0)
        query, key = (rotate(x, cos, sin, interleaved) for x in (query, key))
    [total] = node.sizes(6)
    length = maximum(total, node.input(3).shape[2]) if node.has_input(3) else total
    key, value = (_appended(node.optional(n), x, starts, length) for n, x in ((3, key), (4, value)))
    behind, window = distances(count, total, starts), node.attr("local_window_size", -1)
    masks = [views.iota(total) < totals]
    if node.attr("causal", 1):
        masks.append(behind >= 0)
    if window > 0:
        masks.append(behind < window)
    if node.has_input(10):
        masks.append(views.narrow(node.input(10), -1, 0, total))
    keys, values = (views.narrow(x, 2, 0, total) for x in (key, value))
    result = nn.attention(
        query,
        keys,
        values,
        combined(masks),
        node.attr("scale", 0) or None,
        softcap=node.attr("softcap", 0),
        zero_masked_rows=window > 0,
    )
    return [merge_heads(result), key, value]


@microsoft("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Tensor:
    refuse_extras(node, inputs_from=4, outputs_from=1, flags=("is_packed_batching",))
    x, positions = node.input(0), cast(node.input(1), DType.INT64)
    if positions.rank < 2:  # Only the first position is given.
        positions = views.reshape(positions, ()) + views.iota(x.shape[-2])
    cos, sin = (indexing.take(node.input(n), positions, 0) for n in (2, 3))
    heads = node.attr("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1])
    return rotate_input(node, cos, sin, heads)
