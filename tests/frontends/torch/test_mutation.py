"""Changes to inputs and buffers, which the kernels make in place."""

import copy

import pytest
import torch
from torch import nn

import tensorweld.torch
from tests.frontends.torch.helpers import (
    assert_same,
    compiled,
    no_fallback,
    reversed_axes,
    with_gaps,
)


def copies_made_by(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return sum(event.name == "aten::copy_" for event in profile.events())


def update(cache, x, position):
    old = cache.clone()
    cache[1:, 2] = x[1:, 0] * 2
    cache.index_copy_(0, position, x[:1])
    x.sub_(old)
    return old, cache[1:], cache.sum(0)


@no_fallback
@pytest.mark.parametrize(
    ("lay_out", "dynamic", "copies"),
    [(torch.clone, False, 0), (reversed_axes, True, 0), (with_gaps, False, 2)],
)
def test_inputs_are_changed_where_they_lie(lay_out, dynamic, copies):
    values, position = [torch.randn(3, 5), torch.randn(3, 5)], torch.tensor([2])
    ours, theirs = ([lay_out(x) for x in values] for _ in range(2))
    function = compiled(update, dynamic=dynamic)
    for _ in range(2):
        versions = [x._version for x in ours]
        results = function(*ours, position)
        assert_same((results, ours), (update(*theirs, position), theirs))
        assert results[1].data_ptr() == ours[0][1:].data_ptr()
        assert all(x._version > version for x, version in zip(ours, versions, strict=True))
    assert copies_made_by(lambda: function(*ours, position)) == copies
    tensorweld.torch.profile(function, *ours, position)
    update(*theirs, position), update(*theirs, position)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore::tensorweld.torch.FallbackWarning")
def test_torch_may_read_and_compute_in_between():
    def function(a, b, c):
        row = a[1]
        early = row * 2
        b.add_(a)
        a.copy_(torch.special.bessel_j0(row) + b)
        c.copy_(torch.special.bessel_j0(c))
        return early + 1, row

    ours = [torch.randn(3, 5) for _ in range(3)]
    theirs = copy.deepcopy(ours)
    assert_same((compiled(function)(*ours), ours), (function(*theirs), theirs))


@no_fallback
def test_a_chain_of_indexed_writes_costs_its_parts_and_checks_its_indices():
    def store(cache, x, first, second):
        cache[first] = x
        cache[second] = -x
        cache[7, :9] += 1

    ours, x, function = torch.randn(301, 257), torch.randn(257), compiled(store)
    theirs, rows = ours.clone(), torch.tensor([[3], [7], [301]])
    report = tensorweld.torch.report(function, ours, x, rows[0], rows[1])
    store(theirs, x, rows[0], rows[1])
    assert sum(kernel.bytes_moved for kernel in report.kernels) < ours.nbytes / 10
    with pytest.raises(IndexError):
        function(ours, x, rows[2], rows[1])
    assert_same(ours, theirs)


def test_inputs_may_trade_values():
    def swap(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)

    a, b = torch.randn(3, 5), torch.randn(3, 5)
    expected = b.clone(), a.clone()
    compiled(swap)(a, b)
    assert_same((a, b), expected)


def test_inputs_may_share_memory_without_sharing_a_storage():
    def function(a, b):
        a.copy_(b.flip(0) * 2)

    ours, jitted = torch.randn(40), compiled(function)
    jitted(torch.randn(37), torch.randn(37))
    theirs = ours.clone()
    jitted(torch.from_numpy(ours.numpy()[3:]), torch.from_numpy(ours.numpy()[:-3]))
    function(theirs[3:], theirs[:-3])
    assert_same(ours, theirs)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 3), nn.BatchNorm1d(3)
        self.average = nn.Buffer(torch.randn(3))

    def forward(self, x):
        y = self.norm(self.linear(x)) * self.average.clone()
        self.average.lerp_(y.detach().mean(0), 0.5)
        return y * self.average


@no_fallback
def test_backward_sees_a_buffer_as_it_was_when_it_was_read():
    ours = Averaging()
    theirs, function = copy.deepcopy(ours), compiled(ours)
    for _ in range(2):
        x = torch.randn(7, 5)
        for model in (function, theirs):
            model(x).square().sum().backward()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(*([p.grad for p in model.parameters()] for model in (ours, theirs)))
    assert copies_made_by(lambda: function(x)) == 0


@no_fallback
def test_a_buffer_that_changes_is_not_frozen():
    ours = Averaging().eval()
    theirs, function, x = copy.deepcopy(ours), compiled(ours, freeze=True), torch.randn(7, 5)
    with torch.no_grad():
        for _ in range(3):
            assert_same((function(x), ours.average), (theirs(x), theirs.average))


@no_fallback
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("options", [{"betas": (0.8, 0.9)}, {"momentum": 0.9}], ids=["adam", "sgd"])
def test_an_optimiser_step_copies_nothing(options, foreach):
    kind = torch.optim.Adam if "betas" in options else torch.optim.SGD
    ours = [torch.randn(3, 5, requires_grad=True), torch.randn(7, requires_grad=True)]
    theirs = copy.deepcopy(ours)
    step, eager = (kind(x, lr=0.1, foreach=foreach, **options).step for x in (ours, theirs))
    step = compiled(step, dynamic=None, fullgraph=False)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        step(), eager()
    assert_same(ours, theirs)
    assert copies_made_by(step) == 0
