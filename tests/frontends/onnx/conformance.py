"""ONNX's own operator tests, and what becomes of each."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

import tensorweld as tw
from tensorweld.frontends.onnx.weights import own_dtype
from tensorweld.onnx import backend

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"}
RANDOM |= {"RandomUniform", "RandomUniformLike"}


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _is_ours(kind):
    if (inner := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return _is_ours(getattr(kind, inner).elem_type)
    code = kind.tensor_type.elem_type
    return own_dtype(code) or code == onnx.TensorProto.STRING


def _is_in_scope(case):
    """Of ONNX's own two domains, on our dtypes, and not random."""
    graph = case.model.graph
    dense = all(_is_ours(x.type) for x in [*graph.input, *graph.output])
    plain = all(
        node.domain in ("", "ai.onnx.ml") and node.op_type not in RANDOM for node in _nodes(graph)
    )
    drops_at_random = "training_dropout" in case.name and "zero_ratio" not in case.name
    return dense and plain and not drops_at_random


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if _is_in_scope(case)]


def _array(value):
    if value is None or isinstance(value, list):
        return value and list(map(_array, value))
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _assert_matches(found, wanted, case):
    if wanted is None or isinstance(wanted, list):
        assert type(found) is type(wanted)
        for pair in zip(found or (), wanted or (), strict=True):
            _assert_matches(*pair, case)
        return
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "biuO":
        np.testing.assert_array_equal(found, wanted)
    else:  # ONNX's own runner allows bfloat16 two steps of its precision.
        rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(
            found.astype(np.float64), wanted.astype(np.float64), rtol, case.atol
        )


def outcome(case):
    """ "native", "host" or "refused". A wrong answer fails an assertion."""
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            results = prepared.run([_array(value) for value in inputs])
            for found, wanted in zip(results, outputs, strict=True):
                _assert_matches(found, _array(wanted), case)
    except tw.UnsupportedError:
        return "refused"
    return "host" if any(kernel.on_host for kernel in prepared.model.report().kernels) else "native"
