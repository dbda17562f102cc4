"""`tensorweld generate`: a language model's answer, printed as it comes."""

import io
import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import tensorweld as tw
from tensorweld.printable import printable

# Every control character but the tab and the line feed.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    source: Annotated[
        str, Argument(metavar="MODEL", help="A model's folder, its file, or hf://owner/repo.")
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message.")],
    file: Annotated[
        str | None, Option(metavar="NAME", help="Which model, if the folder has several.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after this many tokens.")] = 512,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many tokens.")] = None,
    top_p: Annotated[
        float | None, Option(min=0, max=1, help="Draw from this share of the probability.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the draws repeatable.")] = None,
    threads: Annotated[int | None, Option(min=1, help="Use at most this many threads.")] = None,
    precision: Annotated[
        str | None, Option(metavar="bfloat16", help="What products round their operands to.")
    ] = None,
) -> None:
    """Answer a prompt with a language model."""
    from tensorweld.cli.session import Flags, compiled
    from tensorweld.generation.folder import ModelFolder
    from tensorweld.generation.text import TextCodec

    folder = ModelFolder(source, file)
    codec = TextCodec(folder)
    ids, ends = codec.encode(prompt, system, raw), codec.end_tokens()
    model = compiled(folder.model, {}, Flags(threads, precision=precision))
    seconds: list[float] = []
    tokens = tw.generate(model, ids, max_new_tokens, temperature, top_k, top_p, seed, ends)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for piece in codec.decode(_timed(tokens, seconds), ids):
        print(_CONTROLS.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    print(flush=True)
    print(_summary(len(ids), seconds), file=sys.stderr)
    if len(seconds) == max_new_tokens:
        print("Stopped by --max-new-tokens.", file=sys.stderr)
    elif model.context_length and len(ids) + len(seconds) > model.context_length:
        print(f"Stopped at the context length, {model.context_length} tokens.", file=sys.stderr)


def _timed(tokens: Iterator[int], seconds: list[float]) -> Iterator[int]:
    """Notes how long each token took, without the time spent on printing it."""
    start = time.perf_counter()
    for token in tokens:
        seconds.append(time.perf_counter() - start)
        yield token
        start = time.perf_counter()


def _summary(prompt_length: int, seconds: list[float]) -> str:
    if not seconds:
        return f"Prompt: {prompt_length} tokens. The model ended its answer at once: 0 tokens/s."
    later = seconds[1:] or seconds
    return (
        f"Prompt: {prompt_length} tokens in {seconds[0]:.2f} s. "
        f"Answer: {len(seconds)} tokens at {len(later) / sum(later):.1f} tokens/s."
    )
