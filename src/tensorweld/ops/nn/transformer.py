"""Attention and rotary position embeddings."""

import math

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor, as_tensor
from tensorweld.ir.size import Size
from tensorweld.ops import maps, views
from tensorweld.ops.math import rsqrt, widened
from tensorweld.ops.nn.activations import softmax
from tensorweld.ops.regions import block


def causal_mask(queries: Size, keys: Size, offset: Operand = 0) -> Tensor:
    """True where query `i` may see key `j`, which is where `j <= i + offset`."""
    rows = views.iota(queries, 1)
    return views.iota(keys) <= (rows if offset == 0 else rows + offset)


def split_heads(x: Tensor, heads: Size) -> Tensor:
    """[batch, length, heads * depth] as [batch, heads, length, depth]."""
    if x.rank != 3 or (isinstance(heads, int) and heads < 1):
        raise ModelError(f"{x.type} cannot be split into {heads} heads")
    batch, length, width = x.shape
    return views.move_axis(views.reshape(x, (batch, length, heads, width // heads)), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, depth = x.shape
    return views.reshape(views.move_axis(x, 1, 2), (batch, length, heads * depth))


def default_scale(query: Tensor) -> Operand:
    """1/sqrt(depth)."""
    depth = query.shape[-1]
    if isinstance(depth, int):
        return 1 / math.sqrt(max(depth, 1))
    return rsqrt(as_tensor(depth, query.dtype))


def in_groups(x: Tensor, groups: Size) -> Tensor:
    """[..., heads, rows, columns] as [..., groups, heads in a group, rows, columns]."""
    if x.rank < 3:
        return x
    *batch, heads, rows, columns = x.shape
    split = (1, 1) if heads == 1 else (groups, heads // groups)
    return views.reshape(x, (*batch, *split, rows, columns))


@block
@widened
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: Operand | None = None,
    causal: bool = False,
    causal_offset: Operand = 0,
    softcap: float | None = None,
    zero_masked_rows: bool = False,
) -> Tensor:
    """softmax(query @ keyᵀ·scale + mask) @ value, each [..., heads, length, depth].

    A bool mask is True where a key may be seen; a float one is added. With `causal`, query `i`
    sees the keys up to `i + causal_offset`. `scale` defaults to 1/sqrt(depth). `softcap` bounds
    the scores before the mask, through tanh. Keys and values may have fewer heads, each shared by
    a run of query heads. A query that sees no key gives NaN, or 0 with `zero_masked_rows`.
    """
    if min(query.rank, key.rank, value.rank) < 2:
        raise ModelError("attention takes [..., length, depth] for each of query, key and value")
    heads, groups = (x.shape[-3] if x.rank > 2 else 1 for x in (query, key))
    grouped = heads != groups and 1 not in (heads, groups)
    if grouped:
        if isinstance(heads, int) and isinstance(groups, int) and (not groups or heads % groups):
            raise ModelError(f"{heads} query heads cannot share {groups} key heads equally")
        query, key, value = (in_groups(x, groups) for x in (query, key, value))
        mask = None if mask is None else in_groups(mask, groups)
    scale = default_scale(query) if scale is None else scale
    scores = (query @ views.matrix_transpose(key)) * scale
    if softcap:
        scores = maps.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = maps.where(mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask
    if causal:
        visible = causal_mask(query.shape[-2], key.shape[-2], causal_offset)
        scores = maps.where(visible, scores, -math.inf)
    result = softmax(scores, -1, zero_masked_rows) @ value
    if grouped:
        return views.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:]))
    return result


@block
@widened
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs of features: each with its partner half way along, or its neighbour.

    `cos` and `sin` hold an angle for each pair, and broadcast against x's other axes. Features
    past those pairs are left alone. Tables as wide as x hold each angle twice.
    """
    if min(x.rank, cos.rank, sin.rank) < 1:
        raise ModelError("rope takes [..., features] for x, and [..., pairs] for cos and sin")
    width = x.shape[-1]
    pairs = width // 2 if cos.shape[-1] == width else cos.shape[-1]
    second_start, step = (1, 2) if interleaved else (pairs, 1)
    if cos.shape[-1] == width:
        cos, sin = (views.narrow(table, -1, 0, pairs, step) for table in (cos, sin))
    first, second = (views.narrow(x, -1, start, pairs, step) for start in (0, second_start))
    parts = [first * cos - second * sin, second * cos + first * sin]
    leading = parts[0].shape[:-1]
    if interleaved:
        parts = [views.reshape(views.stack(parts, -1), (*leading, 2 * pairs))]
    if (rest := width - 2 * pairs) != 0:
        parts.append(views.broadcast_to(views.narrow(x, -1, 2 * pairs, rest), (*leading, rest)))
    return views.concat(parts, -1)
