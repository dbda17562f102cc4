import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import InputError
from tensorweld.ir.checks import Check, SizeMismatch
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Op, TensorType, constant, placeholder
from tensorweld.ir.size import symbol
from tensorweld.ops import indexing, views
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages


def mix(x, y):
    """Each task reads what another one wrote."""
    return 3 * views.flip(x, 0) + y


def chain(length, threads):
    """Two kernels for each link, on the two values before it."""
    values = [placeholder(name, "int64", ["n"]) for name in "xy"]
    for _ in range(length):
        values.append(mix(*values[-2:]))
    return compile_graph(Graph(values[:2], values[-1:]), Options(threads, fuse=False))


def chain_in_numpy(length, x, y):
    for _ in range(length):
        x, y = y, 3 * x[::-1] + y
    return y


def pair(length):
    return list(np.random.default_rng(length).integers(-99, 99, (2, length)))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("guarding", [contextlib.nullcontext, guard_pages])
def test_steps_run_in_order_at_any_size(threads, guarding):
    with guarding():
        plan = chain(9, threads)
    for length in (0, 1, 7, 1001, 70_001, 7):
        [result] = plan.run(pair(length))
        np.testing.assert_array_equal(result, chain_in_numpy(9, *pair(length)))


def test_a_long_chain_needs_only_three_bays():
    [part] = chain(40, 1).first.plan.layout.parts
    assert len(part.work.code.bays) == 3


def test_inputs_may_be_strided_unaligned_or_of_an_equal_dtype():
    x, y = pair(33)
    unaligned = np.ndarray(33, np.int64, bytearray(33 * 8 + 1), 1)
    unaligned[:] = y
    plan = chain(2, 1)
    for arrays in ([x[::-1], unaligned], [x.astype(np.longlong), np.broadcast_to(y[0], 33)]):
        np.testing.assert_array_equal(plan.run(arrays)[0], chain_in_numpy(2, *arrays))


def test_an_entry_runs_only_what_it_was_made_for():
    x, y = pair(12)
    entry = chain(3, 1).entry([x, y])
    np.testing.assert_array_equal(entry(y, x)[0], chain_in_numpy(3, y, x))
    for other in (x[::-1], x[:11], x.astype(np.uint64), x.reshape(12, 1), list(x), 3, None):
        assert entry(x, other) is None
    assert entry(x) is None


def test_sizes_that_disagree_name_the_input():
    with pytest.raises(SizeMismatch, match=r"'y' has shape \(4,\)"):
        chain(1, 1).run([pair(3)[0], pair(4)[0]])


def test_a_bad_index_is_named_and_the_plan_still_works():
    indices = placeholder("indices", "int64", ["n"])
    out = indexing.take(constant(np.arange(5) * 10), indices, 0)
    plan = compile_graph(Graph([indices], [out]), Options(2))
    with pytest.raises(InputError, match=r"Index 77 .* size 5 .*'indices'"):
        plan.run([np.array([1] * 99 + [77])])
    assert plan.run([np.array([4, 0])])[0].tolist() == [40, 0]


def test_a_host_step_defines_sizes_for_later_steps_and_checks():
    x, found = placeholder("x", "int64", ["n"]), symbol("found")
    positives = Op(
        "positives", Kind.HOST, lambda x: TensorType(x.dtype, (found,)), lambda x: x[x > 0][::-1]
    )
    kept = positives(mix(x, x))
    check = Check(found, 9, False, "too many", "")
    plan = compile_graph(Graph([x], [mix(kept, kept)], checks=[check]), Options(1))
    given = pair(11)[0]
    mixed = 3 * given[::-1] + given
    wanted = mixed[mixed > 0][::-1]
    np.testing.assert_array_equal(plan.run([given])[0], 3 * wanted[::-1] + wanted)
    assert [kernel.seconds > 0 for kernel in plan.profile([given]).kernels] == [True] * 3
    with pytest.raises(SizeMismatch, match="found is 11"):
        plan.run([np.abs(given) + 1])


def test_a_model_enters_native_code_directly_from_its_second_call(monkeypatch):
    x, y = pair(9)
    model = tw.compile(chain(2, 1).source)
    model(x, y)
    monkeypatch.delattr("tensorweld.model.dispatch.Dispatcher.apply")
    np.testing.assert_array_equal(model(y, x), chain_in_numpy(2, y, x))


def test_callers_can_share_a_plan():
    plan = chain(20, 3)

    def call(length):
        return np.array_equal(plan.run(pair(length))[0], chain_in_numpy(20, *pair(length)))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, [n * 3701 % 90_000 for n in range(120)]))


def test_a_guard_page_catches_a_read_past_the_end():
    script = """
import ctypes
from tests.guards import guarded_bytes
buffer = guarded_bytes(13)
print(len(ctypes.string_at(buffer.ctypes.data, 13)), flush=True)
ctypes.string_at(buffer.ctypes.data, 14)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "13\n"
    assert child.returncode < 0
