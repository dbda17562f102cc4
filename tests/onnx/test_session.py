"""The stand-ins for ONNX Runtime's session and ONNX's back end."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import tensorweld as tw
from tensorweld.onnx import InferenceSession, SessionOptions, backend
from tests.frontends.onnx.text import normal, parse

PROTO = parse(
    """(float[n, ?] x, float[n, 3] z) => (float[n, 3] y, double[n, 3] wide) {
        y = Sub(x, z)  wide = Cast<to=11>(z) }"""
)
PROTO.producer_name, PROTO.model_version, PROTO.doc_string = "a test", 4, "Subtracts."
helper.set_model_props(PROTO, {"language": "en"})
FEEDS = {"x": normal(5, 3), "z": normal(5, 3) * 3}


@pytest.fixture(scope="module")
def sessions():
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    data, providers = PROTO.SerializeToString(), ["CPUExecutionProvider"]
    return InferenceSession(data, options, providers), onnxruntime.InferenceSession(data)


@pytest.mark.parametrize("names", [None, [], ["wide"], ["wide", "y"]])
def test_run_gives_the_named_outputs_in_order(sessions, names):
    for found, wanted in zip(*(session.run(names, FEEDS) for session in sessions), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_sizes_of_one_name_broadcast_as_they_do_in_onnx_runtime(sessions):
    ours, theirs = (session.run(["y"], FEEDS | {"x": normal(1, 3)}) for session in sessions)
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_model_is_described_as_onnx_runtime_describes_it(sessions):
    def description(session):
        values = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
        meta = session.get_modelmeta()
        fields = ("producer_name", "graph_name", "description", "version", "custom_metadata_map")
        return values, [getattr(meta, field) for field in fields], session.get_providers()

    assert description(sessions[0]) == description(sessions[1])


def test_an_unknown_output_is_refused(sessions):
    with pytest.raises(tw.InputError, match="no output 'w'"):
        sessions[0].run(["w"], FEEDS)


def test_another_provider_is_passed_over_with_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = InferenceSession(PROTO, providers=[("CUDAExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_the_back_end_runs_models_and_nodes():
    x, z = FEEDS.values()
    outputs = backend.prepare(PROTO, "CPU", rtol=0.1).run([x, z])
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    for found in (outputs[0], outputs["y"], backend.run_node(node, [x, z])[0]):
        np.testing.assert_array_equal(found, x - z)
    assert backend.supports_device("CPU")
    with pytest.raises(tw.UnsupportedError, match="CUDA"):
        backend.prepare(PROTO, "CUDA")
