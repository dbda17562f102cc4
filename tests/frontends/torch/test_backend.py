"""What `torch.compile` promises: strides, mutation, aliasing, sizes, seeds and parameters."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import tensorweld as tw
from tensorweld.frontends.torch import recording
from tensorweld.torch import FallbackWarning, profile, report
from tests.frontends.torch.helpers import (
    assert_matches_eager,
    assert_same,
    compiled,
    no_fallback,
    reversed_axes,
    with_gaps,
)

STRIDED = {
    "transposed": lambda: reversed_axes(torch.randn(3, 5, 7)),
    "gaps": lambda: with_gaps(torch.randn(3, 5, 7)),
    "expanded": lambda: torch.randn(3, 1, 7).expand(3, 5, 7),
    "column of a wider tensor": lambda: torch.randn(3, 5, 3, 7)[:, :, 2],
    "channels last": lambda: torch.randn(2, 3, 5, 7).contiguous(memory_format=torch.channels_last),
    "bfloat16": lambda: reversed_axes(torch.randn(5, 7).bfloat16()),
}


@pytest.mark.parametrize("make", STRIDED.values(), ids=STRIDED)
def test_strided_tensors_cross_without_a_copy(make):
    x = make()
    with recording.recording() as steps:
        y = compiled(lambda x: x * 2)(x)
    assert_same(y, x * 2, check_stride=True)
    [(_, [array])] = steps
    assert array.flags.c_contiguous
    assert array.ctypes.data == x.data_ptr()


def test_overlapping_empty_and_scalar_tensors():
    args = torch.randn(17).unfold(0, 5, 2), torch.randn(3, 0), torch.tensor(1.5)
    assert_matches_eager(lambda a, b, c: (a.sum(1) * c, b.sum(1), b + c), *args)


def test_an_input_can_still_be_resized():
    x = torch.randn(3)
    compiled(torch.neg)(x)
    assert x.resize_(100).shape == (100,)


def test_views_are_returned_as_views():
    def views(x):
        y = x + 1
        return y, y.t()[1:], x[1]

    x = torch.randn(3, 5)
    ours = compiled(views)
    y, part, row = ours(x)
    assert_same((y, part, row), views(x), check_stride=True)
    assert (part.data_ptr(), row.data_ptr()) == (y[0, 1].data_ptr(), x[1].data_ptr())
    assert len(report(ours, x).kernels) == 1


def test_inputs_that_alias_each_other_are_mutated():
    def update(whole, row, other):
        row.mul_(2)
        other[:, 1::2] += 1
        return whole + other

    ours = torch.randn(3, 5), torch.randn(3, 5)
    theirs = copy.deepcopy(ours)
    results = [f(x, x[1], y) for f, (x, y) in ((compiled(update), ours), (update, theirs))]
    assert_same((results[0], ours), (results[1], theirs))


def test_as_strided_sees_the_storage_that_eager_mode_has():
    def restrided(x):
        part = (x * 2)[1:]
        written = part.slice_scatter(-part[:, :2], 1, 0, 2)
        return written.as_strided((2, 3), (5, 1), 6) + 1, (x + 1).as_strided((3, 4), (2, 3), 1) * 2

    assert_matches_eager(restrided, torch.randn(3, 5))


def test_a_result_can_be_changed_in_place_before_backward():
    layer = nn.Linear(5, 3, bias=False)
    x = torch.randn(2, 7, 5)
    grads = [
        torch.autograd.grad(f(x).mul_(3).sum(), layer.weight) for f in (compiled(layer), layer)
    ]
    assert_same(*grads)


@no_fallback
def test_one_compilation_serves_every_size():
    def mix(x, shift):
        rows, columns = x.shape
        half = x[:, -(columns // 2) :].t().reshape(-1)
        return half * columns**-0.5 + shift, torch.arange(rows * 2) + shift, rows + 1

    ours = compiled(mix, dynamic=True)
    ours(torch.randn(5, 9), 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape, shift in [((5, 9), 4), ((3, 14), -7), ((11, 6), 2**40)]:
            x = torch.randn(shape)
            assert_same(ours(x, shift), mix(x, shift))


@no_fallback
def test_dropout_follows_the_seed():
    ours = compiled(lambda x: (nn.functional.dropout(x, 0.25), nn.functional.dropout(x, 0.25)))
    x = torch.ones(101, 103, requires_grad=True)
    torch.manual_seed(3)
    first, sibling = ours(x)
    later, _ = ours(x)
    torch.manual_seed(3)
    assert torch.equal(first, ours(x)[0])
    assert not torch.equal(first, later)
    assert not torch.equal(first, sibling)
    assert_same(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).float().mean() - 0.25) < 0.02
    assert_same(torch.autograd.grad(first.sum(), x)[0], first)


def test_eager_random_gives_the_numbers_of_eager_mode():
    def noisy(x):
        return nn.functional.dropout(x, 0.5) + torch.randn_like(x)

    results = []
    for function in (compiled(noisy, eager_random=True), noisy):
        torch.manual_seed(3)
        results.append(function(torch.ones(5, 7)))
    assert_same(*results)


@torch.no_grad()
def test_every_call_sees_the_parameters_as_they_are():
    layer, x = nn.Linear(7, 5), torch.randn(3, 7)
    ours = compiled(layer)
    layer.weight.grad = torch.ones(5, 7)
    for change in (
        lambda: None,
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(5, 7)),
        lambda: layer.load_state_dict(nn.Linear(7, 5).state_dict()),
        torch.optim.AdamW(layer.parameters(), lr=0.5, fused=True).step,
    ):
        change()
        assert_same(ours(x), layer(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 5)
        self.register_buffer("scale", torch.rand(5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layer(x) * self.scale + self.calls


@torch.no_grad()
def test_freeze_keeps_each_modules_own_weights_and_leaves_state_live():
    x = torch.randn(3, 7)
    for module in (Counting(), Counting()):
        original, ours = copy.deepcopy(module), compiled(module, freeze=True)
        assert_same(ours(x), original(x))
        module.layer.weight.zero_()
        module.scale.zero_()
        assert_same(ours(x), original(x))


@torch.no_grad()
def test_freeze_applies_while_inductor_is_set_to_freeze_too():
    from torch._inductor import config

    layer, x = nn.Linear(7, 5), torch.randn(3, 7)
    with config.patch(freezing=True), recording.recording() as steps:
        assert_same(compiled(layer, freeze=True)(x), layer(x))
    assert len(steps[0].executable.input_names) == 1


@torch.no_grad()
def test_frozen_weights_go_with_their_module():
    layer = nn.Linear(7, 5)
    with recording.recording() as steps:
        compiled(layer, freeze=True)(torch.randn(3, 7))
    executable = weakref.ref(steps.pop().executable)
    del layer
    for _ in range(2):
        gc.collect()
    assert executable() is None


@torch.no_grad()
def test_freeze_gives_up_on_a_weight_that_keeps_being_replaced():
    layer, x = nn.Linear(7, 5), torch.randn(3, 7)
    ours = compiled(layer, freeze=True)
    with recording.recording() as steps:
        for _ in range(12):
            layer.bias = nn.Parameter(torch.randn(5))
            assert_same(ours(x), layer(x))
    assert steps[-1].executable is steps[-2].executable


def test_freeze_does_not_apply_to_training():
    with pytest.warns(UserWarning, match="ignores `freeze`"):
        assert compiled(nn.Linear(7, 5), freeze=True)(torch.randn(3, 7)).requires_grad


def test_a_missing_operator_runs_in_torch_between_kernels():
    def mixed(x):
        return torch.i0(x.exp()).t() * 2 + torch.i0(x).sum()

    x, ours = torch.rand(3, 5), compiled(mixed)
    with pytest.warns(FallbackWarning, match="aten.i0") as caught:
        assert_same(ours(x), mixed(x))
    assert sum("i0" in str(warning.message) for warning in caught) == 1
    found = report(ours, x)
    assert [kernel.on_host for kernel in found.kernels] == [False, True, True, False]
    assert "Left to torch: aten.i0" in str(found)
    assert "test_backend.py" in found.kernels[1].origins[0]


def test_tensors_on_another_device_are_left_to_torch():
    with pytest.warns(FallbackWarning, match="tensors on meta"):
        assert compiled(lambda x: x.t() + 1)(torch.empty(3, 5, device="meta")).is_meta


def test_sparse_tensors_give_the_right_result():
    sparse, dense = torch.randn(3, 5).relu().to_sparse(), torch.randn(5, 7)
    ours = compiled(lambda a, b: torch.sparse.mm(a, b) + 1, fullgraph=False)
    assert_same(ours(sparse, dense), sparse.to_dense() @ dense + 1)


def test_sizes_that_depend_on_data():
    ours = compiled(lambda x: (x[x > 0] * 2).cumsum(0) + x.argmax().item())
    with pytest.warns(FallbackWarning, match="aten.index"):
        for x in (torch.randn(9), -torch.rand(9)):
            assert_same(ours(x), (x[x > 0] * 2).cumsum(0) + x.argmax().item())


@pytest.mark.parametrize("index", [5, -1])
def test_a_bad_index_raises_as_in_eager_mode(index):
    with pytest.raises(IndexError) as caught:
        compiled(nn.functional.embedding)(torch.tensor([0, index]), torch.randn(5, 3))
    assert isinstance(caught.value, tw.InputError)


def test_a_report_covers_forward_and_backward():
    ours, x = compiled(nn.Sequential(nn.Linear(7, 5), nn.ReLU())), torch.randn(3, 7)
    forward, both = report(ours, x), profile(lambda: ours(x).sum().backward())
    assert "matmul_bias_activation" in forward.kernels[0].patterns
    assert len(both.kernels) > len(forward.kernels)
    assert both.seconds > 0
    with pytest.raises(tw.InputError, match="nothing that tensorweld compiled"):
        report(torch.neg, x)


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'frieze'"):
        compiled(lambda x: x + 1, frieze=True)(torch.ones(3))


@no_fallback
@pytest.mark.parametrize(
    "function", [lambda x: x + 1, lambda x: 2.5 / x > 1, torch.func.grad(lambda x: x**2 / 2)]
)
def test_numbers_under_function_transforms(function):
    assert_matches_eager(torch.vmap(function), torch.randn(7))


@pytest.mark.parametrize("channels", [(), (3,)])
def test_windows_that_had_gaps_may_overlap_in_a_later_call(channels):
    def function(x):
        return x * 2, x.sum(-1)

    signal, ours = torch.randn(*channels, 99), compiled(function, dynamic=True)
    for size, hop in [(5, 9), (7, 3), (4, 4), (6, 11)]:
        frames = signal.unfold(-1, size, hop)
        assert_same(ours(frames), function(frames))


def test_a_pool_points_at_the_last_nan_of_a_window():
    def function(x):
        pools = nn.functional.max_pool2d, nn.functional.adaptive_max_pool2d
        return [pool(x, 3, return_indices=True) for pool in pools]

    x = torch.randn(1, 2, 7, 10).round()
    x[0, 0, :4, 1:5] = torch.nan
    assert_matches_eager(function, x, backward=True)
