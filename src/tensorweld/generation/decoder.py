"""A model seen as a decoder: what exporters call its inputs, and what each step feeds them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.frontends.signature import Spec
from tensorweld.ir.dtype import Array
from tensorweld.model import Model

# Long enough that reading the weights once more costs nothing, and it bounds the activations.
CHUNK = 512
# `max_new_tokens` may stand for "no limit". Beyond this many positions the cache grows as needed.
_MOST_RESERVED = 8192
_PAST, _PRESENT = "past_key_values", "present"


class _Step(NamedTuple):
    """One call, which takes the positions from `start` to `end`."""

    ids: Sequence[int]
    start: int
    end: int


_FEEDS: dict[str, Callable[[_Step], Any]] = {
    "input_ids": lambda step: step.ids,
    "attention_mask": lambda step: 1,
    "position_ids": lambda step: np.arange(step.start, step.end),
    "cache_position": lambda step: np.arange(step.start, step.end),
    "use_cache_branch": lambda step: step.start > 0,
    "num_logits_to_keep": lambda step: 1,
}


class Decoder:
    """Decodes one sequence. It refuses a model that is no decoder when it is made."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"generate takes a model from tw.compile or tw.load, not a {type(model).__name__}."
            )
        self._model = model
        outputs = {x.name: x for x in model.outputs}
        pairs = {x.name: x.name.replace(_PAST, _PRESENT, 1) for x in model.inputs}
        self._pairs = {k: v for k, v in pairs.items() if k.startswith(_PAST) and v in outputs}
        self._inputs = {x.name: x for x in model.inputs if x.name not in self._pairs}
        self._require_signature(outputs.get("logits"))
        self.vocabulary = _fixed(outputs["logits"], -1)
        batches = (_fixed(x, 0) for x in model.inputs if len(x.shape or ()) > 1)
        self._batch = next(filter(None, batches), None)
        self._width = _fixed(self._inputs["input_ids"], 1)
        if self._width and (self._width > 1 or not self._pairs):
            raise UnsupportedError(
                f"The model takes exactly {self._width} tokens a call. To generate, export it "
                "with a symbolic sequence length."
            )
        if not self._pairs and not self._batch:
            self._require_causal()

    def start(self, positions: int) -> None:
        """Begin a sequence that may grow to this length."""
        capacity = min(positions, _MOST_RESERVED)
        self._state = self._model.state(self._pairs, capacity=capacity, last=["logits"])
        self._ids: list[int] = []

    def logits_after(self, new: Sequence[int]) -> Array:
        """Add tokens to the sequence, and give the logits of the one that follows."""
        seen = len(self._ids) if self._pairs else 0
        self._ids += new
        # A merged decoder's branch with a cache may be traced for one token, with no causal mask.
        in_chunks = self._pairs and "use_cache_branch" not in self._inputs
        chunk = self._width or (CHUNK if in_chunks else len(self._ids))
        for start in range(seen, len(self._ids), chunk):
            ids = self._ids[start : start + chunk]
            step = _Step(ids, start, start + len(ids))
            logits: Array = self._state.run(self._feeds(step, self._batch or 1))["logits"]
        return logits.reshape(-1, logits.shape[-1])[-1]  # type: ignore[no-any-return]

    def _feeds(self, step: _Step, batch: int) -> dict[str, Array]:
        feeds = {}
        for name, spec in self._inputs.items():
            length = step.end if name == "attention_mask" else step.end - step.start
            if name in ("use_cache_branch", "num_logits_to_keep"):
                shape = (1,) * len(spec.shape or ())
            else:
                shape = (length,) if name == "cache_position" else (batch, length)
            feeds[name] = np.full(shape, _FEEDS[name](step), spec.dtype)
        return feeds

    def _require_signature(self, logits: Spec | None) -> None:
        if "input_ids" not in self._inputs:
            self._refuse("it has no input 'input_ids'")
        if logits is None:
            self._refuse("it has no output 'logits'")
        if logits.shape is not None and len(logits.shape) != 3:
            self._refuse(f"its output {logits} is not of shape (batch, length, vocabulary)")
        if others := [name for name in self._inputs if name not in _FEEDS]:
            self._refuse(f"it needs the input {others[0]!r}, which a prompt does not give")
        for name in ("input_ids", "attention_mask", "position_ids"):
            if (x := self._inputs.get(name)) and x.shape is not None and len(x.shape) != 2:
                self._refuse(f"its input {x} is not of shape (batch, length)")

    def _require_causal(self) -> None:
        """An encoder with a head for each token has the signature of a decoder with no cache.

        The two sequences share a call, and so also any scales of dynamic quantisation.
        """
        feeds = self._feeds(_Step([0, 0], 0, 2), batch=2)
        feeds["input_ids"][1, 1] = 1
        if "num_logits_to_keep" not in feeds:
            one, other = self._model.run(feeds)["logits"][:, 0].astype(np.float32)
            if (abs(one - other) > 1e-3 * abs(one).max()).any():
                self._refuse("its logits for a token depend on later tokens, as an encoder's do")

    def _refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"This model is not a decoder that can generate text: {reason}.")


def _fixed(spec: Spec, axis: int) -> int | None:
    size = spec.shape[axis] if spec.shape else None
    return size if isinstance(size, int) else None
