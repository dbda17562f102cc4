"""Every front end finds its compilations without waiting, in a forked child too."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.plan.variants import Variants
from tests.serving.models import proto


def test_the_variant_used_longest_ago_makes_room():
    variants, made = Variants(most=3), []
    for name in "abcadab":
        variants.obtain(name, lambda name=name: made.append(name) or name)
    assert made == list("abcdb")


def test_threads_that_want_one_variant_make_it_once():
    variants, made = Variants(most=3), []
    with ThreadPoolExecutor(8) as threads:
        found = set(
            threads.map(lambda _: variants.obtain(1, lambda: made.append(1) or "v"), range(99))
        )
    assert (found, made) == ({"v"}, [1])


class Stall:
    """A pass that keeps one thread in the middle of a compilation."""

    name = "stall"

    def __init__(self):
        self.thread, self.reached, self.released = None, threading.Event(), threading.Event()

    def run(self, graph):
        if threading.current_thread() is self.thread:
            self.reached.set()
            assert self.released.wait(120)
        return graph

    @contextmanager
    def during(self, call):
        self.thread = threading.Thread(target=call)
        self.thread.start()
        assert self.reached.wait(120)
        try:
            yield
        finally:
            self.released.set()
            self.thread.join()


def jitted(stall):
    return tw.jit(lambda x, z: x + z, passes=[stall])


def from_onnx(stall):
    text = "g (float[a, 5] x, float[b, 5] z) => (float[a, 5] y) { y = Add(x, z) }"
    return tw.compile(proto(text), passes=[stall])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("front_end", [jitted, from_onnx])
def test_a_compilation_holds_up_neither_warm_calls_nor_a_forked_child(front_end):
    stall, x = Stall(), np.arange(15, dtype=np.float32).reshape(3, 5)
    add = front_end(stall)
    add(x, x[:1]), add(x, x)
    with stall.during(lambda: add(x[:1], x)):
        np.testing.assert_array_equal(add(x, x[:1]), x + x[:1])
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int(not np.array_equal(add(x[:1], x), x[:1] + x)))
        assert os.waitpid(child, 0)[1] == 0


FORK_AT_FIRST_USE = """
import os, signal, sys, threading, time
import numpy as np
import tensorweld as tw

def work():
    assert tw.jit(lambda x: np.sort(x * 2)[0])(np.ones(7)) == 2

(thread := threading.Thread(target=work)).start()
while sys.argv[1] not in sys.modules and thread.is_alive():
    time.sleep(0.001)
if not (child := os.fork()):
    signal.alarm(60)
    work()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("module", ["tensorweld.frontends", "llvmlite"])
def test_a_child_forked_while_the_compiler_loads_can_compile(module):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORK_AT_FIRST_USE, module]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stderr) == (0, "")
