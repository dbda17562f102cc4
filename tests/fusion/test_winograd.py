import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.runtime.guards import guard_pages
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, maps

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
