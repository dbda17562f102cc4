"""`precision="bfloat16"` from each front end, and programs that are bfloat16 already."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products.instructions import quickest
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, constant, placeholder
from tensorweld.options import Options
from tensorweld.passes.runner import graph_pass
from tensorweld.pipeline import optimised
from tests.backends.cpu.test_other_targets import pretend

X, W = (np.random.default_rng(0).standard_normal(x, np.float32) for x in ((19, 45), (45, 13)))


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-5)


@pytest.fixture
def unit(monkeypatch):
    if not quickest(llvm.host_target(), DType.BFLOAT16):
        pretend(monkeypatch, 32, "vdpbf16ps")


def test_only_the_operands_of_products_are_rounded(unit):
    f = tw.jit(lambda x, w: np.tanh(x @ w) + x[:, :13], precision="bfloat16")
    assert f(X, W).dtype == np.float32
    assert_close(f(X, W), np.tanh(rounded(X) @ rounded(W)) + X[:, :13])


def test_without_a_unit_only_weights_are_rounded(monkeypatch):
    pretend(monkeypatch, 32)
    x = placeholder("x", "float32", X.shape)
    model = tw.compile(Graph([x], [x @ constant(W)]), precision="bfloat16")
    assert_close(model(X), X @ rounded(W))
    assert model.verify({"x": X})


def test_positions_by_frequencies_stay_float32(unit):
    positions, rates = np.arange(3001, dtype=np.float32)[:, None], W[:1]
    found = tw.jit(np.matmul, precision="bfloat16")(positions, rates)
    np.testing.assert_array_equal(found, positions * rates)


def test_verify_gives_the_cost_and_a_saved_model_keeps_its_precision(unit, tmp_path):
    x = placeholder("x", "float32", X.shape)
    model = tw.compile(Graph([x], [x @ constant(W)]), precision="bfloat16")
    wanted, exact = rounded(X) @ rounded(W), np.float64(X) @ W
    outcome = model.verify({"x": X})
    assert outcome.ok
    assert outcome.max_error == pytest.approx(abs(wanted - exact).max() / abs(exact).max(), 0.01)
    assert f"{outcome.max_error:.1e}. That is what bfloat16 costs" in outcome.message
    model.save(tmp_path / "model.tw")
    for again in (tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(model))):
        assert_close(again(X), wanted)


def test_bfloat16_arrays_use_the_unit_unless_exact(unit):
    """It shows by flushing denormals."""
    x, w = (
        np.full(shape, v, ml_dtypes.bfloat16) for shape, v in (((5, 8), 2**-130), ((8, 7), 2**20))
    )
    assert not tw.jit(np.matmul)(x, w).any()
    assert (tw.jit(np.matmul, exact=True)(x, w) == 2**-107).all()


def test_an_unknown_precision_is_refused():
    with pytest.raises(tw.InputError, match="precision must be one of 'float32', "):
        tw.jit(np.matmul, precision="float16")


@pytest.mark.slow
def test_torchs_setting_is_the_default_for_torch_compile(unit, request):
    import torch

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    x, w = torch.from_numpy(X), torch.from_numpy(W)
    following = torch.compile(lambda x, w: x @ w, backend="tensorweld")
    fixed = torch.compile(
        lambda x, w: x @ w, backend="tensorweld", options={"precision": "float32"}
    )
    for setting in ("highest", "medium", "high"):
        torch.set_float32_matmul_precision(setting)
        rounding = rounded if setting == "medium" else np.float64
        assert_close(following(x, w), rounding(X) @ rounding(W))
        assert_close(fixed(x, w), np.float64(X) @ W)


@pytest.mark.slow
def test_autocast_gives_products_of_bfloat16(unit):
    import torch

    def network(x, w, filters):
        hidden = torch.nn.functional.conv2d(x, filters).flatten(2)
        hidden = torch.nn.functional.linear(hidden, w, w[0])[:, None]
        return torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)

    graphs, generator = [], torch.Generator().manual_seed(0)
    shapes = (2, 8, 6, 4), (24, 24), (19, 8, 1, 1)
    operands = [torch.randn(shape, generator=generator) / 3 for shape in shapes]
    seen = graph_pass(lambda graph: graphs.append(graph) or graph)
    compiled = torch.compile(network, backend="tensorweld", options={"passes": [seen]})
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        found = compiled(*operands)
    torch.testing.assert_close(found.float(), network(*operands), rtol=0, atol=0.05)
    nodes = optimised(graphs[0], Options()).nodes
    products = [node for node in nodes if node.op.kind is Kind.CONTRACT]
    assert [x.dtype for node in products for x in node.inputs] == [DType.BFLOAT16] * 8
