from unittest.mock import Mock

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld import spill
from tensorweld.formats import fingerprints
from tensorweld.frontends.onnx import loader, spilling
from tensorweld.frontends.onnx.loader import load_model
from tensorweld.pages import pieces
from tests.serving.models import dense_in_numpy, proto, rows, weights


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(spill, "LARGE_BYTES", 100)
    monkeypatch.setattr(fingerprints, "_SMALL_FILE_BYTES", 0)
    model = proto()
    for name, array in (("odd", np.arange(201, dtype=np.uint8)), ("wide", np.arange(33.0))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_spilled_weights_are_aligned_and_survive_being_released(path):
    found = load_model(path).graph.initializers
    assert [x.ctypes.data % 64 for x in found.values()] == [0, 0, 0]
    list(pieces(found["weights"]))
    np.testing.assert_array_equal(found["weights"], weights())
    assert (found["odd"].tolist(), found["wide"].tolist()) == ([*range(201)], [*range(33)])


def test_writing_over_the_file_does_not_change_the_model(path):
    model = tw.compile(path)
    path.write_bytes(b"")
    np.testing.assert_allclose(model(rows(3)), dense_in_numpy(rows(3)), rtol=1e-5)
    assert model.verify({"x": rows(3)}).ok


def test_weights_that_were_once_external_are_read(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    onnx.save(onnx.load(path), path)
    np.testing.assert_array_equal(load_model(path).graph.initializers["weights"], weights())


def test_a_truncated_file_is_still_refused(path):
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(tw.ModelError, match="truncated"):
        tw.compile(path)


@pytest.mark.parametrize("field", [b"\0\0", b"\x08\x01", b"\x12\0", b"\x3a\x02\x0a\0", b"\x0b\x0c"])
@pytest.mark.parametrize("head", [b"", b"\x42\x02\x10\x11\x3a\0"], ids=["alone", "after a header"])
def test_python_does_not_walk_junk_of_tiny_fields(path, monkeypatch, head, field):
    monkeypatch.setattr(spilling, "_MOST_FIELDS", 100)
    monkeypatch.setattr(spilling, "_read_varint", reads := Mock(wraps=spilling._read_varint))
    path.write_bytes(head + field * 50_001 + b"\x3a\x02\x0a\0")
    with pytest.raises(tw.ModelError):
        tw.compile(path)
    assert reads.call_count <= 200


def test_a_list_past_the_limit_is_refused_unread(path, monkeypatch):
    monkeypatch.setattr(loader, "MOST_NODES", 1000)
    path.write_bytes(path.read_bytes() + b"\x42\0" * 1001)
    with pytest.raises(tw.UnsupportedError, match="1,002 nodes or other entries"):
        tw.compile(path)


@pytest.mark.parametrize("most", range(1, 16, 2))
def test_what_follows_the_walked_fields_is_still_read(path, monkeypatch, most):
    monkeypatch.setattr(spilling, "_MOST_FIELDS", most)
    found = load_model(path).graph.initializers
    np.testing.assert_array_equal(found["weights"], weights())
    assert found["wide"].tolist() == [*range(33)]
