"""Each job loads a library's model, and gives the call that a user makes.

None knows whose `onnxruntime` it gets. Text and other exact results are given as bytes.
"""

import json
import sysconfig
from pathlib import Path

import numpy as np

from benchmarks.clients import files
from benchmarks.workload import Call

_DOCUMENTS = [" ".join(np.roll(files.SENTENCES, n)[: 1 + n % 3]) for n in range(32)]


def _exactly(value: object) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def sentence_transformers() -> Call:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(files.minilm()), backend="onnx", local_files_only=True)
    return lambda: model.encode(_DOCUMENTS, batch_size=16)


def optimum_features() -> Call:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(files.minilm(), use_io_binding=True)
    tokenizer = AutoTokenizer.from_pretrained(files.minilm())
    return lambda: (
        model(**tokenizer(files.SENTENCES, padding=True, return_tensors="pt")).last_hidden_state
    )


def optimum_generate() -> Call:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model = ORTModelForCausalLM.from_pretrained(files.distilgpt2())
    prompt = AutoTokenizer.from_pretrained(files.distilgpt2())(
        " ".join(files.SENTENCES[:2]), return_tensors="pt"
    )
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32}
    return lambda: _exactly(model.generate(**prompt, **lengths, pad_token_id=0).tolist())


def optimum_whisper() -> Call:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model = ORTModelForSpeechSeq2Seq.from_pretrained(files.whisper())
    processor = AutoProcessor.from_pretrained(files.whisper())
    features = processor(files.speech(), sampling_rate=16000, return_tensors="pt").input_features
    return lambda: _exactly(model.generate(features, language="en", task="transcribe").tolist())


def fastembed() -> Call:
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        specific_model_path=str(files.minilm()),
        local_files_only=True,
    )
    return lambda: np.array(list(model.embed(_DOCUMENTS)))


def magika() -> Call:
    from magika import Magika

    model, library = Magika(), Path(sysconfig.get_path("stdlib"))
    contents = [path.read_bytes() for path in sorted(library.glob("*.py"))[5:10]]
    contents += [json.dumps(_DOCUMENTS).encode(), files.page()[50:90].tobytes()]
    contents.append("\n".join(_DOCUMENTS).encode())

    def call() -> object:
        results = [model.identify_bytes(content) for content in contents]
        return _exactly([str(x.output.label) for x in results]), np.array(
            [x.score for x in results]
        )

    return call


def rapidocr() -> Call:
    from rapidocr import RapidOCR

    models, page = files.use_libraries() / "rapidocr" / "models", files.page()
    # With the paths of the models in its package, it never asks its server for them.
    paths = {
        f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    engine = RapidOCR(params={**paths, "Global.log_level": "error"})

    def call() -> object:
        result = engine(page)
        return _exactly(result.txts), result.boxes, np.array(result.scores)

    return call


def silero_vad() -> Call:
    import torch

    threads = torch.get_num_threads()
    from silero_vad import get_speech_timestamps, load_silero_vad

    torch.set_num_threads(threads)  # The import sets it to 1, and later rows share the process.
    model, sound = load_silero_vad(onnx=True), torch.from_numpy(files.speech())
    chances = model.audio_forward(sound, 16000)
    return lambda: (_exactly(get_speech_timestamps(sound, model)), chances)


def faster_whisper_vad() -> Call:
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    sound, options = files.speech(), VadOptions(min_silence_duration_ms=500)
    chances = get_vad_model()(np.pad(sound, (0, -len(sound) % 512)))
    return lambda: (_exactly(get_speech_timestamps(sound, options)), chances)


def piper() -> Call:
    from piper import PiperVoice, SynthesisConfig

    speaker, text = PiperVoice.load(files.voice()), " ".join(files.SENTENCES[:2])
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: [x.audio_float_array for x in speaker.synthesize(text, without_noise)]


def skl2onnx(kind: str) -> Call:
    import onnxruntime

    session, rows = onnxruntime.InferenceSession(files.pipeline(kind)), files.table()[0][2000:]
    labels, chances = session.run(None, {"X": rows})
    result = _exactly([list(labels), list(chances[0])]), np.array([[*x.values()] for x in chances])
    return lambda: session.run(None, {"X": rows}) and result
