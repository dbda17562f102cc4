import ctypes
import gc
import os
import platform
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.loop_ir import llvm


@pytest.mark.linux
def test_workers_flush_denormals_exactly_when_the_caller_does():
    torch = pytest.importorskip("torch")
    double, x = tw.jit(lambda x: x * 2, threads=3), np.full(1 << 21, 1e-39, np.float32)
    assert double(x).all()
    torch.set_flush_denormal(True)
    try:
        flushed = [double(x) for _ in range(5)]
    finally:
        torch.set_flush_denormal(False)
    assert not any(y.any() for y in flushed)
    assert all(double(x).all() for _ in range(5))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The mode's number is x86's.")
@pytest.mark.linux
def test_workers_round_as_the_caller_does():
    divide, x = tw.jit(np.divide, threads=3), np.arange(1, 1 << 20, dtype=np.float32)
    y, libm, towards_zero = x[::-1].copy(), ctypes.CDLL("libm.so.6"), 0xC00
    nearest = divide(x, y)
    libm.fesetround(towards_zero)
    try:
        wanted, found = x / y, [divide(x, y) for _ in range(5)]
    finally:
        libm.fesetround(0)
    assert not np.array_equal(wanted, nearest)
    assert all(np.array_equal(each, wanted) for each in found)


@pytest.mark.linux
def test_openmp_pinning_the_main_thread_costs_the_workers_no_cores():
    pytest.importorskip("torch")
    script = """
import os
cores = os.sched_getaffinity(0)
import numpy as np, torch, tensorweld as tw
from tensorweld.backends.cpu.runtime import native
from tensorweld.system import host
assert len(os.sched_getaffinity(0)) == 1
assert host.worker_cores() == cores
assert native.default_threads() > 1 or len(cores) == 1
before, f = set(os.listdir("/proc/self/task")), tw.jit(np.exp, threads=2)
for _ in range(50):
    f(np.ones(1 << 20))
[worker] = set(os.listdir("/proc/self/task")) - before
assert os.sched_getaffinity(int(worker)) == cores
"""
    settings = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


def test_linkers_are_freed_with_the_last_of_their_libraries(monkeypatch):
    objects = tw.compile(
        tw.jit(np.sin).graph(np.ones(3))
    )._parts.executable.first.stored.image.objects
    linkers, original = weakref.WeakSet(), llvm._linker
    monkeypatch.setattr(llvm, "_linker", lambda n: linkers.add(original(n)) or original(n))
    for _ in range(10 * llvm._LIBRARIES_PER_LINKER):
        llvm.Library(objects)
    gc.collect()
    assert 1 <= len(linkers) <= 2


def test_calls_that_overlap_share_the_workers():
    """Calls come and go, so workers change hands between launches. There are more than desks."""

    def layers(x):
        for _ in range(3):
            x = np.cumsum(x, 0).T % 7
        return x

    compiled = tw.jit(layers, threads=24)
    inputs = [np.random.default_rng(n).integers(0, 7, (501, 301), np.int32) for n in range(19)]
    wanted = [layers(x) for x in inputs]
    for callers in (3, 19):
        with ThreadPoolExecutor(callers) as threads:
            assert all(map(np.array_equal, threads.map(compiled, inputs), wanted))


@pytest.mark.slow
def test_a_second_call_gets_workers_while_the_first_runs():
    script = """
import os, threading, time
import numpy as np, tensorweld as tw
long = tw.jit(lambda x: np.sin(x[:, None] * x).sum(1), threads=2)
short, x = tw.jit(np.exp, threads=2), np.ones(1 << 20)
long(x[:9999]), short(x)
threading.Thread(target=long, args=[x], daemon=True).start()
before, end = len(os.listdir("/proc/self/task")), time.monotonic() + 60
while len(os.listdir("/proc/self/task")) == before and time.monotonic() < end:
    short(x)
os._exit(len(os.listdir("/proc/self/task")) - before)
"""
    settings = os.environ | {"TENSORWELD_NUM_THREADS": "4"}
    assert subprocess.run([sys.executable, "-c", script], env=settings).returncode == 1
