"""Models written in ONNX's text format, and their comparison with ONNX Runtime."""

import numpy as np
from onnx import numpy_helper, parser

import tensorweld as tw
from tests.frontends.onnx.peer import run_peer


def parse(text, opset=21, others="", **weights):
    """`text` starts at the graph's inputs. `others` adds to the opsets."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{others}]> g {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape):
    return np.random.default_rng([3, *shape]).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def assert_like_peer(proto, *calls):
    """Compile once, compare on each dict of feeds, and give the model."""
    model = tw.compile(proto)
    for feeds in calls:
        feeds = {name: np.asarray(value) for name, value in feeds.items()}
        for got, wanted in zip(model.run(feeds).values(), run_peer(proto, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6, strict=True)
    return model


def host_steps(model):
    return sum(kernel.on_host for kernel in model.report().kernels)
