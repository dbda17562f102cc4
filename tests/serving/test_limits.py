import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld import limits
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, views
from tensorweld.passes import folding
from tests.serving.models import dense_in_numpy, output_of, proto, rows


def chain(length):
    y = x = placeholder("x", "float32", ["n"])
    for _ in range(length):
        y = maps.abs(y) - 0.5
    return tw.Graph([x], [y])


def test_a_terabyte_constant_is_refused():
    text = """big (float[1] x) => (float y) <int64[2] shape = {524288, 524288}> {
        zeros = ConstantOfShape(shape)
        sums = Add(zeros, x)
        y = ReduceSum <keepdims = 0> (sums)
    }"""
    with pytest.raises(tw.UnsupportedError, match=r"1,024\.0 GiB, over the limit of 32"):
        tw.compile(proto(text))


def test_a_call_too_large_for_memory_is_refused_and_the_model_still_works():
    model = tw.compile(tw.Graph([x := placeholder("x", "float32", ["n"])], [-x]))
    with pytest.raises(tw.InputError, match=r"needs 4,096\.0 GiB"):
        model(np.broadcast_to(np.float32(1), 2**40))
    assert model(np.ones(2, np.float32)).tolist() == [-1, -1]


def test_too_many_axes_are_refused():
    x = placeholder("x", "float32", [1] * 49)
    with pytest.raises(tw.UnsupportedError, match="49 axes, over the limit of 48"):
        tw.compile(tw.Graph([x], [-x]))


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 99)
    with pytest.raises(tw.UnsupportedError, match="100 nodes, over the limit of 99"):
        tw.compile(chain(50))


def test_names_stay_text_through_a_saved_file(tmp_path):
    name, model = '"; ret void\n}</script><b>%s{0}\\\x1b[2J', proto()
    for position, node in enumerate(model.graph.node):
        node.name = f"{name}{position}"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    for side in (model.graph.input, model.graph.output):
        side[0].type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, tmp_path / "model.onnx")
    tw.compile(tmp_path / "model.onnx").save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    np.testing.assert_allclose(loaded.run({name: rows(3)})["y"], dense_in_numpy(rows(3)), 1e-5)
    report = loaded.report()
    assert f"{name}0" in report.kernels[0].origins
    assert "<b>%s" not in report.to_html()
    assert "\x1b" not in str(report) + report.kernels[0].source()


@pytest.mark.slow
def test_a_chain_of_50_000_nodes_compiles():
    x = wanted = np.linspace(-9000, 20_000, 7, dtype=np.float32)
    for _ in range(25_000):
        wanted = np.abs(wanted) - np.float32(0.5)
    np.testing.assert_array_equal(tw.compile(chain(25_000))(x), wanted)


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements_is_indexed_correctly():
    # Untouched zeros take no memory.
    x = np.zeros((2**16 + 3, 2**15 + 1), np.uint8)
    x[-1, -2], x[2**16, 5] = 7, 9
    maxima, picked = tw.jit(lambda x, i: (x.max(1), x.reshape(-1)[i]))(x, np.array([x.size - 2, 3]))
    assert (maxima[-4:].tolist(), maxima.sum(), picked.tolist()) == ([0, 9, 0, 7], 16, [7, 0])


@pytest.mark.parametrize("seeds", [(0, 40), pytest.param((40, 3000), marks=pytest.mark.slow)])
@pytest.mark.linux
def test_damaged_files_give_a_result_or_an_error_of_ours(seeds):
    script = "from tests.serving.mutation import main; main(*map(int, sys.argv[1:]))"
    summary = output_of(script, *seeds, timeout=900)
    assert summary.endswith(", 0 failed"), summary
    assert not summary.startswith("0 ran")


def test_a_constant_that_keeps_doubling_is_not_folded_past_the_limit(monkeypatch):
    monkeypatch.setattr(folding, "MOST_FOLDED_BYTES", 1 << 16)
    y = constant(np.ones(1, np.float32))
    for _ in range(20):
        y = views.concat([y, y], 0)
    folded = folding.fold_constants.run(tw.Graph([], [y]))
    assert [x.value.nbytes for x in folded.nodes[0].inputs] == [1 << 16] * 2
