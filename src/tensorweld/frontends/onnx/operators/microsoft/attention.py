"""The attention operators that ONNX Runtime's optimiser and model builder put in files."""

from functools import partial

import numpy as np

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
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Size, maximum, minimum
from tensorweld.ops import indexing, maps, nn, views
from tensorweld.ops.maps import cast, where
from tensorweld.ops.nn.caches import updated_cache
from tensorweld.ops.nn.transformer import causal_mask, merge_heads, split_heads

microsoft = partial(operator, domain="com.microsoft")
_LOWEST = float(np.finfo(np.float32).min)


def _visible_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """From a mask of ones and zeros, or from each sample's end, or its end and then its start."""
    if mask.rank in (2, 3):
        return views.expand_dims(mask > 0, (1, 2)[: 4 - mask.rank])
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.rank} axes")
    if mask.size == 2 * batch:
        ends, starts = map(per_sample, views.split(mask, (batch, batch), 0))
        return (views.iota(keys) >= starts) & (views.iota(keys) < ends)
    if mask.size != 3 * batch + 2:  # There the lengths are followed by offsets, for packed kernels.
        require_equal(mask.size, batch, "the mask must give the length of each sample")
    return views.iota(keys) < per_sample(views.narrow(mask, 0, 0, batch))


def _attend(
    node: OnnxNode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    past: Size,
) -> Tensor:
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    scale, causal = node.attr("scale", 0) or None, bool(node.attr("unidirectional", 0))
    if keys != past + queries:  # A lone query is the latest token, so it sees every key.
        past += keys * (1 - minimum(maximum(queries - 1, 0), 1))
    mask = None
    # A mask of one column treats all of a row's keys alike, which ONNX Runtime takes as no mask.
    if padding is not None and padding.shape[1:] != (1,):
        penalty = views.full((), node.attr("mask_filter_value", -10000.0), query.dtype)
        mask = where(_visible_keys(padding, batch, keys), 0, penalty)
    if causal and (mask is not None or bias is not None):
        # Finite, as in ONNX Runtime, so that a row whose keys are all hidden does not give NaN.
        shown = views.full((), 0, query.dtype) if mask is None else mask
        mask, causal = where(causal_mask(queries, keys, past), shown, _LOWEST), False
    mask = combined([x for x in (bias, mask) if x is not None])
    return merge_heads(nn.attention(query, key, value, mask, scale, causal, past))


def attend_projected(
    node: OnnxNode,
    projected: Tensor,
    padding: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """Self-attention on queries, keys and values that lie side by side, and the new cache."""
    node.refuse_flags("do_rotary", "past_present_share_buffer")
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
    projected = nn.linear(node.input(0), node.input(1), node.optional(2))
    return attend_projected(node, projected, node.optional(3), node.optional(4), node.optional(5))


def _unpacked(x: Tensor) -> list[Tensor]:
    """The parts of [batch, length, heads, parts, depth], each as [batch, heads, length, depth]."""
    parts = views.split(x, [1] * (3 if x.shape[3] == 3 else 2), 3)
    return [views.move_axis(views.squeeze(part, 3), 2, 1) for part in parts]


@microsoft("MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> list[Tensor]:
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
    node.refuse_flags("smooth_softmax", "qk_output", "sliding_window_cache")
    node.refuse_flags("kv_cache_bit_width", "k_quant_type", "v_quant_type")
    query, key, value = _grouped_heads(node)
    count, window = query.shape[2], node.attr("local_window_size", -1)
    causal, softcap = node.attr("causal", 1), max(node.attr("softcap", 0), 0)
    if key.shape[2] == 0:
        raise UnsupportedError("a cache that is shared with another layer")
    if not causal and window != -1:
        raise ModelError("its local_window_size must be -1 unless it is causal")
    require_equal(key.shape[2], count, "there must be a new key for each query")
    [total], totals = node.sizes(6), per_sample(node.input(5)) + 1
    # A prompt that is padded on the right has fewer tokens than rows, and no past.
    starts = maps.maximum(totals - count, 0)
    if node.attr("do_rotary", 0):
        positions = _positions(node, starts, count, total)
        cos, sin = (indexing.take(node.input(n), positions, 0) for n in (7, 8))
        interleaved = node.attr("rotary_interleaved", 0)
        query, key = (rotate(x, cos, sin, interleaved) for x in (query, key))
    length = maximum(total, node.input(3).shape[2]) if node.has_input(3) else total
    dtype = node.declared(0).dtype  # The cache is stored in it, and read back from there.
    key, value = (
        updated_cache(
            node.declared(n) if node.has_input(n) else None, cast(x, dtype), starts, length
        )
        for n, x in ((3, key), (4, value))
    )
    behind = distances(count, total, starts)
    masks = [views.iota(total) < totals]
    if causal:
        masks.append(behind >= 0)
    if window >= 0:
        masks.append(behind < window)
    if node.has_input(10):
        bias = views.narrow(node.input(10), -1, 0, total)
        # As in ONNX Runtime, the lowest float hides a key only if causal and without a cap.
        masks += [bias, maps.not_equal(bias, _LOWEST)] if causal and not softcap else [bias]
    keys, values = (maps.widen(views.narrow(x, 2, 0, total)) for x in (key, value))
    result = nn.attention(
        query,
        keys,
        values,
        combined(masks),
        node.attr("scale", 0) or None,
        softcap=softcap,
        zero_masked_rows=window >= 0 or node.has_input(10),
    )
    return [merge_heads(result), key, value]


def _positions(node: OnnxNode, starts: Tensor, count: Size, total: Size) -> Tensor:
    """For the first prompt, which is all the tokens there are, only the first position is read."""
    if not node.has_input(9):
        return views.reshape(starts, (starts.shape[0], 1)) + views.iota(count)
    given = node.input(9)
    first = views.narrow(views.reshape(given, [given.size]), 0, 0, 1)
    is_prompt = maps.equal(as_tensor(total, DType.INT64), count)
    return where(is_prompt, first + views.iota(count), given)


@microsoft("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Tensor:
    node.refuse_flags("is_packed_batching")
    x, positions = node.input(0), cast(node.input(1), DType.INT64)
    if positions.rank < 2:  # Only the first position is given.
        positions = views.reshape(positions, ()) + views.iota(x.shape[-2])
    cos, sin = (indexing.take(node.input(n), positions, 0) for n in (2, 3))
    heads = node.attr("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1])
    return rotate_input(node, cos, sin, heads)
