"""The libraries themselves, and the models and inputs that they are given. Each is made once."""

import hashlib
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.exports import made_once

_REQUIREMENTS = Path(__file__).parents[2] / "requirements" / "clients.txt"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SENTENCES = [
    "The harbour master counted the boats twice before the storm arrived.",
    "A compiler can keep small results in registers instead of writing them to memory.",
    "She planted beans, onions and a row of sunflowers along the southern fence.",
    "Nobody had told the night porter that the lift was out of order.",
    "Prices rose slowly through the spring, and then fell all at once in June.",
    "The train to the coast leaves at seven.",
    "Two of the bridges were closed for repairs, so the convoy went around by the old quarry.",
    "Bread needs little more than flour, water, salt and patience.",
]


def libraries() -> Path:
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "-r", _REQUIREMENTS
    return made_once(
        f"clients-{hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]}",
        "site",
        lambda site: subprocess.run([*pip, "--target", site], check=True),
    )


@cache
def use_libraries() -> Path:
    """Put them first on this process's path, with their telemetry off."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.path.insert(0, str(folder := libraries()))
    return folder


def exported(kind: str, repository: str) -> Path:
    """A folder as optimum exports it, with the tokenizer or processor."""

    def write(folder: Path) -> None:
        import optimum.onnxruntime
        from transformers import AutoProcessor

        model = getattr(optimum.onnxruntime, kind).from_pretrained(repository, export=True)
        model.save_pretrained(folder)
        AutoProcessor.from_pretrained(repository).save_pretrained(folder)

    return made_once(f"optimum-{repository.split('/')[1]}", "model", write)


def minilm() -> Path:
    return exported("ORTModelForFeatureExtraction", "sentence-transformers/all-MiniLM-L6-v2")


def distilgpt2() -> Path:
    return exported("ORTModelForCausalLM", "distilbert/distilgpt2")


def whisper() -> Path:
    return exported("ORTModelForSpeechSeq2Seq", "openai/whisper-tiny")


def voice() -> str:
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json")
    return hf_hub_download("rhasspy/piper-voices", _VOICE)


def speech() -> np.ndarray:
    """About 20 seconds at 16 kHz: four sentences from piper, with pauses."""

    def write(path: Path) -> None:
        from piper import PiperVoice
        from scipy.signal import resample_poly

        speaker = PiperVoice.load(voice())
        rate = speaker.config.sample_rate
        chunks = speaker.synthesize(" ".join(SENTENCES[:4]))
        sound = np.concatenate([np.pad(x.audio_float_array, (0, rate)) for x in chunks])
        np.save(path, resample_poly(sound, 16000, rate).astype(np.float32))

    return np.load(made_once("clients-speech", "speech.npy", write))


def page() -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (1024, 768), "white")
    for line, sentence in enumerate(SENTENCES):
        ImageDraw.Draw(image).text(
            (30, 50 + 85 * line), sentence, "black", ImageFont.load_default(22)
        )
    return np.array(image)


def table() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    x, y = make_classification(3000, 30, n_informative=12, n_classes=3, random_state=0)
    x[np.random.default_rng(0).random(x.shape) < 0.02] = np.nan
    return x.astype(np.float32), np.array(["low", "middle", "high"])[y]


def pipeline(kind: str) -> Path:
    """An imputer, a scaler and a classifier, converted with skl2onnx's defaults."""

    def write(path: Path) -> None:
        from skl2onnx import to_onnx
        from sklearn import ensemble, impute, linear_model, preprocessing
        from sklearn.pipeline import make_pipeline

        last = getattr(ensemble, kind, None) or getattr(linear_model, kind)
        steps = impute.SimpleImputer(), preprocessing.StandardScaler(), last(random_state=0)
        x, y = table()
        fitted = make_pipeline(*steps).fit(x[:2000], y[:2000])
        path.write_bytes(to_onnx(fitted, x[:1]).SerializeToString())

    return made_once(f"skl2onnx-{kind}", "model.onnx", write)
