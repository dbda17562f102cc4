"""Loops and branches keep their arrays on the device."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import tensorweld as tw
from tensorweld.backends.cuda.device import Device
from tensorweld.backends.cuda.stretch import Launches
from tests.backends.cuda.helpers import floats
from tests.frontends.onnx.peer import run_peer
from tests.frontends.onnx.text import normal, parse


def recurrent(xs, w):
    h = np.zeros_like(xs[0])
    out = np.empty_like(xs)
    for t in range(len(xs)):
        h = np.tanh(h @ w + xs[t])
        out[t] = h
    return out


def until_small(x, w):
    while np.abs(x).max() > 0.05:
        x = x / 2 if x.sum() > 0 else np.tanh(x @ w) / 9
    return x


def substitution(x, w):
    y = x[0, 0].copy()
    for i in range(1, len(y)):
        y[i] = y[i] - w[i, :i] @ y[:i] / 9
    return y


def nested(x, w):
    for i in range(x.shape[0]):
        for j in range(i):
            x[i] = np.tanh(x[i] + x[j] @ w)
    return x


@pytest.mark.parametrize("function", [recurrent, until_small, substitution, nested])
def test_only_single_numbers_come_to_the_host(place, function):
    x, w = floats((5, 3, 19), (19, 19))
    tensors = [torch.tensor(array, device=place) for array in (x, w / 4)]
    with patch.object(Device, "download", autospec=True, side_effect=Device.download) as spy:
        found = tw.jit(function, device="cuda", whole=True)(*tensors)
    assert all(call.args[1].numel() == 1 for call in spy.call_args_list)
    np.testing.assert_allclose(found.cpu(), function(x, w / 4), atol=1e-5)
    np.testing.assert_allclose(tensors[0].cpu(), x, atol=1e-5)


def test_trips_share_their_launches(place):
    xs, w = floats((40, 3, 19), (19, 19))
    with patch.object(Launches, "__init__", autospec=True, side_effect=Launches.__init__) as spy:
        found = tw.jit(recurrent, device="cuda")(xs, w / 4)
    np.testing.assert_allclose(found, recurrent(xs, w / 4), atol=1e-5)
    assert spy.call_count < 16


@pytest.mark.parametrize("steps", [0, 4])
def test_an_onnx_loop_that_stacks_rows(place, steps):
    text = """(int64 steps, float[2, 19] x) => (last, rows) {
        last, rows = Loop(steps, "", x) <body = b (int64 i, bool go, float[2, 19] h)
            => (bool on, float[2, 19] next, float[2, 19] row) {
                on = Identity(go)  mixed = MatMul(h, w)  next = Tanh(mixed)  row = Neg(h) }> }"""
    proto, given = parse(text, w=normal(19, 19) / 4), {"steps": np.array(steps), "x": normal(2, 19)}
    found = tw.compile(proto, device="cuda")(**given)
    for ours, theirs in zip(found, run_peer(proto, given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_an_lstm(place):
    text = "(float[n, 2, 7] x) => (y, h) { y, h = LSTM<hidden_size = 19>(x, w, r) }"
    proto, given = parse(text, w=normal(1, 76, 7), r=normal(1, 76, 19) / 4), {"x": normal(5, 2, 7)}
    found = tw.compile(proto, device="cuda")(**given)
    for ours, theirs in zip(found, run_peer(proto, given), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
