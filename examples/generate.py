"""Continue a text with a model that torch exported, key/value cache included.

    python -m examples.generate distilgpt2 "The quickest way to"

The first run exports the model to ONNX, which takes torch and transformers.
"""

import argparse

import tensorweld as tw
from benchmarks.exports import DISTILGPT2, MODELS, SMOLLM2

TOKENIZERS = {"distilgpt2": DISTILGPT2, "smollm2": SMOLLM2}


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Continue a prompt.")
    parser.add_argument("model", choices=TOKENIZERS)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[args.model])
    prompt = tokenizer.encode(args.prompt) or [tokenizer.bos_token_id]
    model = tw.compile(MODELS[f"{args.model}-cache"].path())
    answer = tw.generate(model, prompt, args.tokens, args.temperature, stop=tokenizer.eos_token_id)
    print(tokenizer.decode([*prompt, *answer]))


if __name__ == "__main__":
    main()
