import numpy as np
import pytest

from tensorweld.autodiff import gradients, watch
from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind, Op, as_tensor, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ops import maps, nn, reductions
from tensorweld.ops.custom import CustomOp
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tests.ops.composing import evaluate, graph_of, normal

X = normal(3, 5)
opaque = Op("opaque", Kind.HOST, lambda x: x.type, lambda x: x + 1)


def derivative(function):
    def of(x):
        y = function(x := watch(x))
        return gradients([y], [as_tensor(1, y.dtype)], [x])[0]

    return of


def test_derivatives_nest_to_any_order():
    third = derivative(derivative(derivative(maps.sin)))
    np.testing.assert_allclose(evaluate(third, X), -np.cos(X))


def test_an_inner_derivative_holds_a_captured_value_constant():
    outer = derivative(lambda x: x * derivative(lambda y: x + y)(x))
    np.testing.assert_array_equal(evaluate(outer, X), np.ones_like(X))


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3001):
            x = -x
        return x

    np.testing.assert_array_equal(evaluate(derivative(chain), X), -np.ones_like(X))


def test_a_stopped_or_unused_input_has_a_zero_gradient():
    for function in (lambda x: maps.stop_gradient(opaque(x)), lambda x: as_tensor(2, x.dtype)):
        np.testing.assert_array_equal(evaluate(derivative(function), X), 0 * X, strict=True)


def test_a_gradient_has_its_inputs_dtype():
    x = X.astype(np.float32)
    found = evaluate(derivative(lambda x: maps.cast(x, DType.FLOAT64) ** 2), x)
    np.testing.assert_array_equal(found, 2 * x, strict=True)


def test_ties_share_the_gradient():
    found = evaluate(derivative(reductions.max), np.array([1.0, 3, 3]))
    np.testing.assert_array_equal(found, [0, 0.5, 0.5])


def test_symbolic_broadcasts_are_undone():
    x, y = placeholder("x", "float64", ["n", 5]), placeholder("y", "float64", ["m", 1])
    graph = Graph([x, y], gradients([reductions.mean(x * y)], [as_tensor(1, x.dtype)], [x, y]))
    column = normal(3, 1)
    by_x, by_y = interpret(graph, [X, column])
    np.testing.assert_allclose(by_x, np.tile(column, 5) / 15)
    np.testing.assert_allclose(by_y, X.sum(1, keepdims=True) / 15)


def test_regions_are_opened():
    with lowering_blocks(FusionPolicy.DIRECT):
        found = evaluate(derivative(lambda x: nn.add_mul(x, x, nn.relu(x))), X)
    np.testing.assert_allclose(found, 4 * np.maximum(X, 0))


def test_a_custom_op_uses_its_derivative_or_else_its_body():
    def function(x, y, scale):
        return maps.round(x) * scale, y * y

    def straight_through(grads, results, x, y, scale):
        return grads[0] * scale, None

    for given, wanted in [(None, 2 * X), (straight_through, np.full_like(X, 3))]:
        op = CustomOp("quantise", function, given)
        found = evaluate(derivative(lambda x, op=op: maps.add(*op(x, x, scale=3))), X)
        np.testing.assert_allclose(found, wanted)


@pytest.mark.parametrize(
    "bad", [lambda g, y, x: (g, g), lambda g, y, x: 1.0, lambda g, y, x: reductions.sum(g, 1)]
)
def test_a_bad_custom_derivative_is_named(bad):
    with pytest.raises(ModelError, match="derivative of twice"):
        graph_of(derivative(CustomOp("twice", lambda x: x * 2, bad)), X)


def test_an_op_with_no_derivative_is_named_with_its_origin():
    with stamping("model.py:7"), pytest.raises(UnsupportedError, match=r"opaque at model\.py:7"):
        graph_of(derivative(opaque), X)


def test_integers_have_no_gradient():
    with pytest.raises(InputError, match="Only floats"):
        graph_of(derivative(lambda x: x), np.arange(3))
