"""Folding, sharing and algebra: what they remove, and what they must leave."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ops import indexing, maps, views
from tensorweld.ops.maps import cast
from tensorweld.passes.algebra import simplify
from tensorweld.passes.folding import fold_constants
from tensorweld.passes.runner import FunctionPass
from tensorweld.passes.sharing import share_subexpressions

F16, F32, F64 = DType.FLOAT16, DType.FLOAT32, DType.FLOAT64


def cleaned(function):
    x = placeholder("x", F32, (3, 5))
    with stamping("here"):
        graph = Graph([x], [function(x)])
    return tw.run_passes(graph, [fold_constants, simplify, share_subexpressions])


@pytest.mark.parametrize(
    "function, ops",
    [
        (lambda x: x * maps.exp(constant(np.ones(5, np.float32))), ["mul"]),
        (lambda x: maps.exp(x + 1) * maps.exp(x + 1), ["add", "exp", "mul"]),
        (lambda x: (x * 1 - 0) / 1, []),
        (lambda x: x**2 / 4, ["mul", "mul"]),
        (lambda x: views.matrix_transpose(views.matrix_transpose(x)), []),
        (lambda x: views.reshape(views.reshape(x, (15,)), (5, 3)), ["reshape"]),
        (lambda x: cast(cast(x, F64), F32), []),
        (lambda x: maps.exp(views.broadcast_to(x, (7, 3, 5))), ["exp", "broadcast"]),
        # Each of these would change a bit, the sign of a zero, or a NaN.
        (lambda x: x + 0, ["add"]),
        (lambda x: x * 0, ["mul"]),
        (lambda x: x / 3, ["div"]),
        (lambda x: (x + 1) + 2, ["add", "add"]),
        (lambda x: x * 0.0 + x * -0.0, ["mul", "mul", "add"]),
        (lambda x: cast(cast(x, F16), F32), ["cast", "cast"]),
        (lambda x: cast(cast(x, DType.INT64), F32), ["cast", "cast"]),
    ],
)
def test_what_is_left(function, ops):
    assert [node.op.name for node in cleaned(function).nodes] == ops


def test_a_new_node_keeps_its_origin_and_names_its_pass():
    old, new = cleaned(lambda x: maps.exp(x) ** 2).nodes
    assert (old.origin, old.made_by, new.origin, new.made_by) == ("here", "", "here", "simplify")


def test_a_large_broadcast_is_not_folded_into_memory():
    graph = Graph([], [maps.exp(views.full((10**5, 10**4), 1, F32))])
    [node] = tw.run_passes(graph, [simplify, fold_constants]).nodes
    assert node.op.name == "broadcast"


def test_a_constant_index_out_of_range_fails_the_call_not_the_compilation():
    model = tw.compile(Graph([], [indexing.take(constant([1.0, 2.0]), constant([1, 5]), 0)]))
    with pytest.raises(tw.InputError, match="5"):
        model()


@pytest.mark.parametrize(
    "breakage, complaint",
    [
        (lambda graph: None, "NoneType"),
        (lambda graph: graph.with_outputs([cast(graph.outputs[0], F64)]), "float64"),
        (lambda graph: graph.rewrite(lambda node: placeholder("stray", F32, (3, 5))), "stray"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(breakage, complaint):
    with pytest.raises(tw.ModelError, match=rf"'vandal' broke the graph.*{complaint}"):
        tw.run_passes(cleaned(maps.exp), [simplify, FunctionPass("vandal", breakage)])


def test_verbose_prints_the_graph_before_each_pass(capsys):
    tw.run_passes(cleaned(maps.exp), [simplify, fold_constants], verbose=True)
    printed = capsys.readouterr().out
    assert printed.count("exp(x)") == 2
    assert printed.index("before simplify") < printed.index("before fold_constants")
