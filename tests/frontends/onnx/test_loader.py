"""Files that are whole, and files that are not."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorweld as tw
from tensorweld.frontends.onnx.loader import load_model
from tensorweld.frontends.onnx.program import OnnxProgram
from tensorweld.options import Options
from tests.frontends.onnx.text import normal, parse

WEIGHT = normal(5, 7)


def scaled():
    return parse("(float[5, 7] x) => (float[5, 7] y) { y = Mul(x, w) }", w=WEIGHT)


def with_external_data(folder, location="weights.bin", offset=3):
    proto = scaled()
    [weight] = proto.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location, offset, WEIGHT.nbytes)
    weight.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(offset) + WEIGHT.tobytes())
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3])
def test_external_data_is_read_at_any_offset(tmp_path, offset):
    model = tw.compile(with_external_data(tmp_path, offset=offset))
    np.testing.assert_array_equal(model(WEIGHT + 1), (WEIGHT + 1) * WEIGHT)


def test_missing_and_short_external_data(tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    with pytest.raises(tw.ModelError, match="Give the model's path"):
        tw.compile(path.read_bytes())
    for length in (50, 0):
        data.write_bytes(bytes(length))
        with pytest.raises(tw.ModelError, match=r"'weights\.bin' is too short"):
            tw.compile(path)
    data.unlink()
    with pytest.raises(tw.ModelError, match=r"'weights\.bin' is missing"):
        tw.compile(path)


@pytest.mark.parametrize("location", ["../weights.bin", "absolute", "link"])
def test_external_data_must_stay_in_the_folder(tmp_path, location):
    with_external_data(tmp_path)
    target = tmp_path / "weights.bin"
    path = with_external_data(
        tmp_path / "inner", str(target) if location == "absolute" else location
    )
    (path.parent / "link").symlink_to(target)
    with pytest.raises(tw.ModelError, match="outside the model's folder"):
        tw.compile(path)


def test_a_model_on_the_hub_brings_its_external_data(tmp_path, monkeypatch):
    blobs = with_external_data(tmp_path / "blobs").parent
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        link = tmp_path / "snapshots" / "0a1b" / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blobs / link.name)
        return str(link)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    np.testing.assert_array_equal(tw.compile("hf://a/b@v2/onnx/model.onnx")(WEIGHT), WEIGHT**2)
    assert asked == [("a/b", "onnx/model.onnx", "v2"), ("a/b", "onnx/weights.bin", "v2")]


@pytest.mark.parametrize(
    ("address", "asked"),
    [
        ("a/b/m.onnx", {"revision": None}),
        ("models/a/b@refs/pr/3/m.onnx", {"revision": "refs/pr/3"}),
        ("a/b@try%2Fit/m.onnx", {"revision": "try/it"}),
        ("datasets/a/b/m.onnx", {"revision": None, "repo_type": "dataset"}),
    ],
)
def test_addresses_mean_what_they_do_to_the_hub(tmp_path, monkeypatch, address, asked):
    onnx.save(scaled(), path := tmp_path / "m.onnx")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download := Mock(return_value=path))
    tw.compile(f"hf://{address}")
    download.assert_called_once_with("a/b", "m.onnx", **asked)


@pytest.mark.parametrize("address", ["", "a", "a/b", "a/b@/m.onnx", "buckets/a/b/m.onnx"])
def test_an_address_must_name_a_file_of_a_repository(monkeypatch, address):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    with pytest.raises(tw.ModelError, match="should look like"):
        tw.compile(f"hf://{address}")


def test_external_data_may_lie_in_the_store_that_the_hub_s_repositories_share(tmp_path):
    path = with_external_data(tmp_path / "hub/models--a--b/snapshots/0a1b")
    data, blob = path.with_name("weights.bin"), tmp_path / "hub/models--a--b/blobs/etag"
    for folder in (blob.parent, tmp_path / "hub/blobs/9f"):
        folder.mkdir(parents=True)
    stored = data.rename(tmp_path / "hub/blobs/9f/9f3c")
    data.symlink_to("../../blobs/etag")
    blob.symlink_to("../../blobs/9f/9f3c")
    np.testing.assert_array_equal(tw.compile(path)(WEIGHT), WEIGHT**2)
    blob.unlink()
    (tmp_path / "private").write_bytes(stored.read_bytes()[::-1])
    blob.symlink_to(tmp_path / "private")
    with pytest.raises(tw.ModelError, match="outside the model's folder"):
        tw.compile(path)


@pytest.mark.parametrize("data", [b"", b"not a model\n", scaled().SerializeToString()[:99]])
def test_what_is_not_a_whole_model(tmp_path, data):
    (tmp_path / "bad.onnx").write_bytes(data)
    with pytest.raises(tw.ModelError, match=r"bad\.onnx' is not an ONNX model, or is truncated"):
        tw.compile(tmp_path / "bad.onnx")


def test_what_is_not_a_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(tw.ModelError, match="cannot be read"):
            tw.compile(path)
    with pytest.raises(tw.InputError, match="path is needed"):
        tw.compile("a\0b")
    with pytest.raises(tw.InputError, match="int cannot be compiled"):
        tw.compile(7)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b)  b = Neg(a)  y = Neg(b)", "cycle"),
        ("y = Add(x, ghost)", "uses 'ghost'"),
        ("y = Neg(x)  y = Abs(x)", "defines 'y' twice"),
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Concat(x, x)", "needs the attribute 'axis'"),
        ("y = Flatten<axis=1.5>(x)", "must be of type int"),
        ("y = Neg<axis=1>(x)", "no attribute 'axis'"),
        ("y = Transpose<perm=[0, 0]>(x)", "not an order"),
        ("y = MatMul(x, x)", r"MatMul\(float32\[2, 3\], float32\[2, 3\]\).*inner sizes"),
        ("y = Cast<to=7>(x)", "declared as float32"),
        ("y = Cast<to=99>(x)", "not one of ONNX's element types"),
    ],
)
def test_a_graph_that_makes_no_sense(body, message):
    with pytest.raises(tw.ModelError, match=message):
        tw.compile(parse(f"(float[2, 3] x) => (float[] y) {{ {body} }}"))


def test_a_tensor_with_too_little_data():
    proto = scaled()
    proto.graph.initializer[0].raw_data = bytes(12)
    with pytest.raises(tw.ModelError, match="'w' is not float of shape"):
        tw.compile(proto)


def test_nodes_may_come_in_any_order_and_weights_may_be_sparse():
    proto = parse("(float[2, 3] x) => (y) { y = Sub(t, x)  t = Neg(w) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    places = numpy_helper.from_array(np.int64([1, 5]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert tw.compile(proto)(np.ones((2, 3), np.float32)).tolist() == [[-1, -6, -1], [-1, -1, -8]]


def test_everything_unsupported_is_listed_at_once():
    proto = parse(
        """(float[3] x, complex64[1] s) => (y) {
            a = Frobnicate(x)  b = acme.Warp(a)  c = Neg(b)
            y = If(c) <then_branch = t () => (u) { u = Twiddle(c) },
                       else_branch = e () => (v) { v = Neg(c) } > }""",
        others=', "acme": 1',
    )
    with pytest.raises(tw.UnsupportedError) as caught:
        tw.compile(proto)
    for missing in ("Frobnicate", "Warp of the domain 'acme'", "Twiddle", "type tensor(complex64)"):
        assert missing in str(caught.value)


def test_unsupported_forms_are_listed_together_too():
    narrow, text = TensorProto.FLOAT8E5M2, TensorProto.STRING
    proto = parse(f"(float[3] x) => (a, b) {{ a = Cast<to={narrow}>(x)  b = Cast<to={text}>(x) }}")
    with pytest.raises(tw.UnsupportedError, match=r"(?s)float8e5m2.*string"):
        tw.compile(proto)


@pytest.mark.parametrize(("opset", "message"), [(999, "opset 999"), (6, "Add of opset 6")])
def test_opsets_outside_the_range(opset, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        tw.compile(parse("(float[3] x) => (y) { y = Add(x, x) }", opset))


def test_a_long_chain_imports_without_recursion():
    body = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(5000))
    proto = parse(f"(int64[3] t0) => (y) {{ {body}  y = ConstantOfShape(t5000) }}")
    graph = OnnxProgram(load_model(proto), Options()).general_graph(measure_inputs=True)
    assert sum(node.op.name == "neg" for node in graph.nodes) == 5000
