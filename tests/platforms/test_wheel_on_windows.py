"""The wheel, installed under wine, against this Linux."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

ROOT = Path(__file__).parents[2]
EMBED = """
import sys, numpy as np, tensorweld as tw
ids = np.random.default_rng(0).integers(1000, 20000, (3, 47))
model = tw.compile(sys.argv[1], threads=2)
np.save(sys.argv[2], model(ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0))
"""


@pytest.mark.models
def test_minilm_has_the_same_bits_and_the_demo_runs(request, tmp_path):
    if not (windows := request.config.getoption("windows")):
        pytest.skip("It needs --windows.")
    files = ("onnx/model.onnx", "tokenizer.json")
    model, _ = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in files)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": constants.HF_HUB_CACHE}

    def run(*command):
        environment = {**os.environ, **offline, "PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(command, env=environment, input=b"", capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    run(windows, "-m", "pip", "install", "--no-index", "--no-deps", wheel, "-t", tmp_path / "site")
    run(windows, "-c", EMBED, model, tmp_path / "windows.npy")
    run(sys.executable, "-c", EMBED, model, tmp_path / "linux.npy")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{x}.npy") for x in ("windows", "linux")))
    shown = run(windows, ROOT / "examples/demo.py")
    assert b"fused into" in shown
    assert b"could not be reached" not in shown
