"""The ATen operators against eager mode. A family is one graph, run in several layouts."""

import pytest
import torch
from torch.nn import functional as F

from tests.frontends.torch.helpers import (
    assert_matches_eager,
    assert_same,
    compiled,
    no_fallback,
    reversed_axes,
    with_gaps,
)

pytestmark = [pytest.mark.slow, no_fallback]

UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac neg relu
    round sigmoid sign sin sinh tan tanh trunc isnan isinf signbit""".split()  # noqa: SIM905
POSITIVE = ["acosh", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt"]
BINARY = """add sub rsub mul div maximum minimum fmax fmin copysign atan2 eq ne lt le gt ge
    logical_and logical_or logical_xor""".split()  # noqa: SIM905
ACTIVATIONS = "gelu silu elu selu leaky_relu hardtanh hardswish softplus mish logsigmoid".split()  # noqa: SIM905


def unary(x):
    inside, positive = x.clamp(-0.9, 0.9), x.abs() + 1.5
    return (
        {name: getattr(torch, name)(inside) for name in UNARY},
        {name: getattr(torch, name)(positive) for name in POSITIVE},
        {name: getattr(F, name)(x) for name in ACTIVATIONS},
        [positive**power for power in (2, 3, 0.5, -0.5, -1, -2, 1.7)],
        F.gelu(x, approximate="tanh"),
    )


def binary(x, y):
    y = torch.where(y.abs() < 0.5, 2, y)
    return (
        {name: getattr(torch, name)(x, y) for name in BINARY},
        [torch.add(x, y, alpha=3), x * 2.5, 7 - x, x.clamp(min=y), x.clamp_max(1)],
        [x.masked_fill(y > 0, -3), x.logical_not(), x.to(torch.float64), x.new_ones(3)],
    )


def exact_division(x, y):
    y = torch.where(y == 0, 3, y)
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")


def bits(x, y):
    return x & y, x | y, x ^ y, ~x, x + y, x * y, x.sum(), x.any(1), x.all(), x.cumsum(1), x < y


def integers(x, y):
    return bits(x, y), exact_division(x, y), x << 2, x >> (y & 3), x + 100, x**2, x / 2, x.amax(0)


def reductions(x):
    return (
        [x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.prod(0), x.logsumexp(1)],
        [x.amax((0, 1)), x.amin(2), x.max(), x.min(), x.argmax(), x.argmin(1, keepdim=True)],
        [*x.max(1), *x.min(-1), x.var(1), x.std(), *torch.var_mean(x, 2, correction=0)],
        [x.cumsum(1), x.softmax(1), x.log_softmax(-1), x.norm(dim=2), *torch.std_mean(x, 0)],
    )


def ordering(x):
    ties = (x * 2).round()
    return (
        *ties.sort(stable=True, dim=1, descending=True),
        *x.topk(3),
        x.argsort(0),
        x.cumprod(0),
        *ties.cummax(1),
        *x.cummin(0),
    )


def rearranging(x):
    written = x.clone()
    written[1:, ::2] = x[:-1, ::2] * 2
    written[-1] = 4
    written.diagonal(1, 1, 2).zero_()
    views = [
        *(x.permute(2, 0, 1).flatten(1), x.mT.unsqueeze(1), x[-1, 1::2, -4:], *x.split(3, 2)),
        *(x.unbind(0)[1], x.flip(0, 2), x.roll(2, 1), x.repeat(2, 1, 2), x.unfold(2, 3, 2)),
        *(x.diagonal(-1, 2, 1), x.tril(1), x.triu(-1), x[:, :1].expand(-1, 4, -1)),
        *(torch.cat([x, x[:, :2]], 1), torch.stack([x, -x], -1), F.pad(x, (2, -1, 0, 1), value=3)),
        *(F.pad(x, (2, 1), mode=mode) for mode in ("reflect", "replicate", "circular")),
    ]
    return written, [view + 1 for view in views]


def indexing(x):
    rows, columns = torch.tensor([2, 0, 2, 1]), torch.tensor([[-1], [3]])
    spread = (torch.arange(24).view(2, 4, 3) * 5 + 1) % 4
    return (
        [x[rows], x[:, rows, columns], x[rows, :, columns], x.index_select(1, rows)],
        [F.embedding(rows, x[0], padding_idx=1), F.embedding(rows, x[1], scale_grad_by_freq=True)],
        [x.gather(1, spread), x.scatter(1, spread, 2.0), x.scatter_add(1, spread, x[:2, :4, :3])],
        [x.scatter_reduce(1, spread, x[:2, :4, :3] * 2, "mean", include_self=False)],
        [x.index_put((rows,), x[0], accumulate=True), x.index_add(0, rows[:3], x)],
        [x.index_put((x > 0,), x.new_ones(())), F.cross_entropy(x[0, :4], rows, ignore_index=0)],
    )


def products(x, w):
    return (
        [x @ w, x.transpose(0, 1) @ w, x @ x.mT, x[0] @ w[:, 0], w[0] @ w[1]],
        [F.linear(x, w.t(), w[0]), torch.baddbmm(x[:, :, :1], x, x.mT, beta=0.5, alpha=2)],
    )


def attention(q, k):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(-1)  # Row 0 sees nothing.
    attend = F.scaled_dot_product_attention
    return (
        attend(q[:, :2], k, k * 2, is_causal=True),
        attend(q, k, -k, mask, scale=0.3, enable_gqa=True),
        attend(q[0, :2], k[0], k[1, :, :, :3], mask),
    )


def norms(x, w):
    mean, variance = w.detach() * 0.5, w.detach().abs() + 1
    return (
        [F.layer_norm(x, x.shape[2:], x[0, 0], x[1, 1]), F.rms_norm(x, x.shape[3:], eps=1e-3)],
        [F.group_norm(x, 2, w, -w), F.instance_norm(x, weight=w)],
        [F.batch_norm(x, mean, variance, w, -w), F.batch_norm(x, None, None, w, training=True)],
    )


def convolutions(x, w):
    return (
        F.conv2d(x, w, w[:, 0, 0, 0], stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        F.conv2d(x, w[:, :3], groups=2),
        F.conv2d(x, w[:, :1], padding=1, groups=6),
        F.conv_transpose2d(x, w[:, :2], stride=2, padding=1, output_padding=1, groups=3),
        F.conv1d(x[..., 0], w[..., 0], stride=2),
    )


def pooling(x):
    return (
        [*F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.max_pool3d(x, 2)],
        [F.avg_pool2d(x, (3, 2), padding=1, count_include_pad=False), F.avg_pool3d(x, 2)],
        [F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, (2, 3))],
    )


def resampling(x, grid):
    return (
        [F.interpolate(x, (4, 11), mode=mode) for mode in ("nearest", "bilinear")],
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True),
        [F.grid_sample(x, grid, "bilinear", side, False) for side in ("zeros", "reflection")],
    )


FAMILIES = {
    unary: [(3, 19)],
    binary: [(3, 5, 7), (5, 1)],
    reductions: [(3, 5, 7)],
    rearranging: [(3, 5, 7)],
    indexing: [(3, 5, 7)],
    products: [(3, 5, 7), (7, 19)],
    attention: [(2, 4, 5, 6), (2, 2, 7, 6)],
    norms: [(3, 6, 5, 7), (6,)],
    convolutions: [(2, 6, 9, 7), (6, 6, 3, 2)],
    pooling: [(2, 3, 9, 7)],
    resampling: [(2, 3, 9, 7), (2, 3, 5, 2)],
}


def name_of(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_float32_forwards_and_backwards(family):
    assert_matches_eager(family, *map(torch.randn, FAMILIES[family]), backward=True)


@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_float64_with_reversed_strides(family):
    args = [reversed_axes(torch.randn(shape, dtype=torch.float64)) for shape in FAMILIES[family]]
    assert_matches_eager(family, *args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("family", [binary, products, attention, norms], ids=name_of)
def test_half_precision_with_gaps(family, dtype):
    args = [with_gaps(torch.randn(shape).to(dtype)) for shape in FAMILIES[family]]
    assert_matches_eager(family, *args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
def test_a_half_precision_remainder_rounds_its_divisor_first(dtype):
    x = (torch.arange(-20, 23) * 0.3).to(dtype)
    assert_matches_eager(lambda x: (x % 0.3, torch.fmod(x, 0.3)), x)


@pytest.mark.parametrize("family", [reductions, rearranging, attention], ids=name_of)
def test_dynamic_sizes(family):
    args = [with_gaps(torch.randn(shape)) for shape in FAMILIES[family]]
    assert_matches_eager(family, *args, dynamic=True)


@pytest.mark.parametrize(
    ("family", "left", "right"),
    [
        (integers, torch.int64, torch.int32),
        (integers, torch.uint8, torch.uint8),
        (integers, torch.int8, torch.int16),
        (bits, torch.bool, torch.bool),
        (binary, torch.int32, torch.float32),
        (exact_division, torch.float32, torch.int64),
    ],
    ids=name_of,
)
def test_promotion_and_integers(family, left, right):
    x, y = torch.randint(-100, 100, (5, 19)), torch.randint(-3, 4, (19,))
    assert_matches_eager(family, reversed_axes(x.to(left)), y.to(right))


def test_ordering_with_nan():
    x = torch.randn(3, 5, 7)
    x[1, 2, 3] = torch.nan
    assert_matches_eager(ordering, x)


def test_special_values():
    x = torch.tensor([0, -0.0, 1e-40, -3e38, torch.inf, -torch.inf, torch.nan])

    def special(x):
        y = x[:, None]
        return x.relu(), x.sign(), x.sigmoid(), x.maximum(y), x.fmin(y), x / y, x.nan_to_num()

    assert_matches_eager(special, x)


def test_random_tensors_have_their_distributions():
    def draw(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape),
            x.clone().uniform_(-1, 5),
            x.clone().normal_(3, 2),
            torch.bernoulli(x),
            torch.randint(-2, 3, x.shape).float(),
        )

    moments = [torch.stack(torch.var_mean(y)) for y in compiled(draw)(torch.full((99_991,), 0.2))]
    expected = [(1 / 12, 0.5), (1, 0), (3, 2), (4, 3), (0.16, 0.2), (2, 0)]
    assert_same(torch.stack(moments), torch.tensor(expected), tolerance=0.02)
