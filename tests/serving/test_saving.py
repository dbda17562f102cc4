import contextlib
import io
import pickle
import re
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld.formats import container, plan_format
from tensorweld.formats.graph_format import Decoder, Encoder, primitive_named
from tensorweld.frontends.onnx.loader import load_model
from tensorweld.frontends.onnx.portable import SourceDecoder, SourceEncoder
from tensorweld.frontends.onnx.program import OnnxProgram
from tensorweld.ir.node import PRIMITIVES
from tensorweld.onnx import InferenceSession
from tensorweld.options import Options
from tensorweld.pipeline import restore
from tests.frontends.onnx import conformance
from tests.serving.models import (
    CASES,
    CONV,
    ROOT,
    dense_in_numpy,
    proto,
    rows,
    run_script,
)
from tests.serving.mutation import rewritten, saved_bytes


@pytest.fixture
def saved(tmp_path):
    tw.compile(proto()).save(path := tmp_path / "model.tw")
    return path


def bits(results):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in results.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_way_back_gives_the_same_bits(case, tmp_path):
    text, feeds = CASES[case]
    model, path = tw.compile(proto(text)), tmp_path / "model.tw"
    model.save(path)
    tw.load(path, trust=True).save(again := tmp_path / "again.tw")
    copies = [tw.load(path), tw.load(path), tw.load(again, trust=True)]
    for copy in [*copies, pickle.loads(pickle.dumps(model))]:
        assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
        assert bits(copy.run(feeds)) == bits(model.run(feeds))
        assert len(copy.report().kernels) == len(model.report().kernels)
        assert copy.verify(feeds).ok


def test_native_code_is_linked_only_with_trust_and_on_the_same_build(saved, monkeypatch):
    linked = []
    monkeypatch.setattr(
        "tensorweld.model.saved.restore", lambda *a: linked.append(1) or restore(*a)
    )
    monkeypatch.setenv("TENSORWELD_CACHE_MB", "0")
    models = [tw.load(saved)]
    assert not linked
    models.append(tw.load(saved, trust=True))
    pickled = pickle.dumps(models[0])
    monkeypatch.setattr(plan_format, "_build", lambda backend: "another processor")
    models += [tw.load(saved, trust=True), pickle.loads(pickled)]
    assert len(linked) == 1
    for model in models:
        np.testing.assert_allclose(model(rows(4)), dense_in_numpy(rows(4)), rtol=1e-5)


def test_a_file_of_version_1_still_loads():
    model = tw.load(Path(__file__).with_name("version1.tw"))
    ids = np.array([[1, 0, 4], [0, 2, 2]])
    table = np.arange(35, dtype=np.float32).reshape(5, 7) / 8
    y, where = model(ids)
    np.testing.assert_array_equal(y, table[ids][..., 1:3].sum(1))
    np.testing.assert_array_equal(where, np.nonzero(ids))


def test_the_format_documents_every_primitive():
    with pytest.raises(tw.UnsupportedError, match="Upgrade"):
        primitive_named("from a later version")
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/format.md").read_text()))
    assert set(PRIMITIVES) - documented == set()


def test_a_change_to_any_byte_is_refused(saved):
    whole = saved.read_bytes()
    for position in [*range(16), *range(16, len(whole), 97), *range(len(whole) - 48, len(whole))]:
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(tw.TensorweldError, match=r"altered|not a file that|newer"):
            tw.load(saved, trust=position % 2 == 0)


@pytest.mark.parametrize("kept", [3, 12, 60, 900, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(tw.ModelError, match="truncated"):
        tw.load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    whole = saved.read_bytes()
    saved.write_bytes(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(tw.UnsupportedError, match=r"version 2 .* Upgrade"):
        tw.load(saved)


def test_the_wrong_kind_of_file_is_sent_to_the_right_function(saved, tmp_path):
    onnx.save(proto(), source := tmp_path / "model.onnx")
    with pytest.raises(tw.ModelError, match=r"tw\.compile"):
        tw.load(source)
    with pytest.raises(tw.ModelError, match=r"tw\.load"):
        tw.compile(saved)
    with pytest.raises(tw.ModelError, match="cannot be read"):
        tw.load(tmp_path / "absent.tw")


@pytest.mark.linux
def test_a_kill_during_a_save_leaves_the_old_file(saved):
    before = saved.read_bytes()
    script = """
        from tensorweld.formats.container import Writer
        model = tw.load(sys.argv[1], trust=True)
        Writer.finish = lambda self: os.kill(os.getpid(), 9)
        model.save(sys.argv[1])
    """
    assert run_script(script, saved).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_the_results_of_users_passes_and_ops_are_saved(tmp_path):
    @tw.custom_op
    def cube(x):
        return x * x * x

    class Negate:
        name = "negate"

        def run(self, graph):
            return tw.Graph(graph.inputs, [-graph.outputs[0]])

    x = rows(3).astype(ml_dtypes.bfloat16)
    model = tw.compile(tw.jit(lambda x: cube(x)).graph(x), passes=[Negate()])
    model.save(tmp_path / "model.tw")
    np.testing.assert_array_equal(tw.load(tmp_path / "model.tw")(x), -(x * x * x))


def test_a_session_pickles():
    session = pickle.loads(pickle.dumps(InferenceSession(proto().SerializeToString())))
    np.testing.assert_allclose(session.run(None, {"x": rows(2)})[0], dense_in_numpy(rows(2)), 1e-5)
    assert session.get_modelmeta().graph_name == "dense"


@pytest.mark.parametrize(
    "change", [{"kernel": [5, 99]}, {"groups": 2}, {"strides": [1, -2]}, {"before": [1]}]
)
def test_a_graph_that_would_leave_its_buffers_is_refused(change, tmp_path):
    def edit(documents):
        documents["graph"]["nodes"][0]["attributes"].update(change)

    (path := tmp_path / "model.tw").write_bytes(rewritten(saved_bytes(CONV), edit))
    with pytest.raises(tw.ModelError, match="does not hold a valid model"):
        tw.load(path)


@pytest.mark.slow
def test_the_graphs_of_onnx_s_operator_tests_read_back_as_they_were():
    count = 0
    for case in conformance.cases()[::5]:
        with contextlib.suppress(tw.UnsupportedError):
            source = load_model(case.model)
            graph = OnnxProgram(source, Options()).general_graph(measure_inputs=True)
            writer = container.Writer(file := io.BytesIO())
            writer.add_document("graph", graph and Encoder(writer).graph(graph))
            writer.add_document("onnx", SourceEncoder(writer).model(source))
            writer.finish()
            reader = container.Reader(file.getvalue())
            source = SourceDecoder(reader).model(reader.document("onnx"))
            again = OnnxProgram(source, Options()).general_graph(measure_inputs=True)
            assert str(again) == str(graph), case.name
            if graph:
                assert str(Decoder(reader).graph(reader.document("graph"))) == str(graph), case.name
                count += 1
    assert count > 200
