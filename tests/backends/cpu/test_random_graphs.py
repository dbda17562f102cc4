"""Random graphs agree with the reference interpreter, value for value."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorweld as tw
from tensorweld import pipeline
from tensorweld.backends.cpu import grid
from tensorweld.backends.cpu.elements import nests
from tensorweld.backends.cpu.rows import row_sweep
from tensorweld.fusion.cost import CPU
from tensorweld.ops import repeating
from tests.graphs import RandomGraph, assert_right_at_several_sizes, assert_runs_exactly
from tests.guards import guard_pages

# On this machine a small graph meets the choices that the real one makes only for large ones.
TINY = replace(
    CPU,
    serial_points=8,
    row_chunk=4,
    column_chunk=2,
    product_chunk=1,
    launch_seconds=0,
    parallel_rows=2,
)

cases = st.builds(RandomGraph, seed=st.integers(0, 2**32), steps=st.integers(1, 15))


@settings(max_examples=80)
@given(cases)
def test_with_a_guard_page_behind_every_buffer(case):
    with guard_pages():
        assert_right_at_several_sizes(case)


@settings(max_examples=80)
@given(cases)
def test_when_every_loop_is_cut_and_shared_out(case):
    with pytest.MonkeyPatch.context() as patch, guard_pages():
        patch.setattr(pipeline, "CPU", TINY)
        patch.setattr(grid.cost, "WORK_PER_THREAD", 1)
        assert_right_at_several_sizes(case, threads=3)


def test_with_the_schedules_that_are_meant_for_large_arrays(monkeypatch):
    for name in ("STREAMS_FOLLOWED", "UNCACHED_BYTES", "_SHORTEST_SIDE"):
        monkeypatch.setattr(row_sweep, name, 0)
    monkeypatch.setattr(row_sweep, "CPU", replace(CPU, cache_bytes=0))
    monkeypatch.setattr(nests, "_SHORTEST_RIMMED", 0)
    monkeypatch.setattr(repeating, "_LONG", 0)
    with guard_pages():
        for seed in range(100):
            assert_right_at_several_sizes(RandomGraph(seed, steps=8))


@settings(max_examples=20)
@given(cases)
def test_unfused(case):
    assert_runs_exactly(case.graph, case.arrays, fuse=False)


@settings(max_examples=20)
@given(cases)
def test_as_regions_and_back(case):
    fused = tw.fuse(case.graph)
    assert_runs_exactly(fused, case.arrays)
    assert_runs_exactly(tw.unfuse(fused), case.arrays)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [CPU, TINY], ids=["real", "tiny"])
def test_many_more(machine, monkeypatch):
    monkeypatch.setattr(pipeline, "CPU", machine)
    for seed in range(400):
        case = RandomGraph(seed, steps=4 + seed % 16)
        with guard_pages():
            assert_right_at_several_sizes(case)
