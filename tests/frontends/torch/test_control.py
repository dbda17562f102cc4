"""torch's `cond`, `while_loop`, `scan` and `map`, against the same code in plain Python."""

import numpy as np
import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.nn.functional import hardswish

import tensorweld as tw
from tensorweld.plan import plan
from tensorweld.torch import FallbackWarning
from tests.frontends.torch.helpers import assert_same, compiled, no_fallback, with_gradients

slow = pytest.mark.slow


@pytest.fixture
def natively(monkeypatch):
    def refuse(*_):
        raise AssertionError("Python ran a step between kernels")

    monkeypatch.setattr(plan._Host, "run", refuse)


def choose(x, w):
    return torch.cond(x.sum() > 0, lambda x: hardswish(x @ w), lambda x: x * 2 + w[0], (x,))


def choose_plainly(x, w):
    return hardswish(x @ w) if x.sum() > 0 else x * 2 + w[0]


def halve(x):
    def step(count, x):
        return count + 1, torch.cond(count % 2 == 0, lambda: x / 2, lambda: x / 3)

    return torch.while_loop(lambda _, x: x.abs().max() > 1, step, (torch.tensor(0), x))


def halve_plainly(x):
    count = 0
    while x.abs().max() > 1:
        count, x = count + 1, x / (2 + count % 2)
    return torch.tensor(count), x


def recur(xs, w, reverse=False):
    def step(h, x):
        h = torch.tanh(h @ w + x)
        return h, h.sum(-1)

    return scan(step, torch.zeros_like(xs[0]), xs, reverse=reverse)


def recur_plainly(xs, w, reverse=False):
    h, rows = torch.zeros_like(xs[0]), []
    for x in xs.flip(0) if reverse else xs:
        h = torch.tanh(h @ w + x)
        rows.insert(0 if reverse else len(rows), h.sum(-1))
    return h, torch.stack(rows)


@slow
@no_fallback
@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(natively, dynamic):
    ours, x, w = compiled(choose, dynamic=dynamic), torch.rand(3, 5), torch.randn(5, 5)
    for given in (x, -x):
        assert_same(ours(given, w), choose_plainly(given, w))


@no_fallback
def test_while_loop_makes_as_many_trips_as_its_data_needs(natively):
    ours = compiled(halve)
    for scale in (0.5, 3, 1000):
        x = torch.rand(3, 5) * scale
        assert_same(tuple(ours(x)), halve_plainly(x))


@slow
@no_fallback
@pytest.mark.parametrize(("reverse", "dynamic"), [(False, False), (True, True)])
def test_scan(natively, reverse, dynamic):
    ours, w = compiled(recur, dynamic=dynamic), torch.randn(5, 5)
    for length in (7, 11)[: 1 + dynamic]:
        xs = torch.randn(length, 3, 5)
        assert_same(ours(xs, w, reverse), recur_plainly(xs, w, reverse))


@slow
@no_fallback
def test_map():
    xs, w = torch.randn(7, 3, 5), torch.randn(5, 5)
    ours = compiled(lambda xs, w: map_rows(choose, xs, w))
    assert_same(ours(xs, w), torch.stack([choose_plainly(x, w) for x in xs]))


@slow
@no_fallback
@pytest.mark.parametrize(("ours", "plain"), [(choose, choose_plainly), (recur, recur_plainly)])
def test_gradients(natively, ours, plain):
    args = torch.rand(7, 3, 5), torch.randn(5, 5)
    assert_same(with_gradients(compiled(ours), args), with_gradients(plain, args))


@slow
@no_fallback
def test_only_the_branch_that_is_taken_can_fail():
    def look_up(table, index, wanted):
        return torch.cond(wanted, lambda: table[index], lambda: table[:2] * 0)

    ours, table, index = compiled(look_up), torch.rand(5), torch.tensor([1, 9])
    assert_same(ours(table, index, torch.tensor(False)), torch.zeros(2))
    with pytest.raises(IndexError):
        ours(table, index, torch.tensor(True))


@slow
@pytest.mark.parametrize(
    ("step", "first", "reason"),
    [
        (lambda i, x: (i + 1, x.i0()), torch.tensor(0), "aten.i0"),
        (lambda i, x: (i + 1, x + 0 * torch.rand_like(x)), torch.tensor(0), "random"),
        (lambda i, x: (i + 1, x * 2), 0, "number"),
    ],
)
def test_a_loop_that_cannot_be_compiled_is_left_to_torch(step, first, reason):
    x = torch.rand(5) + 3
    with pytest.warns(FallbackWarning, match=f"while_loop.*{reason}"):
        found = compiled(lambda x: torch.while_loop(lambda i, _: i < 2, step, (first, x))[1] + 1)(x)
    assert_same(found, step(*step(first, x))[1] + 1)


@slow
def test_an_exported_program_with_control_flow_saves_and_loads(tmp_path, natively):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", torch.randn(5, 5))

        def forward(self, xs):
            xs = torch.cond(xs.shape[0] > 4, lambda: xs * 2, lambda: xs - 1)
            return halve(recur(xs, self.w)[1] * 50)[1]

    module, shapes = Module(), [{0: torch.export.Dim("length")}]
    program = torch.export.export(module, (torch.randn(7, 3, 5),), dynamic_shapes=shapes)
    tw.compile(program).save(tmp_path / "loops.tw")
    model = tw.load(tmp_path / "loops.tw")
    for xs in (torch.randn(3, 3, 5), torch.randn(9, 3, 5)):
        rows = recur_plainly(xs * 2 if len(xs) > 4 else xs - 1, module.w)[1]
        np.testing.assert_allclose(model(xs.numpy()), halve_plainly(rows * 50)[1], atol=1e-4)
