"""Naming alone, on graphs that no pass has touched."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import build
from tensorweld.fusion.patterns import name_patterns
from tensorweld.ir.provenance import stamping
from tensorweld.ops.conv import conv
from tests.fusion.spellings import NEAR_MISSES, SPELLINGS, arguments, flattened
from tests.ops import block_cases
from tests.ops.composing import graph_of, normal

HITS, MISSES = flattened(SPELLINGS), flattened(NEAR_MISSES)


def names_of(function, dtype=np.float32):
    return name_patterns(tw.jit(function).graph(*arguments(function, dtype)).nodes)


@pytest.mark.parametrize("case", HITS)
def test_each_spelling_is_named(case):
    name, function = HITS[case]
    assert name in names_of(function)


@pytest.mark.parametrize("case", MISSES)
def test_a_near_miss_is_not(case):
    name, function = MISSES[case]
    assert name not in names_of(function)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    "case", [x for x in block_cases.CASES if x.partition("/")[0] in list(tw.FusionPattern)]
)
def test_a_block_has_its_own_name(case, dtype):
    arrays = [x.astype(dtype) for x in block_cases.arguments(case)]
    found = name_patterns(graph_of(block_cases.CASES[case][0], *arrays).nodes)
    assert case.partition("/")[0] in found


def test_a_symbolic_count_must_be_the_sums_own():
    x = build.input("x", "float32", ["rows", "columns"])
    own, other = (build.graph(lambda x, n=n: build.sum(x, 1) / x.shape[n], x) for n in (1, 0))
    assert "sum_div_to_mean" in name_patterns(own.nodes)
    assert "sum_div_to_mean" not in name_patterns(other.nodes)


def test_a_batch_of_one_is_still_broadcast_against():
    graph = graph_of(lambda x, a, b: x * a + b, normal(1, 5), normal(5), normal(5))
    assert "affine" in name_patterns(graph.nodes)


def test_work_outside_the_kernel_does_not_count():
    graph = graph_of(lambda x, w, b: build.tanh(x @ w + b), normal(3, 5), normal(5, 7), normal(7))
    assert name_patterns(graph.nodes)[:2] == ["matmul_bias_activation", "matmul_bias"]
    assert name_patterns(graph.nodes[1:]) == ["elementwise_chain"]


def test_a_convolution_is_named_for_given_or_folded_statistics_but_not_in_training():
    def given(x, w, mean, var):
        return build.nn.relu(build.nn.batch_norm(conv(x, w), mean, var, var, mean))

    def folded(x, w, mean, var):
        with stamping(mark="conv_bn"):
            y = conv(x, w, mean)
        return build.nn.relu(y)

    def training(x, w, mean, var):
        y = conv(x, w)
        centred = y - build.mean(y, (0, 2), keepdims=True)
        return centred / build.sqrt(build.mean(centred * centred, (0, 2), keepdims=True) + 1e-5)

    arrays = normal(2, 3, 7), normal(5, 3, 2), normal(5), normal(5)
    for function in (given, folded):
        assert name_patterns(graph_of(function, *arrays).nodes)[:2] == [
            "conv_bn_activation",
            "conv_bn",
        ]
    found = name_patterns(graph_of(training, *arrays).nodes)
    assert not {"conv_bn", "batch_norm", "layer_norm"} & set(found)


def test_a_users_formula_matches_in_any_order_and_grouping():
    tw.register_pattern("softsign", lambda x: x / (1 + np.abs(x)))
    tw.register_pattern("unit", lambda x: x / np.sqrt(np.sum(x**2, axis=-1, keepdims=True)))
    assert names_of(lambda x: (1 / (abs(x) + 1)) * x)[0] == "softsign"
    assert "softsign" not in names_of(lambda x, y: x / (1 + abs(y)))
    assert "unit" in names_of(lambda x: x * (x * x).sum(0) ** -0.5)
    assert "unit" not in names_of(lambda square: square / np.sqrt((square**2).sum(1)))


@pytest.mark.parametrize(
    ("name", "formula", "message"),
    [
        ("softmax", lambda x: x + 1, "built-in"),
        ("sorted", lambda x: np.sort(x), "cannot use 'sort'"),
        ("sliced", lambda x: x[0], "not a pattern's formula"),
        ("three", 3, "function of its operands"),
    ],
)
def test_a_bad_pattern_is_refused(name, formula, message):
    with pytest.raises(tw.InputError, match=message):
        tw.register_pattern(name, formula)


def test_a_long_chain_needs_no_recursion():
    def chain(x, y):
        for _ in range(600):
            x = x * y + x
        return x

    found = name_patterns(graph_of(chain, normal(3), normal(3)).nodes)
    assert found == ["add_mul", "mul_add", "elementwise_chain"]


def test_a_transforms_own_arithmetic_earns_no_name():
    frame, boxes = np.ones((9, 11, 3), np.uint8), np.array([[1, 2, 5, 4]])
    scaled = tw.jit(lambda f, b: np.tanh(tw.image.crop_resize(f, b, (3, 2)) * 2) * 3)
    [kernel] = scaled.report(frame, boxes).kernels
    assert "tanh_scale" in kernel.patterns
    assert {"relu_add", "mul_add", "add_mul", "affine"}.isdisjoint(kernel.patterns)
