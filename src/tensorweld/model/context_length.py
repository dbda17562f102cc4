"""The most tokens that a language model takes, by its own tables or else its configuration."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorweld.errors import MALFORMED, ModelError

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.source import SourceGraph

_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


def context_length(
    graph: SourceGraph, source: object, fetch: Callable[[str], Path] | None
) -> int | None:
    """`source` is the model's path, if it has one, and `fetch` downloads a file beside it."""
    from tensorweld.frontends.onnx.positions import positions_in_tables

    names = {x.name for x in (*graph.inputs, *graph.outputs)}
    if not {"input_ids", "logits"} <= names:
        return None
    if (positions := positions_in_tables(graph)) or not isinstance(source, Path):
        return positions
    above = ["../config.json"] if source.absolute().parent.name == "onnx" else []
    for name in ("genai_config.json", "config.json", *above):
        # A model runs without these files, so one that is missing or broken only says nothing.
        with contextlib.suppress(OSError, ModelError, RecursionError, *MALFORMED):
            config = json.loads((fetch(name) if fetch else source.parent / name).read_bytes())
            for section in (config, config.get("model", {}), config.get("text_config", {})):
                for length in map(section.get, _KEYS):
                    if type(length) is int and length > 0:
                        return length
    return None
