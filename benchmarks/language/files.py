"""One set of 4-bit weights as ONNX and as GGUF, and the float computation that they stand for."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.exports import SMOLLM2, cache_feeds, made_once

_BLOCK = 32


@dataclass(frozen=True)
class Quantised:
    """A model of Llama's architecture with a tied embedding, as GenAI's builder makes it."""

    name: str
    repository: str

    def onnx(self) -> Path:
        return made_once(self.name, "model.onnx", self._build)

    def gguf(self) -> Path:
        return made_once(f"{self.name}-gguf", "model.gguf", self._convert)

    def in_floats(self) -> Path:
        """The same file with accuracy_level 0, so that no activation is rounded to 8 bits."""
        return made_once(f"{self.name}-level0", "model.onnx", partial(_at_level_0, self.onnx()))

    def cache_sizes(self) -> tuple[int, int, int]:
        """The layers, the key heads in each, and the size of a head."""
        config = json.loads(self.onnx().with_name("genai_config.json").read_text())
        sizes = config["model"]["decoder"]
        return sizes["num_hidden_layers"], sizes["num_key_value_heads"], sizes["head_size"]

    def logits(self, ids: list[int], in_floats: bool) -> np.ndarray:
        """ONNX Runtime's for every position, from one call with an empty cache."""
        import onnxruntime

        session = onnxruntime.InferenceSession(self.in_floats() if in_floats else self.onnx())
        feeds = cache_feeds(*self.cache_sizes(), length=len(ids), past=0)
        del feeds["position_ids"]
        return session.run(["logits"], feeds | {"input_ids": np.array([ids])})[0][0]

    def sample_text(self, length: int) -> list[int]:
        """The ids of some ordinary prose."""
        from tokenizers import Tokenizer

        words = (Path(__file__).parents[2] / "LICENSE").read_text().split()[100:]
        tokenizer = Tokenizer.from_file(str(self.onnx().with_name("tokenizer.json")))
        return tokenizer.encode(" ".join(words)).ids[:length]

    def _snapshot(self) -> Path:
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "model.safetensors"]
        return Path(snapshot_download(self.repository, allow_patterns=wanted))

    def _build(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            places = ["-i", self._snapshot(), "-o", path.parent, "-c", scratch]
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            subprocess.run([*builder, *places, "-p", "int4", "-e", "cpu"], check=True)

    def _convert(self, path: Path) -> None:
        import gguf
        import onnx

        config = json.loads((self._snapshot() / "config.json").read_text())
        heads, (layers, key_heads, head_size) = config["num_attention_heads"], self.cache_sizes()
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(layers)
        writer.add_head_count(heads)
        writer.add_head_count_kv(key_heads)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_dimension_count(head_size)
        writer.add_rope_freq_base(config["rope_theta"])
        stored = onnx.load(self.onnx()).graph.initializer
        weights = {x.name: onnx.numpy_helper.to_array(x) for x in stored}

        def blocks(name: str) -> np.ndarray:
            return _q4_0(*(weights[f"{name}.MatMul.weight_{part}"] for part in ("Q4", "scales")))

        def paired(rows: np.ndarray) -> np.ndarray:
            """llama.cpp rotates neighbours, where the file rotates a head's two halves."""
            halves = rows.reshape(-1, 2, head_size // 2, rows.shape[1])
            return halves.swapaxes(1, 2).reshape(rows.shape)

        tensors = {
            "token_embd": blocks("lm_head"),
            "output_norm": weights[f"model.layers.{layers}.final_norm_layernorm.weight"],
        }
        for number in range(layers):
            layer = f"model.layers.{number}"
            cuts = [heads * head_size, (heads + key_heads) * head_size]
            query, key, value = np.split(blocks(f"{layer}.attn.qkv_proj"), cuts)
            parts = {
                "attn_norm": weights[f"{layer}.input_layernorm.weight"],
                "attn_q": paired(query),
                "attn_k": paired(key),
                "attn_v": value,
                "attn_output": blocks(f"{layer}.attn.o_proj"),
                "ffn_norm": weights[f"{layer}.post_attention_layernorm.weight"],
                **{f"ffn_{x}": blocks(f"{layer}.mlp.{x}_proj") for x in ("gate", "up", "down")},
            }
            tensors |= {f"blk.{number}.{name}": x for name, x in parts.items()}
        for name, x in tensors.items():
            kind = gguf.GGMLQuantizationType.Q4_0 if x.dtype == np.uint8 else None
            writer.add_tensor(f"{name}.weight", x, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _q4_0(packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Both formats mean `(nibble - 8) * scale`. MatMulNBits puts neighbours in a byte. Q4_0 pairs
    the halves of a block, after its scale as a float16.
    """
    rows = len(packed)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(rows, -1, _BLOCK)
    low, high = np.split(nibbles, 2, -1)
    scale_bytes = scales.astype("<f2").reshape(rows, -1, 1).view(np.uint8)
    return np.concatenate([scale_bytes, low | high << 4], -1).reshape(rows, -1)


def _at_level_0(original: Path, path: Path) -> None:
    import onnx

    model = onnx.load(original)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    onnx.save(model, path)


def distance(logits: np.ndarray, exact: np.ndarray) -> float:
    """The root mean square of the differences."""
    return float(np.sqrt(np.mean(np.square(logits - exact), dtype=np.float64)))


SMALL = Quantised("smollm2-int4", SMOLLM2)
LARGER = Quantised("smollm2-360m-int4", "HuggingFaceTB/SmolLM2-360M-Instruct")
