import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ir.verifier import verify
from tensorweld.ops import maps, views


def test_a_graph_holds_only_what_its_outputs_need():
    x = placeholder("x", "float32", (3,))
    maps.exp(x)
    assert [node.op.name for node in Graph([x], [maps.tanh(x) + 1]).nodes] == ["tanh", "add"]


def test_sizes_that_cannot_agree_are_refused_when_the_node_is_made():
    with pytest.raises(tw.ModelError, match=r"add\(float32\[3\], float32\[4\]\).*3 is not 4"):
        placeholder("x", "float32", (3,)) + placeholder("y", "float32", (4,))


def test_sizes_that_may_agree_are_checked_at_the_call():
    x, y = placeholder("x", "float32", ("n",)), placeholder("y", "float32", ("m",))
    with stamping("the sum"):
        graph = Graph([x, y], [x + y])
    ones = np.ones(5, np.float32)
    assert interpret(graph, [ones, ones])[0].tolist() == [2] * 5
    with pytest.raises(tw.InputError, match=r"n is 5 and m is 2.*at the sum"):
        interpret(graph, [ones, ones[:2]])


def test_a_check_outlives_the_node_that_needed_it():
    x = placeholder("x", "float32", ("n",))
    graph = Graph([x], [views.reshape(views.reshape(x, (2, 3)), x.shape)])
    with pytest.raises(tw.InputError, match="n is 5"):
        tw.compile(graph)(np.ones(5, np.float32))


def test_the_verifier_names_a_value_from_nowhere():
    x, stray = placeholder("x", "float32", (3,)), placeholder("stray", "float32", (3,))
    with pytest.raises(tw.ModelError, match="stray is used"):
        verify(Graph([x], [x + stray]))


def test_the_verifier_names_a_size_from_nowhere():
    with pytest.raises(tw.ModelError, match="no input gives the size 'n'"):
        verify(Graph([], [views.iota(placeholder("x", "bool", ("n",)).size)]))


def test_the_printer_shows_types_origins_and_no_control_characters():
    x = placeholder("x\x1b[2J", "float32", ("n", 3))
    with stamping("line\n7"):
        graph = Graph([x], [x * constant(np.ones(3, np.float32), name="scale") + 0.5])
    assert str(graph).splitlines() == [
        r"graph(x\x1b[2J: float32[n, 3]):",
        r"  %0: float32[n, 3] = mul(x\x1b[2J, scale:float32[3])  # line\n7",
        r"  %1: float32[n, 3] = add(%0, 0.5)  # line\n7",
        "  return %1",
    ]
