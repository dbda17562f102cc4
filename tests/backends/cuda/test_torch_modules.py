"""CUDA modules under torch.compile agree with eager mode."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.gpu.workloads import Encoder
from tensorweld.frontends.torch import segment
from tensorweld.frontends.torch.backend import backend
from tensorweld.frontends.torch.recording import FallbackWarning, recording

pytestmark = pytest.mark.filterwarnings(
    "error::tensorweld.frontends.torch.recording.FallbackWarning"
)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_close(found, wanted, tolerance):
    assert (found.dtype, found.device) == (wanted.dtype, wanted.device)
    assert (found - wanted).abs().max() <= tolerance * wanted.abs().max()


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 48, 5, 2, 2), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(48, 70, 3, 1, 1, groups=2), nn.BatchNorm2d(70), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(70, 11)),
    )


@torch.no_grad()
def test_a_small_half_precision_encoder(place, monkeypatch):
    if place == "cpu":  # The interpreter's tensors would otherwise choose the CPU back end.
        monkeypatch.setattr(segment, "replace", lambda x, device: replace(x, device="cuda"))
    model = Encoder(layers=1, width=32, heads=2).to(place, torch.float16).eval()
    compiled = torch.compile(model, backend=backend, options={"freeze": True})
    ids = torch.randint(0, 1000, (2, 19), device=place)
    with recording() as steps:
        assert_close(compiled(ids, ids > 100), model(ids, ids > 100), 1e-2)
    kernels = steps[0].executable.report().kernels
    assert all("mma" in x.source("asm") for x in kernels if "matmul" in x.ops)


PRECISIONS = [(torch.float32, 2e-5), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=str)
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_an_encoder_at_sizes_that_change(dtype, tolerance, freeze):
    model = Encoder(layers=2).to("cuda", dtype).eval()
    compiled = torch.compile(model, backend=backend, options={"freeze": freeze})
    for shape in (2, 70), (3, 33), (5, 200):
        ids = torch.randint(0, 1000, shape, device="cuda")
        assert_close(compiled(ids, ids > 100), model(ids, ids > 100), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=str)
@torch.no_grad()
def test_a_cnn(dtype, tolerance):
    model, x = small_cnn().to("cuda", dtype).eval(), torch.randn(5, 3, 67, 90).to("cuda", dtype)
    compiled = torch.compile(model, backend=backend, options={"freeze": True})
    assert_close(compiled(x), model(x), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@torch.no_grad()
def test_causal_attention(dtype):
    def attend(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    operands = torch.randn(3, 2, 4, 333, 128, device="cuda", dtype=dtype).unbind()
    found = torch.compile(attend, backend=backend)(*operands)
    assert_close(found, attend(*operands), 2e-3 if dtype is torch.float16 else 1e-5)


@pytest.mark.gpu
def test_training():
    model, x = small_cnn().cuda(), torch.randn(5, 3, 67, 90, device="cuda")
    weights = [p for p in model.parameters() if p.dim() > 1]
    found, wanted = (
        torch.autograd.grad(run(x).square().mean(), weights)
        for run in (torch.compile(model, backend=backend), model)
    )
    for pair in zip(found, wanted, strict=True):
        assert_close(*pair, 2e-3)


@pytest.mark.gpu
def test_a_graph_on_both_devices():
    def mixed(x, y):
        return (x * 2).cuda() + y * x.sum(), (y + 1).cpu() - x

    x, y = torch.randn(5, 7), torch.randn(5, 7, device="cuda")
    with pytest.warns(FallbackWarning, match="it is on cpu"):
        found = torch.compile(mixed, backend=backend)(x, y)
    for pair in zip(found, mixed(x, y), strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_attentions_backward_pass_stores_no_scores(place, monkeypatch, causal):
    if place == "cpu":
        monkeypatch.setattr(segment, "replace", lambda x, device: replace(x, device="cuda"))

    def flash(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[0]

    *operands, grad = torch.randn(4, 1, 2, 290, 24, device=place).half()
    halves, doubles = (
        [x.to(t).requires_grad_() for x in operands] for t in (torch.half, torch.double)
    )
    with recording() as steps:
        found = torch.autograd.grad(torch.compile(flash, backend=backend)(*halves), halves, grad)
    result = nn.functional.scaled_dot_product_attention(*doubles, is_causal=causal)
    for ours, wanted in zip(
        found, torch.autograd.grad(result, doubles, grad.double()), strict=True
    ):
        assert_close(ours, wanted.half(), 4e-3)
    for report in (step.executable.report() for step in steps):
        assert all("290, 290" not in x.value.type for x in report.boundaries)
        sources = [kernel.source("triton") for kernel in report.kernels]
        assert all(text.count("def ") == 1 and '"split"' not in text for text in sources)
