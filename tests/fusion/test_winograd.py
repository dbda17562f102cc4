import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, maps
from tests.guards import guard_pages

rng = np.random.default_rng(0)


def layers(dtype, shape, weights, pads):
    x = y = placeholder("x", dtype, ("n", *shape[1:]))
    for weight in weights:
        bias = constant(np.linspace(-1, 1, len(weight), dtype=dtype)[:, None, None])
        y = maps.maximum(conv.conv(y, constant(weight.astype(dtype)), pads=pads) + bias, 0)
    return Graph([x], [y])


@pytest.mark.parametrize(
    "shape, outputs, pads",
    [((2, 67, 29, 31), [75], 1), ((1, 64, 30, 23), [72, 83], 0), ((3, 300, 6, 6), [310], 1)],
)
def test_it_is_used_and_stays_within_its_stated_error(shape, outputs, pads):
    channels = zip(outputs, [shape[1], *outputs], strict=False)
    weights = [rng.standard_normal((o, c, 3, 3), np.float32) / 20 for o, c in channels]
    x = rng.standard_normal(shape, np.float32)
    [wanted] = interpret(layers(np.float64, shape, weights, pads), [x.astype(np.float64)])
    for exact, bound in ((False, 1e-5), (True, 2e-6)):
        with guard_pages():
            model = tw.compile(layers(np.float32, shape, weights, pads), exact=exact)
        assert np.abs(model(x) - wanted).max() < bound * np.abs(wanted).max()
        kernels = [kernel.ops for kernel in model.report().kernels]
        whole = [ops for ops in kernels if ops.count("mix") == 4 and "maximum" in ops]
        assert len(whole) == (0 if exact else len(outputs))


def test_a_few_channels_do_not_repay_the_transforms():
    weights = [rng.standard_normal((16, 3, 3, 3), np.float32)]
    [kernel] = tw.compile(layers(np.float32, (1, 3, 64, 64), weights, 1)).report().kernels
    assert "conv" in kernel.ops


def weights_of(outputs, channels):
    return rng.standard_normal((outputs, channels, 3, 3), np.float32) / 20


def compiled(weight, pads=1, sizes=("h", "w"), **options):
    x = placeholder("x", "float32", ("n", weight.shape[1], *sizes))
    y = conv.conv(x, constant(weight), pads=pads)
    with guard_pages():
        return tw.compile(Graph([x], [y], typical={"h": 40, "w": 40}), **options)


def uses_winograd(model):
    return any("mix" in kernel.ops for kernel in model.report().kernels)


def assert_true_to_each_window(model, x, weight, pads=1):
    """Each output against a sum in float64, within a small part of its own terms."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (pads, pads), (pads, pads)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        wanted = np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)
        terms = np.einsum("nchwij,ocij->nohw", abs(windows), abs(weight), optimize=True)
    found, finite = model(x), np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    assert (abs(found[finite] - wanted[finite]) <= 2e-5 * terms[finite]).all()
    return found


@pytest.fixture(scope="module", params=[(67, 75, 1, ("h", "w")), (310, 300, 0, (8, 9))])
def layer(request):
    """Tiles of 4 over any image, and tiles of 2 over a small one."""
    outputs, channels, pads, sizes = request.param
    weight = weights_of(outputs, channels)
    weight[0, 0, 1, 1] = 0
    models = [compiled(weight, pads, sizes, threads=threads) for threads in (1, 3)]
    assert uses_winograd(models[0])
    return models, weight, pads, (2, channels, *((13, 18) if pads else sizes))


@pytest.mark.parametrize("value", [-300, -9999, 1e9, -3.4e38, np.inf, np.nan, 0, 1e-30])
def test_an_odd_value_reaches_only_the_windows_that_hold_it(layer, value):
    (model, threaded), weight, pads, shape = layer
    pixels = [np.s_[0, 0, 4, 5], np.s_[1, 7, -1, -1], np.s_[0, 2, ::3, ::4]]
    regions = [np.s_[1, 3, :, 4:], np.s_[0, :, 0, 3], np.s_[:, :, 2:7, 1:6], np.s_[1]]
    for region in pixels + regions * (value != -3.4e38):  # A sum of many would overflow.
        x = rng.standard_normal(shape, np.float32)
        x[region] = value
        found = assert_true_to_each_window(model, x, weight, pads)
        np.testing.assert_array_equal(threaded(x), found)


def test_values_that_would_overflow_only_in_the_transforms(layer):
    (model, _), weight, pads, shape = layer
    x = rng.choice(np.float32([-1e37, 1e37]), shape)
    assert np.isfinite(assert_true_to_each_window(model, x, weight, pads)).all()


def test_ordinary_inputs_are_not_computed_directly(layer):
    (model, _), weight, pads, shape = layer
    direct = compiled(weight, pads, exact=True)
    x = np.maximum(rng.standard_normal(shape, np.float32) - 0.5, 0)
    x[0, 0, 0, 0] = 1e9
    same = (model(x) == direct(x)).all(axis=1)
    assert same[0, :2, :2].all()
    assert not same[0, 4:].any() and not same[0, :, 4:].any() and not same[1].any()


def test_a_large_channel_with_small_weights_hides_no_outlier():
    weight, x = weights_of(67, 75), rng.standard_normal((1, 75, 11, 14), np.float32)
    weight[:, 3] *= 1e-12
    weight[:, 4] = weight[5] = 0
    x[:, 3:5] *= 1e12
    x[0, 9, 5, 6] = 1e7
    x[0, 4, 10, 13] = 3e38
    model = compiled(weight)
    assert uses_winograd(model)
    assert_true_to_each_window(model, x, weight)


@pytest.mark.parametrize(
    "ignored, is_used", [(np.s_[:30, :9], True), (~np.eye(67, 75, dtype=bool), False)]
)
def test_a_large_channel_hides_no_outlier_from_outputs_that_ignore_it(ignored, is_used):
    weight, x = weights_of(67, 75), rng.standard_normal((1, 75, 11, 14), np.float32)
    weight[ignored] = 0
    x[:, :9] *= 1e7
    x[0, 20, 5, 6] = 1e7
    model = compiled(weight)
    assert uses_winograd(model) == is_used
    assert_true_to_each_window(model, x, weight)
