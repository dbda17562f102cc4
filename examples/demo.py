"""Fetch MiniLM, compile it, embed a few sentences and compare them.

Where the Hugging Face hub cannot be reached, a small built-in model takes its place.
"""

import re
import time
import zlib
from collections import Counter

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

import tensorweld as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "A kitten naps on the couch.",
    "The compiler fuses two loops into one kernel.",
    "Fusing loops lets a compiler save memory traffic.",
    "Heavy rain is expected tomorrow.",
]

VOCABULARY, WIDTH = 4096, 256
SMALL_ENCODER = f"""
<ir_version: 10, opset_import: ["": 20]>
encoder (int64[batch, length] input_ids) => (float[batch, length, {WIDTH}] last_hidden_state) {{
    words = Gather(table, input_ids)
    wide = MatMul(words, up)
    active = Gelu(wide)
    narrow = MatMul(active, down)
    mixed = Add(words, narrow)
    last_hidden_state = LayerNormalization(mixed, gain)
}}
"""


def minilm():
    """The model's file, and the token ids of each sentence."""
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    vocabulary = hf_hub_download(REPOSITORY, "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    return path, [encoding.ids for encoding in tokenizer.encode_batch(SENTENCES)]


def small_encoder():
    """One untrained layer over hashed words, so sentences are alike only if they share words."""
    random = np.random.default_rng(0)
    weights = {
        "table": random.standard_normal((VOCABULARY, WIDTH)),
        "up": random.standard_normal((WIDTH, 2 * WIDTH)) / WIDTH**0.5,
        "down": random.standard_normal((2 * WIDTH, WIDTH)) / WIDTH,
        "gain": np.ones(WIDTH),
    }
    model = onnx.parser.parse_model(SMALL_ENCODER)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    words = [re.findall(r"\w+", sentence.lower()) for sentence in SENTENCES]
    return model, [[zlib.crc32(word.encode()) % VOCABULARY for word in row] for row in words]


def padded(rows):
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }


def similarities(hidden, mask):
    """The cosines between the sentences' mean token vectors."""
    sums = (hidden * mask[..., None]).sum(axis=1)
    units = sums / np.linalg.norm(sums, axis=-1, keepdims=True)
    return units @ units.T


def seconds_of(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def main():
    console = Console(markup=False, highlight=False)
    console.print(f"Fetching {REPOSITORY} (90 MB the first time).")
    try:
        source, rows = minilm()
    except OSError as error:
        console.print(f"The Hugging Face hub could not be reached ({type(error).__name__}).")
        console.print("Running a small built-in model instead. It sees shared words, not meaning.")
        source, rows = small_encoder()

    tokens = padded(rows)
    shape = tokens["input_ids"].shape
    with console.status("Compiling"):
        model, compiling = seconds_of(lambda: tw.compile(source, shapes={"input_ids": shape}))
    feeds = {value.name: tokens[value.name] for value in model.inputs}
    hidden = model.run(feeds)["last_hidden_state"]
    running = np.median([seconds_of(lambda: model.run(feeds))[1] for _ in range(9)])

    table = Table("", "Similarity", *(str(n + 1) for n in range(len(SENTENCES))))
    for n, row in enumerate(similarities(hidden, tokens["attention_mask"])):
        table.add_row(str(n + 1), SENTENCES[n], *(f"{cosine:.2f}" for cosine in row))
    console.print(table)

    report = model.report()
    console.print(
        f"{report.nodes_before} operations fused into {len(report.kernels)} kernels, "
        f"which saves {report.bytes_saved / 1e6:.1f} MB of memory traffic a run."
    )
    patterns = Counter(name for kernel in report.kernels for name in kernel.patterns)
    for name, count in patterns.most_common():
        console.print(f"{count:6} {name}")
    console.print(
        f"Ready in {compiling:.2f} s. {shape[0]} sentences of up to {shape[1]} tokens take "
        f"{running * 1e3:.2f} ms."
    )


if __name__ == "__main__":
    main()
