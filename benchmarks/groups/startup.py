"""Start-up time and peak memory. Every reading comes from a new process."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.exports import MODELS, OCR
from benchmarks.processes import reading, run_fresh, scratch
from benchmarks.workload import OURS, Call, Group, Row

_SOURCES = MODELS | OCR
_TENTH = "a tenth of the size"


def _cold(unit: str, *job: object) -> Call:
    return lambda: reading(unit, run_fresh(*job))


def files_of(model: str) -> tuple[Path, Path]:
    feeds = Path(scratch().name, f"{model}.npz")
    np.savez(feeds, **_SOURCES[model].feeds())
    return _SOURCES[model].path(), feeds


def on_model(model: str, unit: str, *job: str) -> Callable[[], Call]:
    return lambda: _cold(unit, *job, *files_of(model))


def _saved_minilm() -> Call:
    import tensorweld as tw

    model, feeds = files_of("minilm")
    tw.compile(model).save(saved := Path(scratch().name, "minilm.tw"))
    return _cold("s", "saved_model", saved, feeds)


_run_once = cache(run_fresh)


def _ten_times(name: str, job: str, size: int, unit: str) -> Row:
    """The rows for time and for memory read the same two runs."""

    def engine(size: int) -> Callable[[], Call]:
        return lambda: lambda: reading(unit, _run_once(job, size))

    engines = {_TENTH: engine(size // 10), OURS: engine(size)}
    return Row(name, engines, target=12, unit=unit, most_rounds=1)


_minilm_row = partial(Row, unit="s", setup=MODELS["minilm"].path, most_rounds=3)
_ONNX_RUNTIME = on_model("minilm", "s", "peer_model", "onnx_runtime")

GROUP = Group(
    "Start-up and memory",
    [
        _minilm_row(
            "import to first MiniLM result: saved file",
            {"ONNX Runtime": _ONNX_RUNTIME, OURS: _saved_minilm},
            target=1.5,
        ),
        Row(
            "import to first call of a one-kernel function",
            {
                "JAX": partial(_cold, "s", "one_kernel", "jax"),
                "Inductor": partial(_cold, "s", "one_kernel", "inductor"),
                OURS: partial(_cold, "s", "one_kernel", "ours"),
            },
            context=["Inductor"],
            target=1 / 3,
            unit="s",
        ),
        Row(
            "peak memory on SmolLM2 with compilation",
            {
                "ONNX Runtime": on_model("smollm2", "MB", "peer_model", "onnx_runtime"),
                OURS: on_model("smollm2", "MB", "compiled_model"),
            },
            target=1,
            unit="MB",
            setup=MODELS["smollm2"].path,
            most_rounds=1,
        ),
        _ten_times("a chain of 50,000 nodes: time to the first result", "long_chain", 50_000, "s"),
        _ten_times("a chain of 50,000 nodes: peak memory", "long_chain", 50_000, "MB"),
        _ten_times("softmax of 1 GB: time to the first result", "many_rows", 250_000, "s"),
        _ten_times("softmax of 1 GB: peak memory", "many_rows", 250_000, "MB"),
    ],
    as_cost=True,
)
