"""Attention, forwards and backwards, and the encoder layer that torch runs as one operator."""

import math
from collections.abc import Mapping, Sequence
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
    mask: Tensor | None
    causal: bool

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
        mask = None if mask is None else maps.cast(grouped(mask), query.dtype)
        return _Attention(query, key, value, scale, mask, causal)

    def scores(self, by_key: bool = False) -> Tensor:
        """With `by_key`, each key has a row."""
        rows, columns = (self.key, self.query) if by_key else (self.query, self.key)
        turned = matrix_transpose if by_key else lambda x: x
        scores = (rows @ matrix_transpose(columns)) * self.scale
        if self.mask is not None:
            scores = scores + turned(self.mask)
        if self.causal:
            visible = nn.causal_mask(self.query.shape[-2], self.key.shape[-2])
            scores = maps.where(turned(visible), scores, -math.inf)
        return scores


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
    peak = reductions.max(scores := parts.scores(), -1, keepdims=True)
    if attn_mask is not None:  # A row that sees no key gets zeros.
        peak = maps.where(maps.equal(peak, -math.inf), 0, peak)
    powers = maps.exp(scores - peak)
    total = reductions.sum(powers, -1, keepdims=True)
    if attn_mask is not None:
        total = maps.where(maps.equal(total, 0), 1, total)
    return (powers / total) @ parts.value, peak + maps.log(total)


def _cuda_arguments(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in call.node.target._schema.arguments)  # type: ignore[union-attr]
    given: dict[str, Any] = {"is_causal": False, "dropout_p": 0, "attn_bias": None, "scale": None}
    given |= dict(zip(names, args, strict=False)) | dict(kwargs)
    refuse_unless(given["dropout_p"] == 0, "dropout")
    refuse_unless(not given.get("return_debug_mask"), "a debug mask")
    # The flash kernel lines a causal mask up with the last key, and the others with the first.
    is_square = given["query"].shape[2] == given["key"].shape[2]
    refuse_unless(
        not given["is_causal"] or "flash" not in str(call.node.target) or is_square,
        "a causal mask that is not square",
    )
    return given


@lowers(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention"
)
def _cuda_attention(call: Call, *args: Any, **kwargs: Any) -> list[Tensor | None]:
    """Each has its own shape for the logarithms. The other results matter only with dropout."""
    given, (_, wanted, *others) = _cuda_arguments(call, args, kwargs), call.types
    options = given["is_causal"], given["attn_bias"], given["scale"]
    result, logarithm = _attention(call, args[0], args[1], args[2], 0, *options)
    logarithm = views.reshape(logarithm, args[0].shape[:3])
    if wanted and wanted.shape[2] == 0:
        logarithm = views.full(wanted.shape, 0, wanted.dtype)
    elif wanted and (spare := wanted.shape[2] - logarithm.shape[2]) != 0:
        logarithm = views.pad(logarithm, [(0, 0), (0, 0), (0, spare)], math.inf)
    return [result, logarithm, *(x and views.full(x.shape, 0, x.dtype) for x in others)]


class _Backward(NamedTuple):
    """The scores are computed again, so that the forward pass never stores them."""

    parts: _Attention
    grad: Tensor
    logarithm: Tensor
    expected: Tensor
    """Of the weights' gradients, under the weights."""

    @staticmethod
    def of(parts: _Attention, grad: Tensor, result: Tensor, logarithm: Tensor) -> "_Backward":
        rows = parts.query.shape[:-1]
        grad, result = (views.reshape(widen(x), (*rows, x.shape[-1])) for x in (grad, result))
        expected = reductions.sum(grad * result, -1, keepdims=True)
        return _Backward(parts, grad, views.reshape(logarithm, (*rows, 1)), expected)

    def weights(self, by_key: bool = False) -> tuple[Tensor, Tensor]:
        """With the scores' gradient. `by_key` gives them transposed, from products of their own."""
        parts, turned = self.parts, matrix_transpose if by_key else lambda x: x
        weights = maps.exp(parts.scores(by_key) - turned(self.logarithm))
        pair = (parts.value, self.grad) if by_key else (self.grad, parts.value)
        return weights, weights * (pair[0] @ matrix_transpose(pair[1]) - turned(self.expected))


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
    refuse_unless(dropout == 0, "dropout")
    parts = _Attention.of(query, key, value, causal, attn_mask, scale)
    backward = _Backward.of(parts, grad, result, logarithm)
    weights, scores_grad = backward.weights()
    scores_grad = scores_grad * parts.scale
    return (
        scores_grad @ parts.key,
        reductions.sum_to(matrix_transpose(scores_grad) @ parts.query, parts.key.shape),
        reductions.sum_to(matrix_transpose(weights) @ backward.grad, parts.value.shape),
    )


@lowers(
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_efficient_attention_backward"
)
def _cuda_attention_backward(call: Call, *args: Any, **kwargs: Any) -> list[Tensor | None]:
    """One kernel goes by queries and one by keys, so that neither stores a matrix of scores."""
    given, (grad, query, key, value) = _cuda_arguments(call, args, kwargs), args[:4]
    mask, logarithm = given["attn_bias"], views.narrow(given["logsumexp"], 2, 0, query.shape[2])
    parts = _Attention.of(query, key, value, given["is_causal"], mask, given["scale"])
    backward = _Backward.of(parts, grad, given["out"], logarithm)
    (_, by_query), (weights, by_key) = backward.weights(), backward.weights(by_key=True)

    def product(left: Tensor, right: Tensor) -> Tensor:
        """Rounded as torch's kernels round it, for the tensor cores."""
        return widen(maps.cast(left, query.dtype)) @ right

    grads = [
        product(by_query, parts.key) * parts.scale,
        reductions.sum_to(product(by_key, parts.query) * parts.scale, parts.key.shape),
        reductions.sum_to(product(weights, backward.grad), parts.value.shape),
    ]
    return [*grads, *(x and reductions.sum_to(by_query, x.shape) for x in call.types[3:])]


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
