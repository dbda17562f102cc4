"""Models from transformers under torch.compile, beside eager mode and Inductor."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import OURS, Call, Group, Reading, Row

_MINILM, _RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"


def _load(repository: str, shape: tuple[int, ...]):
    import torch
    import transformers

    torch.manual_seed(0)
    # In eval mode for training too: dropout would keep the engines' results from being compared.
    model = transformers.AutoModel.from_pretrained(repository).eval()
    if repository == _RESNET:
        return model, {"pixel_values": torch.randn(shape)}
    ids = torch.randint(1000, 20000, shape)
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _compiled(model, engine: str, freeze: bool):
    import torch

    torch.compiler.reset()
    if engine == "eager":
        return model
    if engine == OURS:
        return torch.compile(model, backend="tensorweld", options={"freeze": freeze})
    import torch._inductor.config

    torch._inductor.config.freezing = freeze
    return torch.compile(model)


def _inference(repository: str, shape: tuple[int, ...], engine: str) -> Call:
    import torch

    model, feeds = _load(repository, shape)
    model = _compiled(model, engine, freeze=True)
    return torch.no_grad()(lambda: model(**feeds).last_hidden_state)


def _training(repository: str, shape: tuple[int, ...], engine: str) -> Call:
    import torch

    model, feeds = _load(repository, shape)
    matrices = [p for p in model.encoder.parameters() if p.dim() > 1]
    forward = _compiled(model, engine, freeze=False)

    @torch.enable_grad()
    def step():
        model.zero_grad()
        forward(**feeds).last_hidden_state.square().mean().backward()
        return [p.grad for p in matrices]

    return step


_WORKLOADS: dict[str, Callable[[str], Call]] = {
    "MiniLM 1x128": partial(_inference, _MINILM, (1, 128)),
    "ResNet-50 1x3x224x224": partial(_inference, _RESNET, (1, 3, 224, 224)),
    "MiniLM forward and backward 4x64": partial(_training, _MINILM, (4, 64)),
}


def _first_result(workload: str, engine: str) -> Reading:
    """Time the first call in a new process with empty caches. Loading the model is not counted."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TENSORWELD_CACHE_DIR": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": folder}
        output = Path(folder, "output.npz")
        command = [sys.executable, "-m", __name__, workload, engine, output]
        subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
        with np.load(output) as arrays:
            return Reading(float(arrays["seconds"]), arrays["result"])


def _cold(workload: str, engine: str) -> Call:
    return partial(_first_result, workload, engine)


GROUP = Group(
    "torch.compile",
    [
        *(
            Row(name, {e: partial(prepare, e) for e in ("eager", "Inductor", OURS)}, target=1.1)
            for name, prepare in _WORKLOADS.items()
        ),
        *(
            Row(
                f"first result, empty cache: {name}",
                {engine: partial(_cold, name, engine) for engine in ("Inductor", OURS)},
                target=2,
                in_mean=False,
                unit="s",
                most_rounds=1,
            )
            for name in _WORKLOADS
        ),
    ],
    target=1.3,
)

if __name__ == "__main__":
    call = _WORKLOADS[sys.argv[1]](sys.argv[2])
    start = time.perf_counter()
    result = call()[0]
    np.savez(sys.argv[3], seconds=time.perf_counter() - start, result=result)
