"""Readings from a new process, which runs one job of benchmarks.fresh."""

import compileall
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.workload import Reading


@cache
def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tensorweld-startup-")


@cache
def _compile_bytecode() -> None:
    """pip did this for the peers when it installed them, but does not for a checkout."""
    import tensorweld

    compileall.compile_dir(Path(tensorweld.__file__).parent, quiet=1)


def run_fresh(*job: object, warm: bool = False) -> dict[str, np.ndarray]:
    """Run a job of benchmarks.fresh, with empty caches unless `warm`."""
    _compile_bytecode()
    with tempfile.TemporaryDirectory() as folder:
        caches = scratch().name if warm else folder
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


def reading(unit: str, arrays: dict[str, np.ndarray]) -> Reading:
    return Reading(float(arrays[unit]), [x for name, x in arrays.items() if name.startswith("arr")])
