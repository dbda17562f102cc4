"""Real models from families that the benchmark does not have."""

import numpy as np

from benchmarks.exports import Download, Export, image_feeds, pretrained, token_feeds, token_sizes


def noise(*shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def padded_tokens(batch=1, length=23):
    feeds = token_feeds(batch, length)
    feeds["attention_mask"][-1, length * 2 // 3 :] = 0
    return feeds


def translation_feeds(batch=1, length=23):
    target = token_feeds(batch, length // 3)["input_ids"]
    return {**padded_tokens(batch, length), "decoder_input_ids": target}


def transcription_feeds(batch=1, length=7):
    target = token_feeds(batch, length)["input_ids"]
    return {
        "input_features": noise(batch, 80, 3000) / 2,
        "decoder_input_ids": target,
        "decoder_attention_mask": np.ones_like(target),
    }


def sound_feeds(batch=1, length=20):
    return {"input_values": noise(batch, length * 801)}


def sequence_to_sequence_sizes(name):
    if name == "input_features":
        return {0: "batch"}
    return {0: "batch", 1: "target" if name.startswith("decoder") else "length"}


def voice_feeds(length=41):
    phonemes = np.random.default_rng(3).integers(1, 120, (1, length))
    quiet = np.array([0, 1, 0], np.float32)  # Noise, speed, and noise in the durations.
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": quiet}


FAMILIES = [
    Export(
        "mpnet",
        pretrained("AutoModel", "sentence-transformers/all-mpnet-base-v2", "last_hidden_state"),
        padded_tokens,
        token_sizes,
    ),
    Export(
        "t5",
        pretrained("AutoModelForSeq2SeqLM", "google/flan-t5-small", "logits", use_cache=False),
        translation_feeds,
        sequence_to_sequence_sizes,
    ),
    Export(
        "whisper",
        pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", "logits", use_cache=False),
        transcription_feeds,
        sequence_to_sequence_sizes,
    ),
    Export(
        "wav2vec2",
        pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h", "logits"),
        sound_feeds,
        token_sizes,
    ),
    Export(
        "vit",
        pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224", "logits"),
        image_feeds,
    ),
]

VOICE = Download(
    "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", voice_feeds
)
