"""How far the task lists let a model use many threads. This is arithmetic, and times nothing.

A launch ends when its busiest thread does, so the launches' longest chains add up. Barriers, memory
and the packing that tasks repeat are left out, so a machine will do worse.
"""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import tensorweld as tw
from benchmarks.exports import MODELS, Feeds, image_feeds
from benchmarks.language.files import SMALL
from benchmarks.language.llama import Llama
from tensorweld.backends.cpu.convention import NativeKernel
from tensorweld.backends.cpu.grid import Launch, cut
from tensorweld.plan.executable import Executable
from tensorweld.plan.sizes import evaluator_of

THREADS = 16, 64


def _tasks(launch: Launch, sweeps: list[Any]) -> Iterator[float]:
    """The work of each, in order."""
    work = sum(x[0] for x in sweeps[launch.first_sweep :][: launch.sweep_count])
    for _ in range(launch.groups):
        for row in range(0, launch.period, launch.tile_rows):
            for column in range(0, launch.columns, launch.column_chunk):
                share = min(launch.column_chunk, launch.columns - column) / launch.columns
                yield work * min(launch.tile_rows, launch.period - row) * share


def _launches(grid: Any, threads: int) -> Iterator[tuple[float, float]]:
    """For each: all its work, and that of its busiest thread."""
    for launch in cut(grid, threads):
        busy = [0.0] * launch.threads
        for work in _tasks(launch, grid[3]):
            heapq.heapreplace(busy, busy[0] + work)
        yield sum(busy), max(busy)


def grids_of(call: Callable[[], object]) -> list[Any]:
    """Those of the kernels that a call runs, at its sizes."""
    spy = patch.object(
        Executable, "run_on_device", autospec=True, side_effect=Executable.run_on_device
    )
    with spy as run:
        call()
    executable, arrays = run.call_args.args
    compilation, (sizes, _) = executable.select(arrays)
    [code] = [part.work.code for part in compilation.plan.layout.parts]
    grids = evaluator_of(code.grids, list(sizes))(*sizes.values())
    return [grids[x.grid] for x in code.kernels if isinstance(x, NativeKernel)]


def efficiency(grids: list[Any], threads: int) -> float:
    work, chain = np.sum([x for grid in grids for x in _launches(grid, threads)], axis=0)
    return float(work / chain / threads)


def model_call(source: Any, feeds: Feeds) -> Callable[[], object]:
    model = tw.compile(source, shapes={name: x.shape for name, x in feeds.items()})
    return partial(model.run, feeds)


def token_call(source: Any, past: int = 128) -> Callable[[], object]:
    state = tw.compile(source).state()

    def step(new: int, total: int) -> object:
        ids, mask = np.ones((1, new), np.int64), np.ones((1, total), np.int64)
        return state.run({"input_ids": ids, "attention_mask": mask})

    step(past, past)
    return partial(step, 1, past + 1)


_ROWS = {
    "MiniLM 8x128": lambda: model_call(MODELS["minilm"].path(), MODELS["minilm"].feeds(batch=8)),
    "ResNet-50 1x3x224x224": lambda: model_call(MODELS["resnet50"].path(), image_feeds()),
    "SmolLM2-135M in 4 bits, a token after 128": lambda: token_call(SMALL.onnx()),
    "Llama-3.2-1B's shape in 4 bits, a token after 128": lambda: token_call(
        Llama(16, 2048, 8192, 32, 8, 128256).onnx("float16", bits=4, level=4)
    ),
}

if __name__ == "__main__":
    print(
        "| Workload |", *(f"{n} threads |" for n in THREADS), "\n| --- |" + " --: |" * len(THREADS)
    )
    for name, prepare in _ROWS.items():
        grids = grids_of(prepare())
        print(f"| {name} |", *(f"{efficiency(grids, n):.0%} |" for n in THREADS), flush=True)
