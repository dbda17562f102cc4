"""Every named pattern is one launch, with the reference's values."""

import numpy as np
import pytest
import torch

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tests.backends.cuda.helpers import checked, floats, launches
from tests.fusion.spellings import SPELLINGS, arguments, silu, softmax

FRAME = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
FILTERS, STATISTICS = floats((7, 5, 3, 3))[0], np.abs(floats(*[(7,)] * 4))


def conv_bn(x):
    return tw.nn.batch_norm(tw.nn.conv(x, FILTERS, pads=1), *STATISTICS)


def transform_region(frame):
    return tw.image.resize(tw.image.resize(frame, (20, 30))[2:, ::-1], (9, 11))


def region_prologue(frame):
    boxes = np.int32([[3, 5, 20, 11], [30, 20, 25, 25]])
    return np.tanh(tw.image.crop_resize(frame, boxes, (6, 9)) * 0.01 - 1)


CASES = {name: (group[0], arguments(group[0])) for name, group in SPELLINGS.items()} | {
    "conv_bn": (conv_bn, floats((2, 5, 6, 9))),
    "conv_bn_activation": (lambda x: tw.nn.relu(conv_bn(x)), floats((2, 5, 6, 9))),
    "transform_region": (transform_region, [FRAME.astype(np.float32)]),
    "region_prologue": (region_prologue, [FRAME]),
}


def test_no_pattern_is_left_out():
    assert set(CASES) >= set(tw.FusionPattern)


@pytest.mark.parametrize("name", CASES)
def test_pattern(place, name):
    function, arrays = CASES[name]
    assert name in checked(function, *arrays)[-1].patterns


@pytest.mark.parametrize("width", [300, 16_500], ids=["held", "looped"])
def test_rows(place, width):
    x, gamma = floats((3, width), (width,))
    [kernel] = checked(lambda x, gamma: softmax(tw.nn.layer_norm(x, gamma)), x, gamma)
    source = kernel.source("triton")
    assert ("for " in source) == (width > 16_384)
    assert launches(kernel) == 1


def test_long_reductions_down_columns_and_over_everything(place):
    [x] = floats((1100, 70))
    checked(lambda x: (x.sum(0), x.max(), softmax(x[:90], 0)), x)


def test_a_maximum_keeps_nan(place):
    [x] = floats((5, 70))
    x[1, 33] = x[4, 0] = np.nan
    checked(lambda x: (x.max(1), x.min(0), np.argsort(x, 1, kind="stable")), x, tolerance=0)


def test_scans_and_sorts_longer_than_a_block(place):
    x = np.random.default_rng(0).integers(-9, 9, (2, 1100)).astype(np.int32)
    checked(lambda x: (np.cumsum(x, 1), np.sort(x[:, :150]), np.cumprod(x[:, :9], 0)), x)
    checked(lambda x: (np.maximum.accumulate(x, 1), np.minimum.accumulate(x[:, :9] > 0)), x)


def test_the_gradient_of_a_running_product_longer_than_a_block(place):
    x = 1 + floats((3, 1100))[0] / 100
    x[1, [75, 700]] = 0
    gradient = tw.grad(lambda x: np.cumprod(x, 1).sum() + np.cumprod(x[:, :9], 0).sum())
    checked(lambda x: gradient(x), x)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-6), ("float16", 2e-3), ("bfloat16", 2e-2)]
)
def test_products_that_share_an_input(place, dtype, tolerance):
    arrays = floats((2, 67, 150), (150, 131), (150, 131), (150, 20), dtype=DType(dtype).numpy)
    [kernel] = checked(
        lambda x, w, u, narrow: (silu(x @ w / 8) * (x @ u), x @ narrow),
        *arrays,
        tolerance=tolerance,
    )
    assert launches(kernel) == 1
    assert "mma" in kernel.source("asm")


