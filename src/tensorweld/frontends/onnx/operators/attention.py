"""Attention and rotary embeddings of the default domain, and the pieces that other forms share."""

import math
from functools import reduce

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ir.size import Size, maximum
from tensorweld.ops import indexing, maps, nn, repeating, views
from tensorweld.ops.maps import cast, where
from tensorweld.ops.nn.transformer import merge_heads, split_heads


def per_sample(values: Tensor) -> Tensor:
    """An integer for each sample, shaped to broadcast against [batch, heads, queries, keys]."""
    return views.reshape(cast(values, DType.INT64), (values.size, 1, 1, 1))


def distances(queries: Size, keys: Size, offset: Operand) -> Tensor:
    """How far each key lies behind each query, when the first query is at `offset`."""
    return views.iota(queries, 1) + offset - views.iota(keys)


def combined(masks: list[Tensor]) -> Tensor | None:
    """One mask for several, each of which either selects keys or is added to the scores."""
    choices = [mask for mask in masks if mask.dtype is DType.BOOL]
    addends = [mask for mask in masks if mask.dtype is not DType.BOOL]
    if choices and addends:
        return where(reduce(maps.and_, choices), reduce(maps.add, addends), -math.inf)
    return reduce(maps.and_ if choices else maps.add, masks) if masks else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotate [batch, heads, length, depth] by angles that are [..., length, pairs]."""
    if x.shape[-1] == cos.shape[-1]:
        raise ModelError(f"its tables have {cos.shape[-1]} angles, which is more than half a head")
    cos, sin = (views.expand_dims(table, -3) for table in (cos, sin))
    return nn.rope(x, cos, sin, bool(interleaved))


def _score_stages(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> list[Tensor]:
    """The scores, then capped, then masked, then as probabilities: for a model that shows them."""
    key = repeating.repeat(key, 1, query.shape[1] // key.shape[1])
    raw = query @ views.matrix_transpose(key) * scale
    masked = capped = maps.tanh(raw / softcap) * softcap if softcap else raw
    if mask is not None:
        selects = mask.dtype is DType.BOOL
        masked = where(mask, capped, -math.inf) if selects else capped + mask
    return [raw, capped, masked, nn.softmax(masked, zero_masked_rows=True)]


def _given_mask(mask: Tensor, keys: Size, dtype: DType) -> Tensor:
    """A mask that is short of keys hides the rest."""
    selects = mask.dtype is DType.BOOL
    widths = [(0, 0)] * (mask.rank - 1) + [(0, maximum(keys - mask.shape[-1], 0))]
    mask = views.pad(
        mask if selects else cast(mask, dtype), widths, False if selects else -math.inf
    )
    return views.narrow(mask, -1, 0, keys)


def _position_masks(node: OnnxNode, queries: Size, keys: Size, past: Size) -> list[Tensor]:
    masks = []
    offset: Operand = past
    if node.has_input(6):
        filled = per_sample(node.input(6))
        masks.append(views.iota(keys) < filled)
        offset = filled - queries
    behind = distances(queries, keys, offset)
    before, after = node.attr("left_window_size", -1), node.attr("right_window_size", -1)
    if min(before, after) < -1:
        raise ModelError("a window size must be -1 or more")
    if before >= 0:
        masks.append(behind <= before)
    if after >= 0 or node.attr("is_causal", 0):
        masks.append(behind >= (0 if node.attr("is_causal", 0) else -after))
    return masks


@operator("Attention")
def attention(node: OnnxNode) -> list[Tensor]:
    query, key, value = (node.input(position) for position in range(3))
    merged = query.rank == 3
    if merged:
        query = split_heads(query, node.attr("q_num_heads"))
        key, value = (split_heads(x, node.attr("kv_num_heads")) for x in (key, value))
    if {query.rank, key.rank, value.rank} != {4}:
        raise ModelError("its query, key and value must all have three axes, or all have four")
    past: Size = 0
    if node.has_input(4) or node.has_input(5):
        past = node.input(4).shape[2]
        key, value = views.concat([node.input(4), key], 2), views.concat([node.input(5), value], 2)
    masks = _position_masks(node, query.shape[2], key.shape[2], past)
    if node.has_input(3):
        masks.append(_given_mask(node.input(3), key.shape[2], query.dtype))
    mask, softcap = combined(masks), max(node.attr("softcap", 0.0), 0.0)
    scale = node.attr("scale", None)
    if scale is None:
        scale = 1 / math.sqrt(max(node.literal(query.shape[3]), 1))
    may_see_nothing = (
        node.has_input(3) or node.has_input(6) or node.attr("left_window_size", -1) >= 0
    )
    result = nn.attention(
        query, key, value, mask, scale, softcap=softcap, zero_masked_rows=may_see_nothing
    )
    results = [merge_heads(result) if merged else result, key, value]
    if node.has_output(3):
        stages = dict(enumerate(_score_stages(query, key, mask, scale, softcap)))
        results.append(stages[node.attr("qk_matmul_output_mode", 0)])
    return results


def rotate_input(node: OnnxNode, cos: Tensor, sin: Tensor, heads: Size) -> Tensor:
    """Rotate the node's first input, whose heads may be merged."""
    x, rotated = node.input(0), node.attr("rotary_embedding_dim", 0)
    split = split_heads(x, heads) if x.rank == 3 else x
    pairs = (rotated or split.shape[-1]) // 2
    cos, sin = (views.narrow(table, -1, 0, pairs) for table in (cos, sin))
    result = rotate(split, cos, sin, node.attr("interleaved", 0))
    return merge_heads(result) if x.rank == 3 else result


@operator("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Tensor:
    cos, sin = node.input(1), node.input(2)
    if node.has_input(3):
        cos, sin = (indexing.take(table, node.input(3), 0) for table in (cos, sin))
    return rotate_input(node, cos, sin, node.attr("num_heads", 0))
