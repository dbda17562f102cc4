import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.frontends.signature import Spec
from tests.frontends.onnx.text import parse

MASKED = np.ma.array(np.float32([1, 2, 3]), mask=[0, 1, 0])


def converted(value, dtype):
    return Spec("x", np.dtype(dtype), None).convert(value)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (MASKED, np.float32),
        ([MASKED, MASKED], np.float32),
        ([[1.0, np.ma.masked]], np.float64),
        ([1j], np.float32),
        ([1 + 0j], np.int64),
        (2j, np.float32),
        ([np.timedelta64(3, "s")], np.int64),
        ([0.5, 1e39], np.float32),
        (70000.0, np.float16),
        (2049, np.float16),
        ([257], ml_dtypes.bfloat16),
        ([0.5, 2**24 + 1], np.float32),
        ([0.5, 2**53 + 1], np.float64),
        ([np.array([2**53 + 1])], np.float64),
        ([-1], np.uint64),
        ([2**63], np.int64),
        (2.0**63, np.int64),
        ([1, 300], np.uint8),
        ([np.nan], np.int32),
        ([0, 2], np.bool_),
    ],
)
def test_what_conversion_would_change_is_refused(value, dtype):
    with pytest.raises(tw.InputError, match="'x'"):
        converted(value, dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([0.1, 1e30, -np.inf, np.nan, 2**24, True], np.float32),
        ([[0.1, 1000.1, 512]], ml_dtypes.bfloat16),
        ([np.array([0.1, 999.9])], np.float32),
        ([1e300, 7], np.float64),
        ([1.0, 2**53 + 1], np.int64),
        ([2**64 - 1, 1], np.uint64),
        (3.0, np.int8),
        (1000, np.float16),
        ((0, 1), np.bool_),
        ([[], []], np.int32),
    ],
)
def test_floats_are_rounded_and_the_rest_is_exact(value, dtype):
    found, wanted = converted(value, dtype), np.array(value, dtype)
    assert (found.dtype, found.shape, found.tobytes()) == (dtype, wanted.shape, wanted.tobytes())


def test_names_reach_no_terminal_unescaped():
    proto = parse("(float[n] x, float[n] z) => (y) { y = Add(x, z) }")
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "\x1b[31m\x9bn\r"
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = "\x1bx"
    model = tw.compile(proto)
    report = model.report()
    shown = [repr(model), *map(str, model.inputs), str(report), report.to_json(), report.to_html()]
    shown += [report.kernels[0].source(form) for form in ("loops", "llvm", "asm")]
    for wrong in (1.0, [[1.0]], [1.0, 2.0, 3.0]):
        with pytest.raises(tw.InputError) as caught:
            model(wrong, [1.0, 2.0])
        shown.append(str(caught.value))
    assert r"\x1b[31m\x9bn\r" in shown[0]
    assert not set("".join(shown)) & set("\x1b\x9b\r")
