"""Every primitive, composed function and block against finite differences, to second order."""

import pkgutil
from functools import partial
from importlib import import_module

import numpy as np
import pytest

from tensorweld import ops
from tensorweld.ir.dtype import DType
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import PRIMITIVES, Kind, constant
from tensorweld.ops import checking, conv, indexing, maps, math, pooling, reductions, views
from tensorweld.ops.einsum import einsum
from tensorweld.ops.matmul import matmul
from tensorweld.ops.mixing import mix
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.autodiff.differences import assert_matches_differences, backward_graph
from tests.ops import block_cases
from tests.ops.composing import graph_of, normal

X, ROW, COLUMN, CUBE = normal(3, 5), normal(5), normal(3, 1), normal(2, 3, 5)
POSITIVE, INSIDE = np.abs(X) + 0.1, np.tanh(X) * 0.9
ONE_ZERO, AT_ZERO = np.where(np.eye(3, 5), 0, X), np.array([0, 0.3, -0.6])
TWO_ZEROS = np.where(np.eye(3, 5) + np.eye(3, 5, 2), 0, X)
REPEATED = constant(np.array([[4, 0, 4, -1], [1, 2, 3, 3], [0, 0, 0, 2]]))
FLAGS = constant(X > 0)


def scattered(how):
    return lambda base, updates: indexing.scatter(base, updates, [REPEATED], (0, None), how)


def through_complex(x, y):
    z = maps.complex(x, y)
    w = maps.log(maps.sin(z) / maps.sqrt(z) + maps.tanh(z) ** z)
    return [maps.real(w), maps.imag(w), maps.abs(z)]


def named(module, names, *arrays):
    return {name: (getattr(module, name), *arrays) for name in names.split()}


CASES = {
    **named(maps, "add sub mul div maximum minimum copysign fmod atan2", COLUMN, ROW),
    **named(maps, "copy neg abs floor ceil trunc round exp expm1 tanh sigmoid erf sin cos", X),
    **named(maps, "sqrt log log1p", POSITIVE),
    **named(math, "tan asin acos atan sinh cosh asinh atanh exp2", np.append(INSIDE, 0)),
    **named(math, "log2 log10 rsqrt reciprocal", np.append(POSITIVE, [1, 8, 100])),
    **named(math, "cbrt erfc sign variance logsumexp", X * 2),
    **named(math, "hypot logaddexp fmax fmin mod floor_divide", COLUMN, ROW),
    "acosh": (math.acosh, POSITIVE + 1),
    "logaddexp of equals": (math.logaddexp, X, X),
    "clip": (math.clip, X, -np.abs(ROW), np.abs(COLUMN)),
    "fma": (maps.fma, X, ROW, COLUMN),
    "rank 0": (maps.mul, normal(), X),
    "pow": (maps.pow, POSITIVE, ROW),
    "powers at zero": (lambda x: [x**0, x**1, x**2, x**3], AT_ZERO),
    "where": (lambda x, y: maps.where(FLAGS, x, y), ROW, COLUMN),
    "cast": (lambda x: x * maps.cast(maps.cast(x * 3, DType.INT32), x.dtype), X),
    "complex": (through_complex, X, ROW),
    "reshape": (lambda x: views.reshape(x, (5, 6)), CUBE),
    "transpose": (lambda x: views.transpose(x, (1, 2, 0)), CUBE),
    "broadcast": (lambda x: views.broadcast_to(x, (2, 3, 7)), COLUMN),
    "slice": (lambda x: views.strided_slice(x, (1, 0, 4), (1, 2, -3), (1, 2, 2)), CUBE),
    "place": (lambda x, y: views.place(x, y, (2, 1), (-2, 2)), X, normal(2, 2)),
    "pad": (lambda x, fill: views.pad(x, [(1, 2), (-1, 3)], fill), X, normal()),
    "concat": (lambda x, y: views.concat([x, y, x], 1), X, COLUMN),
    **{
        f"{name} over {axes}": (partial(getattr(reductions, name), axes=axes, keepdims=keep), CUBE)
        for name in ("sum", "prod", "max", "min", "mean")
        for axes, keep in [(1, False), ((0, 2), True), (None, False)]
    },
    "cumsum": (partial(reductions.cumsum, axis=1), CUBE),
    "cumprod": (partial(reductions.cumprod, axis=1), CUBE),
    "cummax": (partial(reductions.cummax, axis=1), CUBE),
    "recurrence": (partial(reductions.recurrence, axis=1), X, ONE_ZERO),
    "sort": (partial(indexing.sort, axis=1), CUBE),
    "take": (lambda x: indexing.take(x, REPEATED, 1), X),
    "take clamped": (lambda x: indexing.take(x, REPEATED, 0, clamp=True), X),
    "check": (lambda x: checking.checked(x, x < 9, "too large"), X),
    "take along": (lambda x: indexing.take_along_axis(x, REPEATED, 1), X),
    **{
        f"scatter {how}": (scattered(how), X, normal(3, 4))
        for how in ("replace", "add", "mul", "maximum", "minimum")
    },
    "matmul": (matmul, CUBE, normal(5, 7)),
    "matmul batched": (matmul, normal(2, 1, 3, 5), normal(4, 5, 7)),
    "matmul of vectors": (lambda x, y: [matmul(x, y), matmul(y, y)], X, ROW),
    "einsum": (partial(einsum, "iij,kj->ki"), normal(3, 3, 5), normal(2, 5)),
    "mix": (partial(mix, matrix=((1.0, 0.0, -1.0), (0.5, 2.0, 0.0)), axis=1), CUBE),
    "conv": (
        partial(conv.conv, strides=(2, 1), pads=1, dilations=(1, 2), groups=2),
        normal(2, 4, 5, 7),
        normal(6, 2, 3, 2),
        normal(6),
    ),
    "pooling": (
        lambda x: [pooling.max_pool(x, (2, 3)), pooling.average_pool(x, (3, 2))],
        normal(1, 2, 5, 7),
    ),
}
AT_ZEROS = {
    f"{name} with {count}": (function, x)
    for count, x in [
        ("a zero", ONE_ZERO),
        ("two zeros", TWO_ZEROS),
        ("only zeros", X * 0),
        ("tiny factors", np.where(TWO_ZEROS, X, 1e-200)),
    ]
    for name, function in [
        ("prod", partial(reductions.prod, axes=1)),
        ("cumprod", partial(reductions.cumprod, axis=1)),
        ("scatter mul", lambda x: scattered("mul")(constant(X), views.narrow(x, 1, 0, 4))),
    ]
}


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    function, *arrays = CASES[name]
    assert_matches_differences(*assert_matches_differences(graph_of(function, *arrays), arrays))


