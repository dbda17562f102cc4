"""A model never depends on its files once it is loaded, and never mixes two versions of them."""

import os
import pickle
import shutil
import tempfile
import threading

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld import spill
from tensorweld.formats import fingerprints
from tensorweld.frontends.onnx import spilling
from tests.frontends.onnx.text import parse

IDS = np.array([1, 4000, 7])


def weights(version):
    rng = np.random.default_rng(version)
    return {
        name: rng.integers(-9, 9, shape).astype(np.float32)
        for name, shape in {"table": (4001, 67), "w": (67, 259), "bias": (259,)}.items()
    }


def wanted(version, bias=None):
    x = weights(version)
    return x["table"][IDS] @ x["w"] + (x["bias"] if bias is None else bias)


def export(folder, version, kind):
    """The files of one version, the model's own last."""
    proto = parse(
        """(int64[n] ids, float[259] bias) => (float[n, 259] y) {
            e = Gather(table, ids)  p = MatMul(e, w)  y = Add(p, bias) }""",
        **weights(version),
    )
    folder.mkdir()
    if kind == "saved":
        tw.compile(proto).save(folder / "model")
    else:
        split = {"save_as_external_data": kind != "whole", "all_tensors_to_one_file": kind == "one"}
        onnx.save(proto, folder / "model", location="data", **split)
    return sorted(folder.iterdir(), key=lambda path: path.name == "model")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(spilling, "LARGE_FILE_BYTES", 0)
    return tmp_path / "cache"


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("kind", ["whole", "one", "many", "saved"])
@pytest.mark.linux
def test_a_model_outlives_its_files_and_the_cache(tmp_path, cache_folder, kind):
    *_, path = files = export(tmp_path / "live", 0, kind)
    before = descriptors()
    if kind == "saved":
        models = [tw.load(path), tw.load(path), tw.load(path, trust=True)]
    else:
        models = [tw.compile(path), tw.compile(path)]
    assert descriptors() <= before
    for file in [*files, *cache_folder.glob("*/*")]:
        file.write_bytes(b"")
    for model in models:
        model.save(tmp_path / "again.tw")
        for copy in (model, pickle.loads(pickle.dumps(model)), tw.load(tmp_path / "again.tw")):
            np.testing.assert_array_equal(copy(IDS), wanted(0))
        bias = np.arange(259, dtype=np.float32)  # Feeding an initializer takes a new plan.
        np.testing.assert_array_equal(model(IDS, bias=bias), wanted(0, bias))
        assert model.verify({"ids": IDS}).ok


def after_first_copy(monkeypatch, action, always=False):
    real, calls = spill.Spill.copy, []

    def copy(*arguments):
        array = real(*arguments)
        calls.append(1)
        if always or len(calls) == 1:
            action()
        return array

    monkeypatch.setattr(spill.Spill, "copy", copy)


@pytest.mark.parametrize("deploy", [shutil.copyfile, os.replace])
@pytest.mark.parametrize("kind", ["whole", "one", "many"])
@pytest.mark.linux
def test_a_new_version_that_lands_during_loading_is_read_afresh(
    tmp_path, monkeypatch, kind, deploy
):
    live, new = export(tmp_path / "live", 0, kind), export(tmp_path / "new", 1, kind)
    after_first_copy(monkeypatch, lambda: list(map(deploy, new, live)))
    for _ in ("cold", "warm"):
        np.testing.assert_array_equal(tw.compile(live[-1])(IDS), wanted(1))


@pytest.mark.parametrize("kind", ["whole", "one", "many", "saved"])
@pytest.mark.linux
def test_a_new_version_that_lands_during_compiling_is_not_hidden_by_the_cache(tmp_path, kind):
    live, new = export(tmp_path / "live", 0, kind), export(tmp_path / "new", 1, kind)
    pending, open_model = (
        list(zip(new, live, strict=True)),
        tw.load if kind == "saved" else tw.compile,
    )

    def deploy(*_):
        while pending:
            os.replace(*pending.pop())

    np.testing.assert_array_equal(open_model(live[-1], progress=deploy)(IDS), wanted(0))
    np.testing.assert_array_equal(open_model(live[-1])(IDS), wanted(1))


@pytest.mark.parametrize("kind", ["whole", "one", "saved"])
def test_truncation_during_loading_is_an_error(tmp_path, monkeypatch, kind):
    files = export(tmp_path / "live", 0, kind)
    after_first_copy(monkeypatch, lambda: os.truncate(files[0], 1000))
    with pytest.raises(tw.ModelError, match=r"truncated|too short"):
        (tw.load if kind == "saved" else tw.compile)(files[-1])


def test_a_file_that_never_settles_is_refused(tmp_path, monkeypatch):
    data, path = export(tmp_path / "live", 0, "one")
    after_first_copy(monkeypatch, data.touch, always=True)
    with pytest.raises(tw.ModelError, match="kept changing"):
        tw.compile(path)


@pytest.mark.parametrize("trouble", ["absent", "fills up"])
@pytest.mark.linux
def test_weights_stay_in_memory_without_a_temporary_folder(tmp_path, monkeypatch, trouble):
    *_, path = export(tmp_path / "live", 0, "one")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(spill, "_WINDOW_BYTES", 1 << 16)
    monkeypatch.setenv("TENSORWELD_CACHE_MB", "0")
    if trouble == "absent":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_100_000, limits[1]))
    try:
        model = tw.compile(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(model(IDS), wanted(0))


def test_a_spill_keeps_arrays_apart_across_its_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_WINDOW_BYTES", 3 << 16)
    (path := tmp_path / "data").write_bytes(data := np.random.default_rng(0).bytes(700_001))
    spans = [(3, 65_537), (9, 70_001), (0, 0), (77, 600_003), (5, 99_999), (1, 17)]
    with path.open("rb") as file:
        store = spill.Spill()
        arrays = [store.copy(file, *span) for span in spans]
    del store
    assert [x.tobytes() for x in arrays] == [data[start:][:length] for start, length in spans]


def assert_no_weights_in(cache_folder, model_path):
    """Entries are masked, so only their size can show it."""
    kept = sum(entry.stat().st_size for entry in cache_folder.glob("plans/*"))
    assert kept < model_path.stat().st_size / 10


@pytest.mark.parametrize("kind", ["whole", "saved"])
@pytest.mark.linux
def test_a_model_may_come_through_a_pipe_and_its_weights_are_not_cached(
    tmp_path, cache_folder, kind
):
    [path] = export(tmp_path / "live", 0, kind)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    np.testing.assert_array_equal(
        (tw.load if kind == "saved" else tw.compile)(pipe)(IDS), wanted(0)
    )
    assert_no_weights_in(cache_folder, path)


def test_weights_from_memory_reach_no_file(tmp_path, cache_folder, monkeypatch):
    [path] = export(tmp_path / "live", 0, "whole")
    monkeypatch.setattr(fingerprints, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    models = [tw.compile(path.read_bytes()), tw.compile(onnx.load(path))]
    for model in [*models, pickle.loads(pickle.dumps(models[0]))]:
        np.testing.assert_array_equal(model(IDS), wanted(0))
    assert_no_weights_in(cache_folder, path)
