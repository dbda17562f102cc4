"""The stand-ins for ONNX Runtime's session and ONNX's back end."""

import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tensorweld as tw
import tensorweld.onnx as ours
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
    found, wanted = (session.run(["y"], FEEDS | {"x": normal(1, 3)}) for session in sessions)
    np.testing.assert_array_equal(found, wanted, strict=True)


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


def both(proto, prepare=lambda ort, options: None):
    for ort in (ours, onnxruntime):
        prepare(ort, options := ort.SessionOptions())
        yield ort.InferenceSession(
            proto if isinstance(proto, Path) else proto.SerializeToString(), options
        )


def shapes(session):
    return [x.shape for x in session.get_inputs() + session.get_outputs()]


def test_only_sizes_that_the_file_names_have_names():
    proto = parse(
        """(float[n, ?] x) => (float[?, ?] same, float[?, ?] twice, float[double, ?] named) {
            same = Neg(x)  twice = Concat<axis=0>(x, x)  named = Neg(twice) }"""
    )
    found, wanted = map(shapes, both(proto))
    assert found == wanted == [["n", None], ["n", None], [None, None], ["double", None]]


def test_a_scalar_takes_any_shape_as_it_does_in_onnx_runtime():
    proto = parse("(float rate) => (float y) { y = Neg(rate) }")
    found, wanted = (x.run(None, {"rate": normal(1)}) for x in both(proto))
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_free_dimensions_are_fixed_by_name_and_by_denotation(tmp_path):
    def prepare(ort, options):
        options.add_free_dimension_override_by_name("n", 5)
        options.add_free_dimension_override_by_denotation("data_feature", 3)

    proto = parse("(float[n, m] x) => (float[?, m] y) { y = Neg(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    onnx.save(proto, path := tmp_path / "model.onnx")
    assert shapes(InferenceSession(path))[0] == ["n", "m"]  # Its plan is now in the cache.
    session, peer = both(path, prepare)
    assert shapes(session) == shapes(peer) == [[5, 3], [5, 3]]
    np.testing.assert_array_equal(session.run(None, {"x": normal(5, 3)})[0], -normal(5, 3))
    with pytest.raises(ours.capi._pybind_state.InvalidArgument, match=r"takes \(5, 3\)"):
        session.run(None, {"x": normal(7, 3)})


@pytest.mark.parametrize("way", ["shared", "external", "file", "folder"])
def test_weights_that_the_options_give_are_the_ones_used(tmp_path, way):
    proto = parse("(float[n, 300] x) => (float[n, 300] y) { y = Add(x, w) }", w=normal(300))
    path, weights, options = tmp_path / "model.onnx", normal(300) * 7, SessionOptions()
    onnx.save(proto, path, save_as_external_data=True, location="data")
    InferenceSession(path)
    value, source = ours.OrtValue.ortvalue_from_numpy(weights), path
    if way == "shared":
        options.add_initializer("w", value)
    elif way == "external":
        (tmp_path / "data").unlink()
        options.add_external_initializers(["w"], [value])
    elif way == "file":
        options.add_external_initializers_from_files_in_memory(["data"], [weights], [1200])
    else:
        (tmp_path / "other").mkdir()
        weights.tofile(tmp_path / "other" / "data")
        key, source = "session.model_external_initializers_file_folder_path", path.read_bytes()
        options.add_session_config_entry(key, str(tmp_path / "other"))
    options.optimized_model_filepath = str(copy := tmp_path / "copy.onnx")
    for session in (InferenceSession(source, options), onnxruntime.InferenceSession(copy)):
        [y] = session.run(None, {"x": normal(3, 300)})
        np.testing.assert_array_equal(y, normal(3, 300) + weights)


def test_options_that_would_change_a_result_are_refused():
    options = SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(tw.UnsupportedError, match="denormal"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(tw.UnsupportedError, match="custom operators"):
        options.register_custom_ops_library("operators.so")


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    return options


FAULTS = {
    "no file": lambda ort, s: ort.InferenceSession("no such.onnx"),
    "junk": lambda ort, s: ort.InferenceSession(b"junk" * 3),
    "number": lambda ort, s: ort.InferenceSession(3),
    "operator": lambda ort, s: ort.InferenceSession(
        parse("(float[n] x) => (float[n] y) { y = Frob(x) }").SerializeToString()
    ),
    "missing input": lambda ort, s: s.run(None, {"x": FEEDS["x"]}),
    "unknown input": lambda ort, s: s.run(None, FEEDS | {"w": FEEDS["x"]}),
    "unknown output": lambda ort, s: s.run(["w"], FEEDS),
    "dtype": lambda ort, s: s.run(None, FEEDS | {"x": np.ones((5, 3))}),
    "size": lambda ort, s: s.run(None, FEEDS | {"z": normal(5, 4)}),
    "broadcast": lambda ort, s: s.run(None, FEEDS | {"x": normal(5, 2)}),
    "terminate": lambda ort, s: s.run(None, FEEDS, terminated(ort)),
    "entry": lambda ort, s: ort.RunOptions().get_run_config_entry("none"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_client_catches_what_it_would_from_onnx_runtime(sessions, fault):
    with pytest.raises(Exception) as theirs:
        FAULTS[fault](onnxruntime, sessions[1])
    caught = getattr(ours.capi.onnxruntime_pybind11_state, theirs.typename, theirs.type)
    with pytest.raises(caught) as raised:
        FAULTS[fault](ours, sessions[0])
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), tw.TensorweldError)


def test_run_async_calls_back_with_results_or_with_the_error(sessions):
    answers = queue.Queue()
    sessions[0].run_async(["y"], FEEDS, lambda *answer: answers.put(answer), "mine")
    [y], data, error = answers.get(timeout=60)
    np.testing.assert_array_equal(y, FEEDS["x"] - FEEDS["z"])
    assert (data, error) == ("mine", "")
    sessions[0].run_async(None, FEEDS | {"z": normal(5)}, lambda *answer: answers.put(answer), 7)
    results, data, error = answers.get(timeout=60)
    assert (results, data) == ([], 7) and "'z' has shape (5,)" in error
    assert len(pickle.loads(pickle.dumps(sessions[0])).run(None, FEEDS)) == 2


def test_a_profile_has_each_run_and_its_kernels(tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = InferenceSession(PROTO, options)
    for _ in range(2):
        session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 2
    nodes = [node for event in events if event["cat"] == "Node" for node in event["args"]["nodes"]]
    assert sorted(nodes) == ["Cast->wide"] * 2 + ["Sub->y"] * 2
    assert session.end_profiling() == ""


def test_a_seed_makes_random_operators_repeatable(monkeypatch):
    monkeypatch.setattr("tensorweld.ops.random._seeds", None)
    session = InferenceSession(parse("() => (float[7] y) { y = RandomUniform<shape=[7]>() }"))
    draws = []
    for _ in range(2):
        ours.set_seed(5)
        draws.append([session.run(None, {})[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]
