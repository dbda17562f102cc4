"""Each engine as greedy tokens after a prompt, and as the logits of every position of a text."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import OURS

TOKENS = 49
"""The first, which ends the prompt's time, and those whose mean time is taken."""
_ROOM = 2048
# "10, 11, ... 41, " in SmolLM2's tokens.
_COUNTING = [token for n in range(10, 42) for token in (32 + n // 10, 32 + n % 10, 28, 216)]


def counting_prompt(length: int) -> list[int]:
    """It ends in counting, which a model is so sure to go on with that rounding changes nothing."""
    filler = np.random.default_rng(0).integers(1000, 20000, length - len(_COUNTING))
    return [*filler.tolist(), *_COUNTING]


def _threads() -> int:
    return len(os.sched_getaffinity(0))


class Ours:
    def __init__(self, path: Path) -> None:
        import tensorweld as tw

        self._model = tw.compile(path)
        self.tokens = partial(tw.generate, self._model, max_new_tokens=TOKENS)

    def logits(self, ids: list[int]) -> np.ndarray:
        feeds = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
        return self._model.state().run(feeds)["logits"][0]


class GenAI:
    def __init__(self, path: Path) -> None:
        import onnxruntime_genai

        self._library = onnxruntime_genai
        config = onnxruntime_genai.Config(str(path.parent))
        options = f'{{"session_options": {{"intra_op_num_threads": {_threads()}}}}}'
        config.overlay(f'{{"model": {{"decoder": {options}}}}}')
        self._model = onnxruntime_genai.Model(config)

    def _after(self, ids: list[int]):
        parameters = self._library.GeneratorParams(self._model)
        # It sizes its cache by this, which is otherwise the whole context.
        parameters.set_search_options(do_sample=False, max_length=len(ids) + TOKENS)
        generator = self._library.Generator(self._model, parameters)
        generator.append_tokens(ids)
        return generator

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        generator = self._after(prompt)
        for _ in range(TOKENS):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._after(ids).get_output("logits")[0]


class LlamaCpp:
    """Through its C interface, because the file has no tokenizer."""

    def __init__(self, path: Path, flash_attention: bool) -> None:
        import llama_cpp

        self._library = llama_cpp
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = _ROOM
        options.n_threads = options.n_threads_batch = _threads()
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_ROOM, 0, 1)

    def _decode(self, ids: list[int], start: int, wanted: int) -> np.ndarray:
        """The logits of the last `wanted` positions."""
        library, batch = self._library, self._batch
        if start == 0:
            library.llama_memory_clear(library.llama_get_memory(self._context), False)
        batch.n_tokens = len(ids)
        for place, token in enumerate(ids):
            batch.token[place], batch.pos[place] = token, start + place
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            batch.logits[place] = place >= len(ids) - wanted
        if status := library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = library.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (wanted, self._vocabulary))

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        new, start = prompt, 0
        for _ in range(TOKENS):
            token = int(self._decode(new, start, 1).argmax())
            yield token
            new, start = [token], start + len(new)

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._decode(ids, 0, len(ids)).copy()


# Which of llama.cpp's two attentions is the faster depends on the processor and the length.
ENGINES = {
    "GenAI": GenAI,
    "llama.cpp": partial(LlamaCpp, flash_attention=False),
    "llama.cpp, flash attention": partial(LlamaCpp, flash_attention=True),
    OURS: Ours,
}
