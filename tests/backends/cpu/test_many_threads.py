"""The task lists for 16 and 64 threads leave each of them enough to do. Nothing is timed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.language.llama import Llama
from benchmarks.scaling import THREADS, efficiency, grids_of, model_call, token_call
from tensorweld.backends.cpu.grid import cut
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, nn, pooling, reductions, views
from tensorweld.ops.conv import conv

RANDOM = np.random.default_rng(0)


def weight(*shape):
    return constant(RANDOM.standard_normal(shape, np.float32) * np.float32(0.03))


def minilm_layer(x):
    q, k, v = (
        views.transpose(views.reshape(x @ weight(384, 384), (8, 128, 12, 32)), (0, 2, 1, 3))
        for _ in range(3)
    )
    mixed = views.reshape(views.transpose(nn.attention(q, k, v), (0, 2, 1, 3)), x.shape)
    x = nn.layer_norm(x + mixed @ weight(384, 384))
    return nn.layer_norm(x + nn.gelu(x @ weight(384, 1536)) @ weight(1536, 384))


def resnet50(x):
    def layer(x, outputs, side=1, stride=1):
        return conv(x, weight(outputs, x.shape[1], side, side), weight(outputs), stride, side // 2)

    x = pooling.max_pool(maps.maximum(layer(x, 64, 7, 2), 0), (3, 3), 2, 1)
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = maps.maximum(layer(maps.maximum(layer(x, width), 0), width, 3, stride), 0)
            x = maps.maximum(
                layer(y, 4 * width) + (x if block else layer(x, 4 * width, 1, stride)), 0
            )
    return reductions.mean(x, (2, 3)) @ weight(2048, 1000)


def call_of(function, *shape):
    x = placeholder("x", "float32", shape)
    return model_call(Graph([x], [function(x)]), {"x": np.ones(shape, np.float32)})


CALLS = {
    "MiniLM 8x128": lambda: call_of(minilm_layer, 8, 128, 384),
    "ResNet-50": lambda: call_of(resnet50, 1, 3, 224, 224),
    # A sixteenth of Llama-3.2-1B's layers, and of its vocabulary.
    "a token": lambda: token_call(Llama(1, 2048, 8192, 32, 8, 8016).onnx(bits=4, level=4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_longest_chain_of_work_allows_three_quarters_of_each_thread(name):
    grids = grids_of(CALLS[name]())
    assert min(efficiency(grids, threads) for threads in THREADS) >= 0.75


def test_efficiency_counts_idle_threads():
    assert efficiency([(1, 3, 0, [(10**9, 1, 0, 0, 1, 0, 0)], ())], 16) == pytest.approx(3 / 16)


PRODUCTS = st.tuples(
    *(st.integers(0, 10**7), st.sampled_from([4, 6]), st.just(64), st.sampled_from([256, 4096])),
    *(st.integers(0, 200).map(lambda n: 48 * n), st.sampled_from([16, 24, 48]), st.booleans()),
)
ROWS = st.tuples(st.integers(0, 10**5), st.sampled_from([1, 64]), *map(st.just, (0, 0, 1, 0, 0)))


@given(
    st.tuples(
        *map(st.integers, (1, 1, 0), (20, 3000, 9000)), st.lists(PRODUCTS | ROWS, min_size=1)
    ),
    st.integers(1, 64),
)
def test_every_sweep_is_launched_once_in_whole_panels(grid, threads):
    launches = cut((*grid, ()), threads)
    launched = [n for x in launches for n in range(x.first_sweep, x.first_sweep + x.sweep_count)]
    assert launched == list(range(len(grid[3])))
    for x in launches:
        assert 1 <= x.threads <= threads
        assert 1 <= x.tile_rows <= x.period == grid[1]
        assert x.column_chunk >= x.columns or x.column_chunk % grid[3][x.first_sweep][5] == 0
