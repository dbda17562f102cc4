"""Calls of a jitted function: arguments, results, and when it compiles again."""

import collections
import inspect
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, assert_same, sample


@tw.jit
def softmax(x):
    """Along the last axis."""
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def compilations_over(function, *calls, **options):
    jitted = tw.jit(function, **options)
    for args in calls:
        assert_matches_numpy(function, *args, jitted=jitted)
    return jitted.compilations


def test_arguments_and_results_nest():
    Pair = collections.namedtuple("Pair", "left right")

    def function(params, pair, *rest, gain=1.0, label=None):
        y = pair.left @ params["w"][0] * gain + rest[0]
        return {"y": Pair(y, [y.sum(), gain + 1]), "same": pair.right, "other": (label, 2, None)}

    arguments = {"w": [sample(5, 7)]}, Pair(sample(3, 5), sample()), 2
    assert_matches_numpy(function, *arguments, gain=0.5, label="text")


def test_a_function_may_have_no_arrays_to_take_or_give():
    assert_matches_numpy(lambda: np.arange(3))
    assert_matches_numpy(lambda x: x.shape, sample(3))
    assert_matches_numpy(lambda a, b: (a // b, np.hypot(a, b)), 7, 2)


def test_numbers_are_run_time_values_with_pythons_arithmetic():
    def function(x, rate, step):
        return x * (rate / (1 - 0.9**step)) + (step * 2**70 % 7) if rate > 0 else x

    calls = [(sample(7), 0.1 * step, step) for step in range(1, 6)]
    assert compilations_over(function, *calls) == ["the first call"]
    assert len(compilations_over(function, *calls, (sample(7), -1.0, 1), *calls)) == 2
    with pytest.raises(ZeroDivisionError):
        compilations_over(function, calls[0], (sample(7), 0.1, 0))


def test_a_number_that_python_needs_is_specialised_on():
    def function(x, count, flag):
        for _ in range(count):
            x = x * 2
        return x + np.zeros(count).sum() if flag else x

    calls = [(sample(7), count, flag) for count, flag in [(1, True), (3, True), (1, False)]]
    first, by_count, by_flag = compilations_over(function, *calls, *calls)
    line = function.__code__.co_firstlineno + 1
    assert by_count == f"count changed, and {__file__}:{line} needs its value"
    assert (first, by_flag) == ("the first call", "flag changed")


def test_type_tests_take_the_branch_that_they_take_untraced():
    def function(x, n, scale):
        values = (x, x.sum(), n, scale, x.shape[0], n / 2)
        kinds = (np.ndarray, np.floating, int, float)
        return [[isinstance(v, kind) for kind in kinds] + [np.isscalar(v)] for v in values]

    compilations_over(function, (sample(3), 1, 1.0), (sample(4), 2, np.float32(1)))


def test_static_arguments_are_python_values():
    def function(x, axes, options):
        assert all(type(axis) is int for axis in axes)
        return x.sum(tuple(axes)) * options["gain"]

    x = sample(3, 5)
    calls = [(x, [0], {"gain": 1.0}), (x, [1], {"gain": 1.0}), (x, [0], {"gain": 2.0})]
    assert len(compilations_over(function, *calls, *calls, static=["axes", "options"])) == 3


def test_a_size_that_changes_becomes_symbolic():
    def function(x, y):
        n, d = x.shape
        z = (x[1:] - y[:-1]).reshape(n - 1, -1) / np.sqrt(d) + np.arange(d)
        return z.sum(0) / len(x), np.zeros((n, 2)), n * d

    calls = [(sample(n, 5), sample(n, 5, seed=1)) for n in (3, 4, 9, 2, 17)]
    assert compilations_over(function, *calls)[1:] == [
        "'x' has shape (4, 5), but should have (3, 5)"
    ]


def test_symbolic_sizes_serve_zero_and_one_and_still_broadcast():
    shapes = [(3, 3), (5, 5), (1, 1), (0, 0), (1, 7), (7, 1), (1, 9), (6, 6)]
    calls = [(sample(m), sample(n, seed=1)) for m, n in shapes]
    assert len(compilations_over(np.add, *calls)) == 4
    with pytest.raises(tw.InputError, match="4 is not 6"):
        tw.jit(np.add)(sample(4), sample(6))


def test_python_that_depends_on_a_size_is_guarded():
    def function(x):
        y = x[:4] + x[1:2].squeeze() + x[x.shape[0] - 2 :].sum()
        return (y if x.shape[0] % 2 else -y), x[2:].squeeze(), x[2:] * sample(3)[:, None]

    compilations_over(function, *[(sample(n),) for n in (5, 7, 9, 8, 3, 2, 6)])
    compilations_over(
        lambda x, y: x[2:] + y, *[(sample(n + 2), sample(m)) for n, m in [(4, 4), (5, 5), (1, 6)]]
    )
    compilations_over(lambda x: x / math.sqrt(x.shape[0]), *[(sample(n),) for n in (2, 3, 4)])


def test_a_shape_error_is_still_raised_once_sizes_are_symbolic():
    jitted = tw.jit(lambda x, y: (x + y, x.max()))
    for n in (2, 3):
        jitted(sample(n), sample(n))
    for m, n in [(4, 5), (0, 0)]:
        with pytest.raises(tw.InputError):
            jitted(sample(m), sample(n))


def test_a_new_dtype_is_explained():
    reasons = compilations_over(np.square, (sample(3),), (sample(3, dtype=np.int8),))
    assert "a 1-dimensional int8 array, not a 1-dimensional float32 array" in reasons[1]


def test_arguments_may_have_any_layout_and_are_never_written():
    x = sample(4, 6, 5)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    layouts = [x, x.T, x.transpose(1, 0, 2), x[::-1], x[:, ::2], np.broadcast_to(x[0], x.shape)]
    calls = [(y,) for y in (*layouts, unaligned, x.astype(">f4"))]
    compilations_over(lambda x: x[1:] * 2 + x.sum(0), *calls, *calls)
    assert_same(x, sample(4, 6, 5), exact=True)


def test_a_change_in_place_is_seen_and_results_share_no_memory():
    x, w = sample(3, 5), sample(5, 7)
    jitted = tw.jit(lambda x, w: (x, x, x[1:], x @ w, np.ones(3)))
    first = jitted(x, w)
    w *= 2
    second = jitted(x, w)
    assert_same(second[3], first[3] * 2)
    arrays = [x, *first, *second]
    assert all(y.flags.writeable for y in arrays)
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_jitted_functions_nest_into_one_graph():
    power = tw.jit(lambda x, n: x**n if type(n) is int else None, static="n")
    outer = tw.jit(lambda x, n: power(softmax(x), n))
    x = sample(3, 5)
    assert_same(outer(x, 2), softmax.__wrapped__(x) ** 2)
    assert (len(outer.compilations), power.compilations) == (1, [])


def test_the_graph_has_the_users_lines_and_compiles_on_its_own():
    x = sample(3, 5)
    graph = softmax.graph(x)
    first = softmax.__wrapped__.__code__.co_firstlineno
    found = [(node.op.name, node.origin) for node in graph.nodes]
    lines = {"max": 3, "sub": 3, "exp": 3, "sum": 4, "div": 4}
    assert found == [(name, f"{__file__}:{first + line}") for name, line in lines.items()]
    assert_same(tw.compile(graph)(x=x), softmax(x))


def test_it_reports_on_profiles_and_verifies_the_plan_of_a_call():
    x = sample(5, 37)
    [kernel] = softmax.report(x).kernels
    assert "softmax" in kernel.patterns
    assert softmax.report(sample(10, 37)).kernels[0].bytes_moved == 2 * kernel.bytes_moved
    assert len(softmax.profile(x).kernels) == 1
    assert softmax.verify(x).ok


def test_a_transposed_argument_is_passed_as_it_lies():
    class Spy:
        name = "spy"

        def run(self, graph):
            self.shapes = [x.shape for x in graph.inputs]
            return graph

    spy = Spy()
    assert_matches_numpy(np.exp, sample(3, 5).T, jitted=tw.jit(np.exp, passes=[spy]))
    assert spy.shapes == [(3, 5)]


def test_it_keeps_its_name_and_signature_and_pickles():
    assert (softmax.__name__, softmax.__doc__) == ("softmax", "Along the last axis.")
    assert list(inspect.signature(softmax).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(softmax)) is softmax
    copy = pickle.loads(pickle.dumps(tw.jit(np.sum, static="axis", fuse=False)))
    assert_same(copy(sample(3, 5), axis=1), sample(3, 5).sum(1))


def test_threads_share_one_compilation():
    weight = sample(5, 7)
    function = lambda x, scale: np.tanh(x @ weight) * scale  # noqa: E731
    jitted = tw.jit(function)

    def work(seed):
        for step in range(20):
            assert_matches_numpy(function, sample(3, 5, seed=seed), step / 2, jitted=jitted)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert jitted.compilations == ["the first call"]


def test_a_first_call_loads_no_heavy_library():
    script = (
        "import sys, numpy as np, tensorweld as tw; tw.jit(lambda x: x + 1)(np.ones(3)); "
        "print({'onnx', 'torch', 'scipy', 'rich', 'ml_dtypes'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