@pytest.mark.parametrize("name", AT_ZEROS)
def test_products_that_hold_zeros(name):
    function, x = AT_ZEROS[name]
    graph, arrays = graph_of(function, x), [x]
    for _ in range(3):
        graph, arrays = assert_matches_differences(graph, arrays)


@pytest.mark.parametrize("policy", FusionPolicy)
@pytest.mark.parametrize("name", block_cases.CASES)
def test_blocks(name, policy):
    arrays = block_cases.arguments(name)
    with lowering_blocks(policy):
        graph = graph_of(block_cases.CASES[name][0], *arrays)
    assert_matches_differences(graph, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, *(f"block {name}" for name in block_cases.CASES)])
def test_compiled_backward_graphs_match_the_reference(name):
    if name in CASES:
        function, *arrays = CASES[name]
    else:
        block = name.removeprefix("block ")
        function, arrays = block_cases.CASES[block][0], block_cases.arguments(block)
    backward, arrays = assert_matches_differences(graph_of(function, *arrays), arrays)
    results = compile_graph(backward, Options()).run(arrays)
    for found, wanted in zip(results, interpret(backward, arrays), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-12, strict=True)


def test_no_differentiable_primitive_is_missed():
    for module in pkgutil.walk_packages(ops.__path__, "tensorweld.ops."):
        import_module(module.name)
    checked = set()
    for function, *arrays in CASES.values():
        # The backward graph is differentiated too, for the second derivative.
        backward = backward_graph(graph_of(function, *arrays), range(len(arrays)))
        checked |= {node.op.name for node in backward.nodes}
    compiled = {
        name: op for name, op in PRIMITIVES.items() if op.kind not in (Kind.HOST, Kind.REGION)
    }
    not_floats = "equal not_equal less less_equal and or xor not shift_left shift_right quotient"
    not_floats += " argsort iota size restride dequantize packed_matmul"
    not_floats += " compact ordered leading"  # Passes make these, after any differentiation.
    assert {name for name, op in compiled.items() if not op.vjp} == set(not_floats.split())
    assert {name for name, op in compiled.items() if op.vjp} - checked == set()
