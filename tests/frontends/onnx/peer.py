"""One-node models, compared with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

import tensorweld as tw


@dataclass
class Fixed:
    """An operand that is an initialiser, not an input."""

    array: np.ndarray


@dataclass
class Sized:
    """An input whose leading sizes have names. None leaves a size literal."""

    array: np.ndarray
    names: tuple


class Draws:
    """Irregular arrays, which are the same at each run of a test."""

    def __init__(self):
        self.random = np.random.default_rng(5)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def scales(self, *shape):
        return self.random.uniform(0.004, 0.02, shape).astype(np.float32)

    def whole(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def one_node(op_type, operands, outputs=1, opset=21, **attributes):
    """The model and its feeds. `outputs` is a count, or the positions that are wanted."""
    domain, _, op_type = op_type.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{n}" if n in wanted else "" for n in range(max(wanted) + 1)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in results if name]
    graph, feeds = helper.make_graph([node], "one", [], declared), {}
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, Fixed):
            graph.initializer.append(numpy_helper.from_array(np.asarray(x.array), name))
        elif x is not None:
            array, sizes = (x.array, x.names) if isinstance(x, Sized) else (np.asarray(x), ())
            shape = [dict(enumerate(sizes)).get(n) or size for n, size in enumerate(array.shape)]
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
            feeds[name] = array
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run_peer(model, feeds):
    import onnxruntime  # The emulated platforms do without it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_like_peer(op_type, operands, outputs=1, *, atol=2e-5, **options):
    model, feeds = one_node(op_type, operands, outputs, **options)
    results = tw.compile(model).run(feeds).values()
    for got, wanted in zip(results, run_peer(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=atol, strict=True)