@pytest.mark.parametrize("exact", [False, True])
def test_a_float32_product_keeps_every_bit_and_every_infinity(place, exact):
    x, w = floats((70, 90), (90, 50))
    multiply = tw.jit(np.matmul, device="cuda", exact=exact)
    extreme = np.where(np.eye(70, 90, dtype=bool), np.finfo(np.float32).min, x)
    np.testing.assert_array_equal(multiply(extreme, np.eye(90, dtype=np.float32)), extreme)
    x[3, 4], x[5, 6], w[7, 8], x[9, 10], w[4, 11] = np.inf, np.nan, -np.inf, 1e30, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(multiply(x, w), np.float64(x) @ w, rtol=1e-6, atol=2e-5)
    assert ("mma" in multiply.report(x, w).kernels[0].source("asm")) != exact


@pytest.mark.parametrize(("left", "right"), [(3e-38, 1e30), (1e36, 1e-36), (1.1e38, 1)])
def test_a_float32_product_is_accurate_at_both_ends_of_the_range(place, left, right):
    draw = np.random.default_rng(0).uniform
    x, w = np.float32(draw(1, 2, (37, 19)) * left), np.float32(np.diag(draw(1, 1.5, 19)) * right)
    multiply = tw.jit(np.matmul, device="cuda")
    np.testing.assert_allclose(multiply(x, w), np.float64(x) @ w, rtol=1e-6)
    assert "bf16" in multiply.report(x, w).kernels[0].source("asm")


def test_a_scatter_keeps_its_order_if_torch_is_told_to_be_deterministic(place, request):
    def summed(x, at):
        total = np.zeros(3, np.float32)
        np.add.at(total, at, x)
        return total

    arrays = *floats((19,)), np.arange(19) % 3
    assert "atomic" in checked(summed, *arrays)[-1].source("triton")
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    assert "atomic" not in checked(summed, *arrays, tolerance=0)[-1].source("triton")


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [40, 700, 9000])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_float32_product_is_as_close_as_one_summed_by_fma(depth, draw):
    x, w = draw(1500, depth, device="cuda"), draw(depth, 1100, device="cuda")
    wanted = x.double() @ w.double()
    usual, exact = (tw.jit(np.matmul, device="cuda", exact=flag)(x, w) for flag in (False, True))
    assert (usual - wanted).norm() <= max((exact - wanted).norm(), 2**-22 * wanted.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(3, 1001, 77), (130, 77, 1101), (1001, 264, 376), (1001, 50, 1003), (4001, 2056, 1000)],
)
def test_products_at_sizes_that_take_each_tile(dtype, rows, depth, columns):
    shapes = (rows, depth), (depth, columns), (columns, depth)
    x, w, u = (torch.randint(-2, 3, shape, device="cuda").to(dtype) for shape in shapes)
    first, second = ((x.double() @ y.double()).to(dtype) for y in (w, u.T))
    assert torch.equal(tw.jit(np.matmul, device="cuda")(x, w), first)
    difference = tw.jit(lambda x, w, u: x @ w - x @ u.T, device="cuda")(x, w, u)
    assert torch.equal(difference, first - second)


def test_tf32_only_on_request(place, request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    [kernel] = checked(lambda x, w: x @ w, *floats((70, 90), (90, 50)), tolerance=3e-3)
    assert "tf32" in kernel.source("asm")


def test_a_wide_deep_product_is_kept_apart_from_its_norm(place):
    compiled = tw.jit(lambda x, w: tw.nn.layer_norm(x @ w), device="cuda")
    arrays = floats((9, 300), (300, 270))
    assert compiled.verify(*arrays)
    [boundary] = compiled.report(*arrays).boundaries
    assert "registers" in boundary.reason


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)]
)
@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_attention_is_one_pass_whatever_is_masked(place, dtype, tolerance, zero_masked_rows):
    arrays = floats((2, 37, 24), (2, 201, 24), (2, 201, 40), dtype=DType(dtype).numpy)
    visible = np.random.default_rng(0).random((37, 201)) < 0.7
    visible[3], visible[5, :140], visible[7, 60:] = False, False, False

    def attend(q, k, v, visible):
        return tw.nn.attention(q, k, v, visible, zero_masked_rows=zero_masked_rows)

    [kernel] = checked(attend, *arrays, visible, tolerance=tolerance)
    assert kernel.source("triton").count("for ") == 1
    assert "mma" in kernel.source("asm")


