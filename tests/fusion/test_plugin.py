"""The example package, which extends tensorweld through public names only."""

import runpy
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import build
from tests.ops.composing import normal

ROOT = Path(__file__).parents[2] / "examples" / "plugin"
X, W = normal(5, 7), normal(7, 19)


@pytest.fixture
def plugin():
    return SimpleNamespace(**runpy.run_path(ROOT / "tensorweld_softsign" / "__init__.py"))


def test_the_op_fuses_into_its_neighbours_once_its_entry_points_fragment_is_known(plugin):
    def layer(x, w):
        return plugin.softsign(x @ w) * 3

    assert tw.fusion_role(plugin.softsign) is None
    assert len(tw.jit(layer).report(X, W).kernels) == 3

    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    [target] = groups["tensorweld.fusion_fragments"].values()
    tw.register_fusion_fragment(getattr(plugin, target.removeprefix("tensorweld_softsign:")))
    compiled = tw.jit(layer)
    [kernel] = compiled.report(X, W).kernels
    assert "softsign" in kernel.patterns
    np.testing.assert_allclose(compiled(X, W), 3 * (X @ W) / (1 + np.abs(X @ W)))


def test_the_op_has_its_derivative(plugin):
    grad = tw.grad(lambda x: plugin.softsign(x).sum())(X)
    np.testing.assert_allclose(grad, (1 + np.abs(X)) ** -2)


def test_the_pass_rewrites_divisions_and_keeps_their_origins(plugin):
    third = tw.jit(lambda x: x / 3, passes=[plugin.multiply_by_reciprocals])
    np.testing.assert_array_equal(third(X), X * (1 / 3))
    [before] = (graph := third.graph(X)).nodes
    [after] = tw.run_passes(graph, [plugin.multiply_by_reciprocals]).nodes
    assert (after.op.name, after.made_by) == ("mul", "multiply_by_reciprocals")
    assert after.origin == before.origin


def test_a_custom_op_can_be_a_pattern(plugin):
    tw.register_fusion_fragment(plugin.FRAGMENT)
    tw.register_pattern("squashed", plugin.softsign)
    [kernel] = tw.jit(lambda x: plugin.softsign(x + 1)).report(X).kernels
    assert "squashed" in kernel.patterns


def test_a_plug_in_transform_runs_its_own_function():
    @tw.custom_op(role=tw.FusionRole.TRANSFORM_STEP)
    def every_third(image):
        return image[::3, ::-1]

    compiled = tw.jit(lambda image: every_third(image) * 2)
    np.testing.assert_array_equal(compiled(W), W[::3, ::-1] * 2)
    [kernel] = compiled.report(W).kernels
    assert {"transform_region", "region_prologue"} <= set(kernel.patterns)


def test_a_pass_that_breaks_the_graph_is_named():
    @build.graph_pass
    def careless(graph):
        return graph.rewrite(lambda node: build.cast(node.output, np.float32))

    with pytest.raises(tw.ModelError, match="'careless' broke the graph"):
        tw.jit(lambda x: np.sin(x) + x, passes=[careless])(X)
