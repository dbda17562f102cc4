"""Rows that time generation, or read its memory or the error of its logits."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path

from benchmarks.language.engines import ENGINES, TOKENS, counting_prompt
from benchmarks.language.files import Quantised, distance
from benchmarks.processes import reading, run_fresh
from benchmarks.workload import OURS, Call, Reading, Row, Work

SHORT, LONG = 128, 1920
_LLAMA_CPP = [name for name in ENGINES if name.startswith("llama.cpp")]

_token_readings: dict[int, deque[Reading]] = defaultdict(deque)
"""By the prompt's length. A prompt's row leaves them for the next row, to spare it the prompt."""


def _file(model: Quantised, engine: str) -> Path:
    return model.gguf() if engine in _LLAMA_CPP else model.onnx()


@lru_cache(maxsize=1)
def _warmed_up(model: Quantised, engine: str):
    loaded = ENGINES[engine](_file(model, engine))
    list(loaded.tokens(counting_prompt(SHORT)))
    return loaded


def _time_prompt(model: Quantised, engine: str, length: int) -> Reading:
    loaded, prompt = _warmed_up(model, engine), counting_prompt(length)
    start = time.perf_counter()
    first = next(tokens := loaded.tokens(prompt))
    middle = time.perf_counter()
    later = list(tokens)
    each = (time.perf_counter() - middle) / len(later)
    _token_readings[length].append(Reading(each * 1e3, [[later]]))
    return Reading((middle - start) * 1e3, [first])


def _time_token(model: Quantised, engine: str, length: int) -> Reading:
    if not _token_readings[length]:
        _time_prompt(model, engine, length)
    return _token_readings[length].popleft()


def _token_work(model: Quantised, length: int) -> Work:
    """A token reads each weight once, and the keys and values so far as float32."""
    import onnx

    stored = onnx.load(model.onnx(), load_external_data=False).graph.initializer
    weights = sum(
        onnx.external_data_helper.ExternalDataInfo(x).length or 0
        for x in stored
        if not x.name.endswith("_cache")
    )
    position = 2 * 4 * math.prod(model.cache_sizes())
    return Work(0, weights + position * (length + TOKENS // 2))


def _row(name: str, model: Quantised, read: Callable[[str], Reading], **fields) -> Row:
    def prepare(engine: str) -> Call:
        return partial(read, engine)

    engines = {engine: partial(prepare, engine) for engine in ENGINES}
    return Row(name, engines, tolerance=0, setup=model.gguf, **fields)


def time_rows(model: Quantised, length: int, **fields) -> list[Row]:
    prompt, token = (partial(read, model, length=length) for read in (_time_prompt, _time_token))
    work = partial(_token_work, model, length)
    return [
        _row(f"prompt of {length:,}", model, prompt, **fields),
        _row(f"a token after {length:,}", model, token, work=work, **fields),
    ]


@cache
def _generate_afresh(model: Quantised, engine: str, run: int) -> Reading:
    """Run 0 finds the cache empty, and leaves it warm. Only we have one."""
    if run and engine != OURS:
        return _generate_afresh(model, engine, 0)
    if run:
        _generate_afresh(model, engine, 0)
    return reading("MB", run_fresh("generation", engine, _file(model, engine), LONG, warm=True))


def memory_row(name: str, model: Quantised, warm: bool, **fields) -> Row:
    read = partial(_generate_afresh, model, run=int(warm))
    return _row(name, model, read, unit="MB", context=["GenAI"], most_rounds=1, **fields)


def distance_row(name: str, model: Quantised, **fields) -> Row:
    def read(engine: str) -> Reading:
        ids = model.sample_text(2 * SHORT)
        logits = ENGINES[engine](_file(model, engine)).logits(ids)
        return Reading(distance(logits, model.logits(ids, in_floats=True)), [])

    return _row(name, model, read, unit="RMS", context=_LLAMA_CPP, most_rounds=1, **fields)
