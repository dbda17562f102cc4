import pytest

import tensorweld as tw
from tensorweld.generation.folder import ModelFolder

VARIANTS = ["onnx/model.onnx", "onnx/model_q4.onnx"]


def filled(folder, names):
    for name in [*names, "tokenizer.json"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.fixture(params=["folder", "hub"])
def address(request, tmp_path, monkeypatch):
    """Of `tmp_path`, which a stand-in for the hub's client also serves."""
    if request.param == "folder":
        return str(tmp_path)

    def listed(repository, revision):
        assert (repository, revision) == ("owner/repo", "v2")
        return [str(x.relative_to(tmp_path)) for x in tmp_path.rglob("*") if x.is_file()]

    monkeypatch.setattr("huggingface_hub.list_repo_files", listed)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: tmp_path / file)
    return "hf://owner/repo@v2"


@pytest.mark.parametrize(
    ("names", "inner", "choice", "wanted"),
    [
        (["model.onnx", "model.onnx.data"], "", None, "model.onnx"),
        (
            ["decoder_model.onnx", "decoder_model_merged.onnx"],
            "/",
            None,
            "decoder_model_merged.onnx",
        ),
        (["cpu/int4/phi.onnx"], "", None, "cpu/int4/phi.onnx"),
        (VARIANTS, "", None, "onnx/model.onnx"),
        (VARIANTS, "", "model_q4", "onnx/model_q4.onnx"),
        (VARIANTS, "/onnx", "model_q4.onnx", "onnx/model_q4.onnx"),
        (VARIANTS, "/onnx/model_q4.onnx", None, "onnx/model_q4.onnx"),
        (["cpu/model.onnx", "gpu/model.onnx"], "", "gpu/model.onnx", "gpu/model.onnx"),
    ],
)
def test_the_model_and_its_tokenizer_are_found(tmp_path, address, names, inner, choice, wanted):
    filled(tmp_path, names)
    folder = ModelFolder(address + inner, choice)
    assert folder.model == f"{address}/{wanted}"
    assert (folder.text("tokenizer.json"), folder.text("other.json")) == ("tokenizer.json", None)


@pytest.mark.parametrize(
    ("names", "choice", "message"),
    [
        (["model.safetensors"], None, "has no ONNX file"),
        (["a/model.onnx", "b/model.onnx"], None, "--file one of: a/model.onnx, b/model.onnx"),
        (VARIANTS, "model_q8", "no one model called 'model_q8'"),
    ],
)
def test_a_folder_with_no_clear_model_says_what_it_has(tmp_path, address, names, choice, message):
    filled(tmp_path, names)
    with pytest.raises(tw.TensorweldError, match=message):
        ModelFolder(address, choice)


def test_a_broken_configuration_is_named(tmp_path):
    filled(tmp_path, ["model.onnx", "config.json"])
    with pytest.raises(tw.ModelError, match=r"config\.json of .* is not valid JSON"):
        ModelFolder(str(tmp_path)).settings("config.json")
