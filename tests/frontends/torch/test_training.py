"""Whole networks, trained beside eager mode."""

import copy
import os

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.helpers import (
    assert_matches_eager,
    assert_same,
    compiled,
    no_fallback,
    with_gradients,
)

pytestmark = [pytest.mark.slow, no_fallback]


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 10, 3, stride=2, groups=2, bias=False),
        nn.BatchNorm2d(10),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(10, 5),
    )
    return model, torch.randn(7, 3, 15, 13)


def transformer():
    layer = nn.TransformerEncoderLayer(12, 2, 19, dropout=0, activation="gelu", batch_first=True)
    layers = nn.Embedding(23, 12), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(108, 5)
    return nn.Sequential(*layers), torch.randint(23, (7, 9))


def train(model, x, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.8)
    curve = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = cross_entropy(model.train()(x), labels)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            curve.append([loss.item(), cross_entropy(model.eval()(x), labels).item()])
    return torch.tensor(curve), [p.grad for p in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_twenty_steps_follow_eager_mode(make):
    model, x = make()
    labels = torch.arange(7) % 5
    ours = train(compiled(copy.deepcopy(model)), x, labels)
    assert_same(ours, train(model, x, labels))
    assert ours[0][-1, 0] < ours[0][0, 0] * 0.8


def test_bfloat16_autocast():
    model, x = convolutional()
    results = []
    for module in (compiled(copy.deepcopy(model)), model):
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        results.append((y, torch.autograd.grad(y.square().mean(), list(module.parameters()))))
    assert results[0][0].dtype == torch.bfloat16
    assert_same(*results, tolerance=2e-2)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimiser_step(foreach):
    results = []
    for wrap in (lambda step: compiled(step, dynamic=None, fullgraph=False), lambda step: step):
        torch.manual_seed(0)
        weights = [torch.randn(3, 5, requires_grad=True), torch.randn(7, requires_grad=True)]
        step = wrap(torch.optim.AdamW(weights, lr=0.1, foreach=foreach).step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        results.append(weights)
    assert_same(*results)


def test_gradients_at_changing_image_sizes():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Upsample(scale_factor=1.5))
    ours = compiled(model, dynamic=True)
    for shape in [(2, 3, 17, 13), (5, 3, 22, 31)]:
        x = torch.randn(shape)
        assert_same(with_gradients(ours, [x]), with_gradients(model, [x]))


def test_activation_checkpointing():
    def twice(x, w):
        return checkpoint(lambda x: (x @ w).tanh() @ w.t(), x, use_reentrant=False)

    assert_matches_eager(twice, torch.randn(3, 5), torch.randn(5, 7), backward=True)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_encoder_layer_with_masks(norm_first):
    layer = nn.TransformerEncoderLayer(12, 2, 19, batch_first=True, norm_first=norm_first).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def masked(x):
        return layer(x, src_key_padding_mask=padding), layer(x, future, padding)

    assert_matches_eager(masked, torch.randn(3, 5, 12))


def regression():
    torch.manual_seed(5)
    model = nn.Sequential(nn.Linear(7, 601), nn.Tanh(), nn.Linear(601, 499), nn.Linear(499, 3))
    return model, torch.randn(10, 7), torch.randn(10, 3)


def fit(model, x, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), targets).backward()
        optimizer.step()
    return [p.detach() for p in model.parameters()]


def fit_one_half(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, x, targets = regression()
    # Small buckets, so that Dynamo cuts the graph to overlap the exchange with backward.
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    weights = fit(compiled(parallel, fullgraph=False), x[rank::2], targets[rank::2])
    torch.save(weights, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_match_one(tmp_path):
    multiprocessing.spawn(fit_one_half, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_same(torch.load(tmp_path / f"{rank}.pt"), fit(*regression()))
