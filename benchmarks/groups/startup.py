"""Start-up time and peak memory. Every reading comes from a new process."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.exports import MODELS
from benchmarks.workload import OURS, Call, Group, Reading, Row

_TENTH = "a tenth of the size"


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tensorweld-startup-")


@cache
def _compile_bytecode() -> None:
    """pip did this for the peers when it installed them, but does not for a checkout."""
    import tensorweld

    compileall.compile_dir(Path(tensorweld.__file__).parent, quiet=1)


def _run(*job: object, warm: bool = False) -> dict[str, np.ndarray]:
    """Run a job of benchmarks.fresh, with empty caches unless `warm`."""
    _compile_bytecode()
    with tempfile.TemporaryDirectory() as folder:
        caches = _scratch().name if warm else folder
        output = Path(folder, "output.npz")
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.fresh", job[0], output, *map(str, job[1:])],
            env={
                **os.environ,
                "TENSORWELD_CACHE_DIR": f"{caches}/tensorweld",
                "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            },
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"status {done.returncode}: {done.stderr[-250:]}")
        with np.load(output) as arrays:
            return dict(arrays)


def _reading(unit: str, arrays: dict[str, np.ndarray]) -> Reading:
    return Reading(float(arrays[unit]), [x for name, x in arrays.items() if name.startswith("arr")])


def _cold(unit: str, *job: object) -> Call:
    return lambda: _reading(unit, _run(*job))


def _files(model: str) -> tuple[Path, Path]:
    feeds = Path(_scratch().name, f"{model}.npz")
    np.savez(feeds, **MODELS[model].feeds())
    return MODELS[model].path(), feeds


def _on_model(model: str, unit: str, *job: str) -> Callable[[], Call]:
    return lambda: _cold(unit, *job, *_files(model))


def _inductor_minilm() -> Call:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    return _cold("s", "inductor_model", repository, _files("minilm")[1])


def _warm_minilm() -> Call:
    run = partial(_run, "compiled_model", *_files("minilm"), warm=True)
    run()
    return lambda: _reading("s", run())


def _saved_minilm() -> Call:
    import tensorweld as tw

    model, feeds = _files("minilm")
    tw.compile(model).save(saved := Path(_scratch().name, "minilm.tw"))
    return _cold("s", "saved_model", saved, feeds)


_run_once = cache(_run)


def _ten_times(name: str, job: str, size: int, unit: str) -> Row:
    """The rows for time and for memory read the same two runs."""

    def engine(size: int) -> Callable[[], Call]:
        return lambda: lambda: _reading(unit, _run_once(job, size))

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