@pytest.mark.parametrize("offset", [0, -70, 200])
def test_causal_attention_stops_at_the_last_key_in_sight(place, offset):
    def attend(q, k, v):
        return tw.nn.attention(q, k, v, causal=True, causal_offset=offset, zero_masked_rows=True)

    q, k, v = floats((150, 9), (1100, 9), (1100, 5))
    checked(attend, q, k, v)
    wanted = attend(q, k, v)
    v[600:] = np.nan  # The formula would spread these, so they show that no such block is read.
    np.testing.assert_allclose(tw.jit(attend, device="cuda")(q, k, v), wanted, atol=1e-5)


def test_attention_that_also_gives_its_weights_and_one_that_is_exact(place):
    def attend(q, k, v):
        weights = softmax(q @ k.T * 0.3)
        return weights @ v, weights

    arrays = floats((70, 9), (150, 9), (150, 5))
    checked(attend, *arrays)
    [kernel] = checked(lambda q, k, v: attend(q, k, v)[0], *arrays, exact=True)
    assert "quick_exp2" not in kernel.source("triton")


def test_attention_as_torch_exports_it_is_one_pass(place):
    def attend(q, k, v, bias):
        weights = softmax(q @ k.T + bias)
        return np.where(np.isnan(weights), 0, weights) @ v

    *arrays, bias = floats((20, 9), (150, 9), (150, 5), (20, 150))
    bias[2], bias[4, 100], bias[6, 3], bias[8, :90] = -np.inf, np.nan, np.inf, -np.inf
    [kernel] = checked(attend, *arrays, bias)
    assert kernel.source("triton").count("for ") == 1


def test_a_shift_that_is_the_peak_of_something_else_is_not_streamed(place):
    def lookalike(q, k, v):
        scores = q @ k.T
        powers = np.exp(scores - (scores * 0.5).max(-1, keepdims=True))
        return powers / (powers * powers).sum(-1, keepdims=True) @ v

    checked(lookalike, *floats((70, 9), (150, 9), (150, 5)))


def test_a_small_cnn(place):
    def network(x, first, depthwise, grouped, last):
        x = tw.nn.max_pool(tw.nn.relu(tw.nn.conv(x, first, strides=2, pads=1)), (2, 2))
        x = tw.nn.conv(x, depthwise, pads=1, groups=40)
        x = tw.nn.relu(tw.nn.conv(x, grouped, pads=2, dilations=2) * 0.1 + x)
        return tw.nn.global_average_pool(x).reshape(len(x), -1) @ last

    checked(network, *floats((2, 3, 21, 26), (40, 3, 3, 3), (40, 1, 3, 3), (40, 40, 3, 3), (40, 7)))


def test_a_small_transformer_at_sizes_that_change(place):
    table, qkv, out, up, down = floats((50, 48), (3, 48, 48), (48, 48), (48, 80), (80, 48))

    def encoder(ids):
        x = table[ids]
        q, k, v = ((x @ w / 7).reshape(*ids.shape, 3, 16).swapaxes(1, 2) for w in qkv)
        mixed = tw.nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = tw.nn.layer_norm(x + mixed @ out / 7)
        return tw.nn.layer_norm(x + tw.nn.gelu(x @ up / 7) @ down / 9)

    compiled = tw.jit(encoder, device="cuda")
    for shape in (2, 9), (3, 21), (3, 23):
        ids = np.random.default_rng(0).integers(0, 50, shape)
        np.testing.assert_allclose(compiled(ids), encoder(ids), rtol=1e-4, atol=1e-4)
    assert len(compiled.compilations) == 2


LOOKUPS = {
    "argmax": lambda x, w, table: table[x.argmax(-1)],
    "count": lambda x, w, table: table[(x > 0).sum(-1)],
    "argmax of a product": lambda x, w, table: table[(x @ w).argmax(-1)],
    "product": lambda x, w, table: table[:, 0][(x > 0).astype(np.int32) @ (w > 0).astype(np.int32)],
}


@pytest.mark.parametrize("depth, width", [(20, 60), (70, 37)])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_fold_as_an_index_reads_whole_rows(place, name, depth, width):
    checked(LOOKUPS[name], *floats((3, depth), (depth, width), (71, width)), tolerance=0)
