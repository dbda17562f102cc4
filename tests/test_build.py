import numpy as np
import pytest
from scipy.special import softmax

import tensorweld as tw
from tensorweld import build
from tests.ops.composing import normal


@pytest.mark.parametrize("policy", tw.FusionPolicy)
def test_a_graph_of_blocks_and_primitives_compiles_for_any_batch(policy):
    w = normal(5, 7)

    def network(x):
        hidden = build.tanh(build.nn.linear(x, build.constant(w))) * 2
        return {"chances": build.nn.softmax(hidden), "best": build.argmax(hidden, -1)}

    graph = build.graph(
        network, build.input("x", np.float64, ["batch", np.int64(5)]), policy=policy
    )
    assert sum(node.op.name == "region" for node in graph.nodes) == 2 * policy.is_direct
    assert {node.origin for node in graph.nodes} == {"network"}
    model = tw.compile(graph)
    for x in (normal(3, 5), normal(1, 5)):
        results = model.run({"x": x})
        np.testing.assert_allclose(results["chances"], softmax(2 * np.tanh(x @ w), -1))
        np.testing.assert_array_equal(results["best"], (x @ w).argmax(-1))


def test_a_constant_is_a_copy():
    array = np.ones(3)
    constant = build.constant(array)
    array[:] = 0
    np.testing.assert_array_equal(constant.value, 1)


def test_mistakes_are_refused():
    x, y = (build.input(name, "float32", [3]) for name in "xy")
    with pytest.raises(tw.InputError, match="a name"):
        build.input("x", "float32", [-1, 3])
    with pytest.raises(tw.InputError, match="different names"):
        build.graph(build.maximum, x, x)
    with pytest.raises(tw.InputError, match="must return tensors"):
        build.graph(lambda x: None, x)
    with pytest.raises(tw.ModelError, match="y is used, but is not an input"):
        build.graph(lambda x: x + y, x)
    with pytest.raises(tw.ModelError, match="one dtype"):
        build.graph(lambda x: x + build.cast(x, "float64"), x)
