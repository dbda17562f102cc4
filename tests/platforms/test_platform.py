"""One pass through what differs between platforms, short enough for an emulator."""

import signal
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, maps
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.packed import round_to_byte_blocks
from tensorweld.ops.quantization import centered
from tests.backends.cpu.test_packed_weights import Weights
from tests.frontends.numpy.helpers import assert_matches_numpy, sample
from tests.serving.models import dense_in_numpy, output_of, proto, rows


def assert_exact(function, x, expected):
    """Every height of a tile is met, as the rows shrink."""
    given = placeholder("x", x.dtype, ("n", *x.shape[1:]))
    model = tw.compile(Graph([given], [function(given)]), threads=2)
    for count in (len(x), *range(1, 10)):
        np.testing.assert_allclose(model(x[:count]), expected[:count], 1e-5, 1e-3)


def test_elementwise_work_reductions_and_sorts():
    def mixed(x, n):
        e = np.exp(x - x.max(1, keepdims=True))
        halves = x.astype(np.float16) * np.float16(0.5)
        return e / e.sum(1, keepdims=True), np.sin(x[x > 0]), halves, n // 3, np.sort(x.ravel())

    assert_matches_numpy(mixed, sample(37, 19), sample(41, dtype=np.int16))


def test_a_product_of_floats():
    x, w = sample(71, 29), sample(29, 16)
    assert_exact(lambda x: x @ constant(w), x, x @ w)


def test_a_product_of_bytes():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (71, 29), np.uint8), rng.integers(-128, 128, (29, 16), np.int16)
    zero, expected = constant(np.uint8(77)), (x.astype(int) - 77) @ w
    assert_exact(lambda x: widening_matmul(centered(x, zero), constant(w)), x, expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_product_by_codes(bits):
    codes, values = Weights(bits, 32, 64, 16).make()
    x = np.random.default_rng(1).integers(-127, 128, (71, 64)).astype(np.float32)
    x[:, ::32] = 127  # So that int8 holds each block exactly.
    scale = np.abs(values).max() * 127
    assert_exact(lambda x: round_to_byte_blocks(x, 32) @ codes / scale, x, x @ values / scale)


def test_a_padded_convolution_of_bytes():
    rng, zero = np.random.default_rng(0), constant(np.uint8(77))
    x = placeholder("x", "uint8", (2, 5, 9, 11))
    taps = constant(rng.integers(-128, 128, (16, 5, 3, 3), np.int16))
    sums = conv.conv(centered(x, zero), taps, pads=1, dtype=DType.INT32)
    model = tw.compile(Graph([x], [maps.maximum(sums, 0)]))
    assert model.verify({"x": rng.integers(0, 256, x.shape, np.uint8)})


def countdowns(x):
    counts = np.zeros(len(x))
    for i in range(len(x)):
        left = x[i]
        while left > 0:
            left, counts[i] = left - 1, counts[i] + 1
    return counts


def test_workers_share_a_loop_and_ctrl_c_stops_it():
    jitted, x = tw.jit(countdowns, threads=3, whole=True), np.arange(50_000.0) % 7
    np.testing.assert_array_equal(jitted(x), x)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        jitted(x + np.inf)
    np.testing.assert_array_equal(jitted(x), x)


def test_the_command_the_cache_and_saved_files(tmp_path):
    onnx.save(proto(), source := tmp_path / "model.onnx")
    script = "from tensorweld.cli import main\nsys.argv[0] = 'tensorweld'\nmain()"
    output_of(script, "compile", source, "-o", saved := tmp_path / "model.tw", timeout=600)
    models = tw.compile(source), tw.load(saved, trust=True), tw.load(saved)
    models[0].save(saved)  # Over a file from which others were loaded.
    for model in (*models, tw.load(saved, trust=True)):
        np.testing.assert_allclose(model(rows(3)), dense_in_numpy(rows(3)), 1e-5)


def test_files_that_other_platforms_have_saved(request):
    """With --exchange, each platform leaves a file in that folder, and loads all that are there."""
    if not (folder := request.config.getoption("exchange")):
        pytest.skip("It needs --exchange.")
    tw.compile(proto()).save(Path(folder, f"{len(list(Path(folder).iterdir()))}.tw"))
    for path in Path(folder).iterdir():
        np.testing.assert_allclose(tw.load(path, True)(rows(3)), dense_in_numpy(rows(3)), 1e-5)
