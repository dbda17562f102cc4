import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def demo(**environment):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"],
        env={**os.environ, "PYTHONPATH": str(ROOT / "src"), "COLUMNS": "120", **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"fused into \d+ kernels", done.stdout)
    cosines = np.float32(re.findall(r"│ (-?\d\.\d\d) ", done.stdout)).reshape(5, 5)
    assert cosines.diagonal().tolist() == [1] * 5
    return done.stdout, (cosines - 2 * np.eye(5)).argmax(axis=1).tolist()


def test_without_the_hub_it_says_so_and_runs_the_built_in_model(tmp_path):
    output, nearest = demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "could not be reached" in output
    assert nearest[:2] == [1, 0]


@pytest.mark.models
def test_minilm_pairs_the_sentences_that_mean_the_same():
    output, nearest = demo()
    assert "could not be reached" not in output
    assert nearest[:4] == [1, 0, 3, 2]
