"""The wheel, installed on its own outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import TABLE, WEIGHTS, write_model

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_runs_a_model_with_only_its_dependencies_and_no_c_compiler(tmp_path):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*command, **environment):
        subprocess.run(command, cwd=tmp_path, env={**clean, **environment}, check=True)

    programs = f"{tmp_path}/venv/bin"
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    call(sys.executable, "-m", "venv", "venv")
    call(f"{programs}/pip", "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl"))
    write_model(tmp_path / "model.onnx")

    call("tensorweld", "run", "model.onnx", "--shape", "ids=1x32", "-o", "out.npz", PATH=programs)
    expected = np.broadcast_to(np.tanh(TABLE[0] @ WEIGHTS), (1, 32, 7))
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], expected, atol=1e-6)
    call("tensorweld", "explain", "model.onnx", "--html", "page.html", PATH=programs)
    assert list(tmp_path.glob("venv/lib/*/site-packages/tensorweld/py.typed"))
