"""`generate`: the loop that feeds a decoder its own choices."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import InputError
from tensorweld.generation.arguments import whole_number
from tensorweld.generation.decoder import Decoder
from tensorweld.generation.sampling import Sampler
from tensorweld.ir.dtype import Array
from tensorweld.model import Model


def generate(
    model: Model,
    prompt: Sequence[int] | Array,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Iterable[int] | int = (),
) -> Iterator[int]:
    """The ids of the tokens that follow `prompt`, each computed when it is asked for.

    A `temperature` of 0 takes the likeliest token. Any other draws one: from the `top_k`
    likeliest, and of those from the fewest whose probabilities add up to `top_p`. It ends after
    `max_new_tokens`, at the end of the model's context, or at an id in `stop`, which is left out.
    """
    sampler = Sampler(temperature, top_k, top_p, seed)
    count = whole_number("max_new_tokens", max_new_tokens, least=0)
    stops = stop if isinstance(stop, Iterable) else [stop]
    ends = {whole_number("Each token id in stop", token, least=0) for token in stops}
    decoder = Decoder(model)
    ids = _prompt_ids(prompt, decoder.vocabulary)
    if (context := model.context_length) is not None:
        if len(ids) > context:
            raise InputError(
                f"The prompt has {len(ids)} tokens, but the model's context length is {context}. "
                "Shorten the prompt."
            )
        count = min(count, context - len(ids) + 1)  # The last token is never fed back.

    def tokens(new: Sequence[int]) -> Iterator[int]:
        if count:
            decoder.start(len(new) + count - 1)
        for _ in range(count):
            if (token := sampler.choose(decoder.logits_after(new))) in ends:
                return
            yield token
            new = [token]

    return tokens(ids)


def _prompt_ids(prompt: Any, vocabulary: int | None) -> list[int]:
    try:
        ids = np.asarray(list(prompt) if isinstance(prompt, Iterator) else prompt)
    except ValueError:
        raise InputError("The prompt must be one sequence of token ids, not several.") from None
    if not ids.size:
        raise InputError("The prompt is empty. Give at least one token, such as the start token.")
    if ids.dtype.kind not in "iu":
        raise InputError(
            f"The prompt must be token ids, not {prompt!r:.60}. A tokenizer makes them from text."
        )
    if ids.shape not in ((ids.size,), (1, ids.size)):
        raise InputError(f"The prompt must be one sequence of token ids, not of shape {ids.shape}.")
    if ids.min() < 0:
        raise InputError(f"The prompt holds {ids.min()}, but no token id is negative.")
    if vocabulary is not None and ids.max() >= vocabulary:
        raise InputError(
            f"The prompt holds the id {ids.max()}, but the model's vocabulary has {vocabulary} "
            "tokens. Use the model's own tokenizer."
        )
    return list(ids.ravel().tolist())
