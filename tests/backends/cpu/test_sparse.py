"""Products skip the zeros that a ReLU leaves, and nothing but the time shows it."""

import numpy as np
import pytest

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def product(weight, kind, relu=True, threads=2):
    """A function of the left side. Without `relu`, the compiler has no reason to expect zeros."""
    x, w = (
        placeholder("x", "float32", ("n", len(weight))),
        placeholder("w", "float32", weight.shape),
    )
    left = maps.maximum(x, 0) if relu else x
    graph = Graph([x, w], [left @ (w if kind == "variable" else constant(weight))])
    with guard_pages():
        executable = compile_graph(graph, Options(threads=threads, exact=True))
    functions = executable.first.stored.image.objects
    return lambda x: executable.run([x, weight])[0], "sparse" in " ".join(functions)


@pytest.mark.parametrize("kind", ["constant", "halved", "variable"])
@pytest.mark.parametrize("depth, columns", [(45, 64), (768, 131), (971, 203)])
def test_the_bits_are_the_dense_products(depth, columns, kind):
    weight = normal(depth, columns)
    if kind == "halved":
        weight = (weight.view(np.uint32) & 0xFFFF0000).view(np.float32)
    (run, skips), (dense, dense_skips) = product(weight, kind), product(weight, kind, relu=False)
    assert skips
    assert not dense_skips
    for rows in (0, 1, 29, 407):
        # From rows of zeros to rows of none, so that some tasks take each way.
        x = normal(rows, depth) + np.linspace(-4, 4, rows, dtype=np.float32)[:, None]
        found, positive = run(x), np.maximum(x, 0)
        assert found.tobytes() == dense(positive).tobytes()
        np.testing.assert_allclose(found, positive.astype(np.float64) @ weight, atol=2e-3)


@pytest.mark.parametrize("kind", ["constant", "variable"])
def test_infinity_and_nan_spread_as_in_numpy(kind):
    x, weight = normal(67, 101) - 1, normal(101, 131)
    x[3, 99], x[5, 7] = np.nan, np.inf
    for spoil in (False, True):
        if spoil:
            weight = weight.copy()
            weight[100, 3], weight[0, 77] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            wanted = (np.maximum(x, 0)[:, :, None].astype(np.float64) * weight).sum(1)
        np.testing.assert_allclose(product(weight, kind)[0](x), wanted, atol=1e-4)


def test_a_sum_that_underflows_has_one_sign_at_any_thread_count():
    x, weight = np.zeros((401, 70), np.float32), np.ones((70, 64), np.float32)
    x[:, 0], weight[0], x[:200, 1:] = 1e-30, -1e-30, 1
    x[::2, 1:] *= np.arange(201)[:, None] < 70
    results = {product(weight, "constant", threads=n)[0](x).tobytes() for n in (1, 2, 5)}
    assert len(results) == 1
    assert not np.signbit(np.frombuffer(results.pop(), np.float32)).any()
