"""Start-up time and peak memory. Every reading comes from a new process."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.exports import MODELS
from benchmarks.processes import reading, run_fresh, scratch
from benchmarks.workload import OURS, Call, Group, Row

_TENTH = "a tenth of the size"


def _cold(unit: str, *job: object) -> Call:
    return lambda: reading(unit, run_fresh(*job))


def _files(model: str) -> tuple[Path, Path]:
    feeds = Path(scratch().name, f"{model}.npz")
    np.savez(feeds, **MODELS[model].feeds())
    return MODELS[model].path(), feeds


def _on_model(model: str, unit: str, *job: str) -> Callable[[], Call]:
    return lambda: _cold(unit, *job, *_files(model))


def _inductor_minilm() -> Call:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    return _cold("s", "inductor_model", repository, _files("minilm")[1])


def _warm_minilm() -> Call:
    run = partial(run_fresh, "compiled_model", *_files("minilm"), warm=True)
    run()
    return lambda: reading("s", run())


def _saved_minilm() -> Call:
    import tensorweld as tw

    model, feeds = _files("minilm")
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
_ONNX_RUNTIME = _on_model("minilm", "s", "peer_model", "onnx_runtime")

GROUP = Group(
    "Start-up and memory",
    [
        _minilm_row(
            "import to first MiniLM result: empty cache",
            {
                "ONNX Runtime": _ONNX_RUNTIME,
                "OpenVINO": _on_model("minilm", "s", "peer_model", "openvino"),
                "Inductor": _inductor_minilm,
                OURS: _on_model("minilm", "s", "compiled_model"),
            },
            context=["ONNX Runtime", "Inductor"],
            target=4,
        ),
        _minilm_row(
            "import to first MiniLM result: warm cache",
            {"ONNX Runtime": _ONNX_RUNTIME, OURS: _warm_minilm},
            target=1.5,
        ),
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
                "ONNX Runtime": _on_model("smollm2", "MB", "peer_model", "onnx_runtime"),
                OURS: _on_model("smollm2", "MB", "compiled_model"),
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
