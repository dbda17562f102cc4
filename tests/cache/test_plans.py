"""A graph that has been compiled before, in any process, is neither fused nor scheduled again."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import pipeline
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder

PROGRAM = """
import sys
import numpy as np
import tensorweld as tw
from tensorweld import pipeline

if sys.argv[2] == "warm":
    pipeline.partition = None
if sys.argv[1] == "jit":
    def f(x):
        return np.tanh(x @ np.arange(35.0).reshape(7, 5) / 99).sum(1)
    x, jitted = np.linspace(-1, 1, 21).reshape(3, 7), tw.jit(f)
    for y in (x, x[:2]):
        np.testing.assert_allclose(jitted(y), f(y))
else:
    import torch
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.GELU()), torch.ones(3, 7)
    torch.compile(module, backend="tensorweld", dynamic=True)(x).sum().backward()
    with torch.no_grad():
        frozen = torch.compile(module, backend="tensorweld", options={"freeze": True})
        torch.testing.assert_close(frozen(x), module(x))
assert ("tensorweld.backends.cpu.schedule" in sys.modules) == (sys.argv[2] == "cold")
"""


@pytest.mark.parametrize("front_end", ["jit", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_second_process_skips_fusion_and_scheduling(front_end, tmp_path):
    settings = os.environ | {"TENSORWELD_CACHE_DIR": str(tmp_path)}
    for start in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", PROGRAM, front_end, start], env=settings, check=True)


def dense(weight):
    x = placeholder("x", np.float32, ("n", len(weight)))
    return tw.compile(Graph([x], [x @ constant(weight)]))


def test_a_cached_plan_packs_the_weights_again_and_holds_none(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    weight, x = np.random.default_rng(0).random((2, 701, 701), np.float32)
    cold = dense(weight)
    assert sum(path.stat().st_size for path in tmp_path.glob("plans/*")) < weight.nbytes / 8
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "partition", None)
        warm = dense(weight.copy())
        assert warm(x[:5]).tobytes() == cold(x[:5]).tobytes()
    assert str(warm.report()) == str(cold.report())
    assert warm.verify({"x": x}).ok


def test_weights_that_differ_in_one_bit_share_no_plan():
    """The first are kept at half the size, which would lose that bit."""
    narrow = np.ones((131, 257), np.float32)
    other = narrow.copy()
    other[-1, -1] = np.nextafter(np.float32(1), np.float32(2))
    identity = np.eye(131, dtype=np.float32)
    for weight in (narrow, other, other.T.copy().T):
        np.testing.assert_array_equal(dense(weight)(identity), weight)
