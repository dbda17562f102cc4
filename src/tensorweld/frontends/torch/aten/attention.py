"""Attention, forwards and backwards, and the encoder layer that torch runs as one operator."""

import math
from typing import Any, NamedTuple

from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ops import maps, nn, reductions, views
from tensorweld.ops.maps import widen
from tensorweld.ops.nn.transformer import default_scale, in_groups, merge_heads, split_heads
from tensorweld.ops.views import matrix_transpose

_KEY_PADDING_MASK = 1


class _Attention(NamedTuple):
    """If heads share keys, operands are `[batch, key heads, heads for each, length, depth]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: Operand
    scores: Tensor

    @staticmethod
    def of(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        mask: Tensor | None,
        scale: Operand | None,
    ) -> "_Attention":
        heads, groups = query.shape[1], key.shape[1]

        def grouped(x: Tensor) -> Tensor:
            return widen(x) if heads == groups or x.rank < 4 else in_groups(widen(x), groups)

        query, key, value = map(grouped, (query, key, value))
        scale = default_scale(query) if scale is None else scale
        scores = (query @ matrix_transpose(key)) * scale
        if mask is not None:
            scores = scores + maps.cast(grouped(mask), scores.dtype)
        if causal:
            scores = maps.where(nn.causal_mask(*scores.shape[-2:]), scores, -math.inf)
        return _Attention(query, key, value, scale, scores)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    refuse_unless(dropout == 0, "dropout")
    parts = _Attention.of(query, key, value, causal, attn_mask, scale)
    # Softmax is spelled out, because the backward pass needs the logarithm of its divisor.
    peak = reductions.max(parts.scores, -1, keepdims=True)
    if attn_mask is not None:  # A row that sees no key gets zeros.
        peak = maps.where(maps.equal(peak, -math.inf), 0, peak)
    powers = maps.exp(parts.scores - peak)
    total = reductions.sum(powers, -1, keepdims=True)
    if attn_mask is not None:
        total = maps.where(maps.equal(total, 0), 1, total)
    return (powers / total) @ parts.value, peak + maps.log(total)


@lowers(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention"
)
def _cuda_attention(call: Call, *args: Any, **kwargs: Any) -> list[Tensor | None]:
    """Their other results are in forms that only torch's own backward kernels read."""
    refuse_unless(all(user.args[1:] == (0,) for user in call.node.users), "its backward pass")
    names = (argument.name for argument in call.node.target._schema.arguments)  # type: ignore[union-attr]
    given = dict(zip(names, args, strict=False)) | kwargs
    query, key, value = args[:3]
    causal = given.get("is_causal", False)
    # The flash kernel lines a causal mask up with the last key, and the others with the first.
    refuse_unless(
        not causal or "flash" not in str(call.node.target) or query.shape[2] == key.shape[2],
        "a causal mask that is not square",
    )
    options = given.get("dropout_p", 0), causal, given.get("attn_bias"), given.get("scale")
    return [_attention(call, query, key, value, *options)[0], *[None] * (len(call.types) - 1)]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logarithm: Tensor,
    dropout: float,
    causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores are computed again, so that the forward pass never stores them."""
    refuse_unless(dropout == 0, "dropout")
    parts = _Attention.of(query, key, value, causal, attn_mask, scale)
    rows = parts.scores.shape[:-1]
    grad, result = (views.reshape(widen(x), (*rows, x.shape[-1])) for x in (grad, result))
    weights = maps.exp(parts.scores - views.reshape(logarithm, (*rows, 1)))
    expected = reductions.sum(grad * result, -1, keepdims=True)
    scores_grad = weights * (grad @ matrix_transpose(parts.value) - expected) * parts.scale
    return (
        scores_grad @ parts.key,
        reductions.sum_to(matrix_transpose(scores_grad) @ parts.query, parts.key.shape),
        reductions.sum_to(matrix_transpose(weights) @ grad, parts.value.shape),
    )


@lowers("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    rest = tuple(widen(value) if isinstance(value, Tensor) else value for value in rest)
    joined, projection, (is_gelu, norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    hidden, mask_kind = (*rest[15:], None, None)[:2]
    batch, length, _ = x.shape
    visible = None if hidden is None else ~maps.cast(hidden, DType.BOOL)
    if visible is not None and mask_kind == _KEY_PADDING_MASK:
        visible = views.reshape(visible, (batch, 1, 1, length))

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return nn.linear(x, matrix_transpose(weight), bias)

    def attend(x: Tensor) -> Tensor:
        parts = views.split(linear(x, *joined), [width] * 3, -1)
        query, key, value = (split_heads(part, heads) for part in parts)
        return linear(merge_heads(nn.attention(query, key, value, visible)), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        return linear((nn.gelu if is_gelu else nn.relu)(linear(x, *up)), *down)

    x = widen(x)
    for layer, (gamma, beta) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + layer(nn.layer_norm(x, gamma, beta, eps))
        else:
            x = nn.layer_norm(x + layer(x), gamma, beta, eps)
    return x
