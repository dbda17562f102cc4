"""Matrix products and attention."""

import math
from typing import NamedTuple

from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless, scaled, widen
from tensorweld.frontends.torch.border import before_reshapes
from tensorweld.ir.node import Operand, Tensor, as_tensor
from tensorweld.ir.size import Size
from tensorweld.ops import maps, nn, reductions, views
from tensorweld.ops import math as functions
from tensorweld.ops.matmul import matmul
from tensorweld.ops.views import matrix_transpose


def _unflattened(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Undo torch's merging of batch axes, so that a product has the axes of its neighbours."""
    a, b = before_reshapes(left), before_reshapes(right)
    if left.rank == right.rank == 2 and a.rank > 2 and a.shape[-1] == left.shape[-1]:
        return a, right
    if b.node and b.node.op.name == "broadcast" and b.shape == right.shape:
        shared = b.node.inputs[0]
        if left.rank == 3 and shared.shape == right.shape[1:]:
            return left, shared
    batch = max(a.shape[:-2], b.shape[:-2], key=len)
    if (
        left.rank == 3
        and batch
        and (a.shape[-2:], b.shape[-2:]) == (left.shape[1:], right.shape[1:])
    ):
        return views.reshape(a, batch + a.shape[-2:]), views.reshape(b, batch + b.shape[-2:])
    return left, right


@lowers("mm.default bmm.default mv dot")
def _product(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return matmul(*_unflattened(left, right))


@lowers("addmm.default baddbmm.default addmv")
def _product_plus(
    call: Call, addend: Tensor, left: Tensor, right: Tensor, beta: Operand = 1, alpha: Operand = 1
) -> Tensor:
    if addend.rank <= 1:
        left, right = _unflattened(left, right)
    result = scaled(matmul(widen(left), widen(right)), alpha)
    return result if beta == 0 else result + scaled(widen(addend), beta)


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
        heads, groups, depth = query.shape[1], key.shape[1], query.shape[-1]

        def grouped(x: Tensor) -> Tensor:
            return widen(x) if heads == groups or x.rank < 4 else _split_heads(widen(x), groups)

        query, key, value = map(grouped, (query, key, value))
        if scale is None and isinstance(depth, int):
            scale = 1 / math.sqrt(depth)
        elif scale is None:
            scale = functions.rsqrt(as_tensor(depth, query.dtype))
        scores = (query @ matrix_transpose(key)) * scale
        if mask is not None:
            scores = scores + maps.cast(grouped(mask), scores.dtype)
        if causal:
            scores = maps.where(nn.causal_mask(*scores.shape[-2:]), scores, -math.inf)
        return _Attention(query, key, value, scale, scores)


def _split_heads(x: Tensor, groups: Size) -> Tensor:
    batch, heads, *rest = x.shape
    return views.reshape(x, (batch, *((1, 1) if heads == 1 else (groups, heads // groups)), *rest))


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
    weights = nn.softmax(parts.scores, zero_masked_rows=attn_mask is not None)
    # A row that sees no key has the logarithm 0, so that its weights come back as zeros.
    logarithm = functions.logsumexp(parts.scores, -1)
    return weights @ parts.value, maps.where(maps.equal(logarithm, -math.inf), 0, logarithm)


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
