"""Convolution and pooling in random configurations, against torch and finite differences."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, pooling
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.autodiff.differences import backward_graph
from tests.ops.spatial import assert_close, ints, run, seeds


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    groups, inputs, outputs = [(1, 5, 19), (3, 2, 5), (7, 1, 1), (3, 1, 2), (1, 3, 1)][seed % 5]
    kernel, dilations = ints(rng, 1, 4, rank), ints(rng, 1, 1 + seed % 2, rank)
    strides, pads = ints(rng, 1, 3, rank), ints(rng, 0, 2, rank)
    sizes = [(k - 1) * d + int(rng.integers(1, 7)) for k, d in zip(kernel, dilations, strict=True)]
    x = rng.standard_normal((2, groups * inputs, *sizes), np.float32)
    weight = rng.standard_normal((groups * outputs, inputs, *kernel), np.float32)
    return rng, x, weight, (strides, pads, dilations, groups)


@pytest.mark.parametrize("seed", seeds(5, 30))
def test_a_convolution_and_its_gradients_match_torch(seed):
    rng, x, weight, options = random_convolution(seed)
    strides, pads, dilations, groups = options
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight)]
    y = getattr(F, f"conv{x.ndim - 2}d")(*leaves, None, strides, pads, dilations, groups)
    grad = rng.standard_normal(y.shape, np.float32)

    def everything(x, weight, grad):
        return (
            conv.conv(x, weight, None, *options),
            conv.conv_input_gradient(grad, weight, x.shape[2:], *options),
            conv.conv_weight_gradient(grad, x, weight.shape[2:], *options),
        )

    results = run(everything, x, weight, grad, symbolic=[0, 2] if seed % 4 == 3 else [])
    assert_close(results, [y, *torch.autograd.grad(y, leaves, torch.tensor(grad))])


@pytest.mark.parametrize("seed", seeds(3, 20))
def test_a_transposed_convolution_matches_torch(seed):
    rng, x, weight, (strides, pads, dilations, groups) = random_convolution(seed + 100)
    x = rng.standard_normal((2, len(weight), *(size + 4 for size in x.shape[2:])), np.float32)
    bias = rng.standard_normal(weight.shape[1] * groups, np.float32)
    extra = [int(rng.integers(stride)) for stride in strides]
    expected = getattr(F, f"conv_transpose{x.ndim - 2}d")(
        *map(torch.tensor, (x, weight, bias)), strides, pads, extra, groups, dilations
    )
    options = strides, pads, dilations, groups, extra
    results = run(
        lambda x, w, b: [conv.conv_transpose(x, v, b, *options) for v in (w, constant(weight))],
        *(x, weight, bias),
        symbolic=[0, 2] if seed % 2 else [],
    )
    assert_close(results, [expected] * 2)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("stride, dilation, groups", [(1, 1, 1), (2, 1, 4), (3, 2, 2)])
def test_a_transposed_convolution_multiplies_no_padding(stride, dilation, groups, is_constant):
    rng = np.random.default_rng(stride)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(2, 4, 5, 6), (4, 3, 3, 4)])
    weight[0, 0, 0, 0], weight[1, 1, 2, 3], weight[3, 2, 1, 0] = np.inf, np.nan, -np.inf
    expected = F.conv_transpose2d(
        *map(torch.tensor, (x, weight)), None, stride, 1, stride - 1, groups, dilation
    )

    def transposed(x, given):
        chosen = constant(weight / 2) * 2 if is_constant else given
        return conv.conv_transpose(x, chosen, None, stride, 1, dilation, groups, stride - 1)

    assert_close(run(transposed, x, weight), [expected])


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_an_integer_convolution_is_exact(groups):
    rng = np.random.default_rng(groups)
    x = rng.integers(-255, 256, (2, 6, 9, 7), np.int16)
    weight = rng.integers(-255, 256, (18, 6 // groups, 3, 2), np.int16)
    [result] = run(lambda x, w: conv.conv(x, w, None, 1, 1, 1, groups, DType.INT32), x, weight)
    expected = F.conv2d(*(torch.tensor(a).double() for a in (x, weight)), None, 1, 1, 1, groups)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("seed", seeds(3, 18))
def test_pooling_matches_torch(seed):
    rng = np.random.default_rng(seed)
    rank, ceil, padding_counts = seed % 3 + 1, bool(seed % 2), seed % 4 < 2
    kernel, strides = ints(rng, 1, 4, rank), ints(rng, 1, 3, rank)
    pads = [int(rng.integers(k // 2 + 1)) for k in kernel]
    dilations, counts = ints(rng, 1, 2, rank), ints(rng, 1, 5, rank)
    x = rng.standard_normal((2, 3, *ints(rng, 7, 10, rank)), np.float32)
    leaf = torch.tensor(x, requires_grad=True)

    def peer(name):
        return getattr(F, f"{name}{rank}d")

    best, places = peer("max_pool")(leaf, kernel, strides, pads, dilations, ceil, True)
    expected = [
        *(best, best, places, *torch.autograd.grad(best, leaf, best)),
        peer("avg_pool")(leaf, kernel, strides, pads, ceil, padding_counts),
        peer("adaptive_avg_pool")(leaf, counts),
        *peer("adaptive_max_pool")(leaf, counts, True),
    ]

    def everything(x):
        options = kernel, strides, pads, dilations, ceil
        best, places = pooling.max_pool_with_indices(x, *options)
        return (
            *(pooling.max_pool(x, *options), best, places),
            pooling.max_pool_gradient(best, places, x.shape[2:], *options),
            pooling.average_pool(x, kernel, strides, pads, 1, ceil, padding_counts),
            pooling.adaptive_average_pool(x, counts),
            *pooling.adaptive_max_pool(x, counts),
        )

    assert_close(run(everything, x, symbolic=[0, 2] if seed % 5 == 1 else []), expected)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((4, 2, 3, 3), {}, "has 3 channels, but the weight .* takes 2"),
        ((4, 3, 9, 3), {}, r"the kernel \(9, 3\) must fit the padded input \(8, 7\)"),
        ((4, 3, 0, 3), {}, "must be 1 or more"),
        ((4, 3, 3, 3), {"strides": (1, 0)}, "must be 1 or more"),
        ((4, 3, 3, 3), {"strides": 1.5}, "in integers, not as 1.5"),
        ((4, 3, 3, 3), {"pads": "same"}, "in integers, not as 'same'"),
        ((4, 3, 3, 3), {"bias": placeholder("bias", np.float32, [5])}, "each of 4 channels"),
        ((4, 1, 3, 3), {"groups": 3}, "cannot be divided into 3 groups"),
        ((4, 3, 3), {}, "as many axes"),
    ],
)
def test_an_impossible_convolution_is_refused(weight, options, message):
    x = placeholder("x", np.float32, (1, 3, 8, 7))
    with pytest.raises(ModelError, match=message):
        conv.conv(x, placeholder("weight", np.float32, weight), **options)


def assert_gradients_match_differences(function, *arrays):
    """The change along a random direction, by autodiff and by central differences, in float64."""
    rng = np.random.default_rng(0)
    arrays = [array.astype(np.float64) for array in arrays]
    inputs = [placeholder(f"x{n}", array.dtype, array.shape) for n, array in enumerate(arrays)]
    forward = Graph(inputs, [function(*inputs)])
    cotangent = rng.standard_normal(forward.outputs[0].shape)
    backward = compile_graph(backward_graph(forward, range(len(inputs))), Options())
    for position, grad in enumerate(backward.run([*arrays, cotangent])[1:]):
        step = 1e-6 * rng.standard_normal(grad.shape)
        above, below = (
            interpret(
                forward, [a + sign * step if n == position else a for n, a in enumerate(arrays)]
            )[0]
            for sign in (1, -1)
        )
        assert (grad * step).sum() == pytest.approx(((above - below) * cotangent).sum() / 2, 1e-5)


@pytest.mark.parametrize("seed", seeds(2, 10))
def test_gradients_of_convolutions_match_finite_differences(seed):
    _, x, weight, options = random_convolution(seed + 50)

    def there_and_back(x, weight):
        y = conv.conv(x, weight, None, *options)
        return conv.conv_transpose(y, weight, None, options[0], 0, *options[2:])

    assert_gradients_match_differences(there_and_back, x, weight)


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_gradients_of_pooling_match_finite_differences(seed):
    rng = np.random.default_rng(seed + 1)
    rank = (seed + 1) % 3 + 1
    options = ints(rng, 2, 3, rank), ints(rng, 1, 3, rank), 1, ints(rng, 1, 2, rank), seed % 2 == 0

    def pools(x):
        pooled = pooling.max_pool(x, *options) * pooling.average_pool(x, *options)
        return pooling.adaptive_average_pool(pooled + pooling.lp_pool(x, 3, *options), [2] * rank)

    assert_gradients_match_differences(pools, rng.standard_normal((2, 3, *ints(rng, 7, 11, rank))))


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_windows_inside_and_at_the_edge_of_a_wide_image_match_torch(seed):
    """Rows of several vectors, before and after a dense layer turns the layout channels-last."""
    rng = np.random.default_rng(seed)
    taps, stride, dilation = [(3, 1, 1), (3, 2, 1), (5, 1, 2)][seed % 3]
    shapes = (2, 3, 11, 83), (3, 1, taps, taps), (37, 3, taps, taps), (37, 1, taps, taps)
    arrays = [rng.standard_normal(shape, np.float32) / taps for shape in shapes]

    def layers(convolve, pool, x, first, dense, last):
        def depthwise(x, weight):
            return convolve(x, weight, None, stride, taps // 2, dilation, weight.shape[0])

        wide = convolve(x, dense, None, 1, taps // 2)
        pools = [pool(y, (taps, taps), stride, taps // 2) for y in (x, wide)]
        return [depthwise(x, first), depthwise(wide, last), *pools]

    ours = partial(layers, conv.conv, pooling.max_pool)
    results = run(ours, *arrays, symbolic=[0, 2, 3] if seed > 2 else [])
    assert_close(results, layers(F.conv2d, F.max_pool2d, *map(torch.tensor, arrays)))


def test_a_padded_convolution_of_a_single_term_matches_torch():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(2, 1, 5, 7), (3, 1, 1, 1)])
    expected = F.conv2d(torch.tensor(x), torch.tensor(weight), padding=2)
    assert_close(run(partial(conv.conv, pads=2), x, weight), [expected])
