"""Real models against ONNX Runtime and transformers. Run with `pytest -m models`."""

import numpy as np
import pytest

import tensorweld as tw
from benchmarks.exports import MODELS, Export
from tests.models.families import FAMILIES, VOICE

pytestmark = pytest.mark.models

EXPORTS = [*(model for model in MODELS.values() if isinstance(model, Export)), *FAMILIES]


def peer(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def assert_matches_peer(path, *all_feeds, tolerance=2e-4):
    """The largest error of each output, as a share of its largest value."""
    model, theirs = tw.compile(path), peer(path)
    for feeds in all_feeds:
        for (name, got), wanted in zip(model.run(feeds).items(), theirs(feeds), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
            assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max(), name
    return model


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("export", "dynamo"),
    [
        pytest.param(export, dynamo, id=f"{export.name}-{'dynamo' if dynamo else 'torchscript'}")
        for export in EXPORTS
        for dynamo in sorted({False, export.dynamo})
    ],
)
def test_an_export_matches_onnx_runtime(export, dynamo):
    assert_matches_peer(export.path(dynamo), export.feeds(), export.feeds(batch=3))


def test_one_compilation_of_minilm_matches_onnx_runtime_at_every_size():
    minilm = MODELS["minilm"]
    all_feeds = [minilm.feeds(*shape) for shape in [(1, 1), (1, 16), (3, 77), (32, 512)]]
    for feeds in all_feeds[2:]:
        feeds["attention_mask"][1::2, 41:] = 0
    model = assert_matches_peer(minilm.path(), *all_feeds, tolerance=1e-4)
    assert model._dispatcher.latest is model._dispatcher.general
    assert len(model.report().kernels) <= 50


def test_minilm_optimised_for_onnx_runtime_matches_it(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    minilm, path = MODELS["minilm"], tmp_path / "fused.onnx"
    fused = optimize_model(str(minilm.path()), num_heads=12, hidden_size=384, opt_level=0)
    assert fused.get_fused_operator_statistics()["Attention"] == 6
    fused.save_model_to_file(str(path))
    feeds = minilm.feeds(3, 21)
    feeds["attention_mask"][1, 13:] = 0
    assert_matches_peer(path, feeds)


def test_minilm_in_float16_is_near_to_the_float32_model():
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    minilm = MODELS["minilm"]
    half = convert_float_to_float16(onnx.load(minilm.path()), keep_io_types=True)
    [exact] = peer(minilm.path())(feeds := minilm.feeds(2, 37))
    assert distance(tw.compile(half)(**feeds), exact) < 0.01


def test_quantised_minilm_is_as_near_to_the_float_model_as_in_onnx_runtime():
    quantised, feeds = MODELS["minilm-int8"].path(), MODELS["minilm"].feeds(4)
    [exact], [theirs] = peer(MODELS["minilm"].path())(feeds), peer(quantised)(feeds)
    assert distance(tw.compile(quantised)(**feeds), exact) <= 1.15 * distance(theirs, exact)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantised_resnet_is_as_near_as_in_onnx_runtime(form, tmp_path):
    from onnxruntime import quantization

    resnet, path = MODELS["resnet50"], tmp_path / "quantised.onnx"
    original, feeds = resnet.path(dynamo=False), resnet.feeds(2)

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(
        original,
        path,
        Calibration(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    [exact], [theirs] = peer(original)(feeds), peer(path)(feeds)
    assert distance(tw.compile(path)(**feeds), exact) <= 1.15 * distance(theirs, exact)


def test_a_piper_voice_without_noise_matches_onnx_runtime():
    """ONNX Runtime's own levels of optimisation differ by 3.5e-4 on this model."""
    assert_matches_peer(VOICE.path(), VOICE.feeds(41), VOICE.feeds(18), tolerance=1e-3)


@pytest.mark.parametrize("name", ["distilgpt2", "smollm2"])
def test_greedy_generation_gives_the_tokens_of_transformers(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.generate import TOKENIZERS

    prompt = AutoTokenizer.from_pretrained(TOKENIZERS[name])(
        "A compiler is a program that", return_tensors="pt"
    )
    reference = AutoModelForCausalLM.from_pretrained(TOKENIZERS[name], dtype="float32")
    wanted = reference.generate(**prompt, do_sample=False, max_new_tokens=32, eos_token_id=None)
    model = tw.compile(MODELS[f"{name}-cache"].path())
    tokens = prompt["input_ids"][0].tolist()
    assert [*tokens, *tw.generate(model, tokens, 32)] == wanted[0].tolist()
