import gc
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.runtime import memory
from tensorweld.pages import address_of

MEGABYTE = 1 << 20


@pytest.fixture
def fresh_blocks(monkeypatch):
    """The sizes that have been asked of the system."""
    asked, real = [], memory.map_pages
    monkeypatch.setattr(memory, "map_pages", lambda n: asked.append(n) or real(n))
    gc.collect()
    memory._given_up.clear()
    gc.disable()
    yield asked
    gc.enable()


def allocate(megabytes):
    function, arguments = memory.request((int(megabytes * MEGABYTE),), np.dtype(np.uint8))
    return function(*arguments)


def idle_megabytes():
    return sum(len(block.pages) for block in memory._idle) / MEGABYTE


def test_a_large_output_is_recycled_only_when_its_last_view_is_gone(fresh_blocks):
    double, x = tw.jit(lambda x: 2 * x), np.arange(100_000)
    view = double(x)[5:].reshape(-1, 5).T
    start = address_of(view) - 40
    assert not np.shares_memory(second := double(x), view)
    del view
    assert address_of(double(x)) == start != address_of(second)


def test_growing_sizes_leave_only_the_last_behind(fresh_blocks):
    for megabytes in range(1, 60):
        allocate(megabytes)
    assert idle_megabytes() <= 64


def test_many_blocks_that_were_needed_once_are_not_kept(fresh_blocks):
    held = [allocate(1) for _ in range(100)]
    del held
    assert idle_megabytes() < 10


def test_what_a_loop_keeps_needing_is_reused_from_its_third_round(fresh_blocks):
    for _ in range(3):
        fresh_blocks.clear()
        held = [allocate(1) for _ in range(50)]
        del held
        for megabytes in (3, 11, 40):
            allocate(megabytes)
    assert fresh_blocks == []


def test_a_large_block_goes_once_the_program_has_moved_on(fresh_blocks):
    small = allocate(1)
    allocate(200)
    del small
    for _ in range(20):
        allocate(1)
    assert idle_megabytes() == 1
    gc.collect()
    assert idle_megabytes() == 0


@pytest.mark.linux
def test_idle_blocks_are_given_up_when_an_allocation_fails():
    script = """
import resource
import numpy as np
from tensorweld.backends.cpu.runtime import memory

def allocate(megabytes):
    function, arguments = memory.request((megabytes << 20,), np.dtype(np.uint8))
    return function(*arguments)

for _ in range(3):
    allocate(64)
    memory.release_idle()
allocate(64)
assert memory._idle[0].patience
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (120 << 20),) * 2)
allocate(160)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
