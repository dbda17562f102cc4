import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorweld import InputError
from tensorweld.backends.cpu.program import HostStep, Program
from tensorweld.backends.cpu.runtime.guards import guard_pages
from tensorweld.backends.cpu.runtime.words import address_of
from tensorweld.ir.checks import Check, SizeMismatch
from tensorweld.ir.node import Kind, Op, TensorType, constant, placeholder
from tensorweld.ir.size import symbol
from tensorweld.plan.plan import Plan
from tests.plan.programs import chain, chain_in_numpy, mix_step, take_step


def pair(length):
    return list(np.random.default_rng(length).integers(-99, 99, (2, length)))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("guarding", [contextlib.nullcontext, guard_pages])
def test_steps_run_in_order_at_any_size(threads, guarding):
    with guarding():
        plan = Plan(chain(9), threads)
    for length in (0, 1, 7, 1001, 70_001, 7):
        [result] = plan.run(pair(length))
        np.testing.assert_array_equal(result, chain_in_numpy(9, *pair(length)))


def test_a_long_chain_needs_only_three_bays():
    [stretch] = Plan(chain(40), 1).layout.parts
    assert len(stretch.bays) == 3


def test_inputs_may_be_strided_unaligned_or_of_an_equal_dtype():
    x, y = pair(33)
    unaligned = np.ndarray(33, np.int64, bytearray(33 * 8 + 1), 1)
    unaligned[:] = y
    plan = Plan(chain(2), 1)
    for arrays in ([x[::-1], unaligned], [x.astype(np.longlong), np.broadcast_to(y[0], 33)]):
        np.testing.assert_array_equal(plan.run(arrays)[0], chain_in_numpy(2, *arrays))


def test_an_entry_runs_only_what_it_was_made_for():
    x, y = pair(12)
    entry = Plan(chain(3), 1).entry([x, y])
    np.testing.assert_array_equal(entry(y, x)[0], chain_in_numpy(3, y, x))
    for other in (x[::-1], x[:11], x.astype(np.uint64), x.reshape(12, 1), list(x), 3, None):
        assert entry(x, other) is None
    assert entry(x) is None


def test_sizes_that_disagree_name_the_input():
    with pytest.raises(SizeMismatch, match=r"'y' has shape \(4,\)"):
        Plan(chain(1), 1).run([pair(3)[0], pair(4)[0]])


def test_a_bad_index_is_named_and_the_plan_still_works():
    indices = placeholder("indices", "int64", ["n"])
    step, out = take_step(constant(np.arange(5) * 10), indices)
    plan = Plan(Program((indices,), (out,), (step,), ()), 2)
    with pytest.raises(InputError, match=r"Index 77 .* size 5 \(the test's table\)"):
        plan.run([np.array([1] * 99 + [77])])
    assert plan.run([np.array([4, 0])])[0].tolist() == [40, 0]


def program_with_a_host_step():
    x, found = placeholder("x", "int64", ["n"]), symbol("found")
    positives = Op(
        "positives", Kind.HOST, lambda x: TensorType(x.dtype, (found,)), lambda x: x[x > 0][::-1]
    )
    first, mixed = mix_step(x, x)
    kept = positives(mixed)
    last, out = mix_step(kept, kept)
    steps = first, HostStep(kept.node, (mixed,), {}), last
    check = Check(found, 9, False, "too many", "")
    return Program((x,), (out,), steps, (check,)), [mixed, kept, out]


def test_a_host_step_defines_sizes_for_later_steps_and_checks():
    program, tensors = program_with_a_host_step()
    plan, x = Plan(program, 1), pair(11)[0]
    mixed = 3 * x[::-1] + x
    kept = mixed[mixed > 0][::-1]
    seen = []
    [result] = plan.observed([x], lambda n, read, sizes: seen.append(read(tensors[n]).tolist()))
    assert seen == [mixed.tolist(), kept.tolist(), (3 * kept[::-1] + kept).tolist()]
    assert plan.run([x])[0].tolist() == result.tolist() == seen[-1]
    assert len(plan.timed([x])) == 3
    with pytest.raises(SizeMismatch, match="found is 11"):
        plan.run([np.abs(x) + 1])


def test_a_large_output_is_recycled_only_when_its_last_view_is_gone():
    plan, arrays = Plan(chain(1), 1), pair(100_000)
    view = plan.run(arrays)[0][5:].reshape(-1, 5).T
    start = address_of(view) - 40
    [second] = plan.run(arrays)
    assert not np.shares_memory(second, view)
    del view
    assert address_of(plan.run(arrays)[0]) == start


def test_callers_can_share_a_plan():
    plan = Plan(chain(20), 3)

    def call(length):
        return np.array_equal(plan.run(pair(length))[0], chain_in_numpy(20, *pair(length)))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(call, [n * 37 % 900 for n in range(400)]))


def test_a_guard_page_catches_a_read_past_the_end():
    script = """
import ctypes
from tensorweld.backends.cpu.runtime.guards import guarded_bytes
buffer = guarded_bytes(13)
print(len(ctypes.string_at(buffer.ctypes.data, 13)), flush=True)
ctypes.string_at(buffer.ctypes.data, 14)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "13\n"
    assert child.returncode < 0
