"""Greedy text generation with a key/value cache, on one compilation.

    python -m examples.generate distilgpt2 "The quickest way to"

The first run exports the model to ONNX, which takes torch and transformers.
"""

import argparse
from collections.abc import Iterator

import numpy as np

import tensorweld as tw
from benchmarks.exports import DISTILGPT2, MODELS, SMOLLM2

TOKENIZERS = {"distilgpt2": DISTILGPT2, "smollm2": SMOLLM2}


def generate(model: tw.Model, prompt: list[int], count: int) -> Iterator[int]:
    """The next `count` tokens. The prompt is the first step, with a cache that is still empty."""
    cache = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype)
        for x in model.inputs
        if x.name.startswith("past_key_values")
    }
    tokens, seen = prompt, 0
    for _ in range(count):
        total = seen + len(tokens)
        logits, *present = model(
            input_ids=np.array([tokens]),
            attention_mask=np.ones((1, total), np.int64),
            position_ids=np.arange(seen, total)[None],
            **cache,
        )
        cache = dict(zip(cache, present, strict=True))
        tokens, seen = [int(logits[0, -1].argmax())], total
        yield tokens[0]


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Continue a prompt, greedily.")
    parser.add_argument("model", choices=TOKENIZERS)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[args.model])
    prompt = tokenizer.encode(args.prompt) or [tokenizer.bos_token_id]
    model = tw.compile(MODELS[f"{args.model}-cache"].path())
    print(tokenizer.decode([*prompt, *generate(model, prompt, args.tokens)]))


if __name__ == "__main__":
    main()
