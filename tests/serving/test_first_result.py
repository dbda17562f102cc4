"""What shortens the wait for a first result, and what shows during it."""

import io
import os
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld import build
from tensorweld.backends.cpu.loop_ir import helpers, llvm
from tensorweld.backends.cpu.runtime import objects
from tensorweld.model import plan_cache
from tensorweld.onnx import InferenceSession
from tensorweld.plan import waiting
from tests.serving.models import dense_in_numpy, output_of, proto, rows


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The helpers of compilations that find nothing in any cache."""
    made, real = [], helpers.Helpers

    def noted(*arguments):
        made.append(real(*arguments))
        return made[-1]

    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSORWELD_NUM_THREADS", "3")
    monkeypatch.setattr(objects, "_WORTH_HELPERS", 1)
    monkeypatch.setattr(objects, "_memo", {})
    monkeypatch.setattr(helpers, "Helpers", noted)
    return made


def assert_gone(started):
    assert started
    for each in started:
        assert not os.path.exists(each._folder)
        assert all(process.returncode is not None for process in each._processes)


def assert_right(model):
    np.testing.assert_allclose(model(rows(3)), dense_in_numpy(rows(3)), 1e-5)


def test_helpers_compile_what_they_take_and_are_gone_afterwards(started, monkeypatch):
    def await_helper(self, function):
        deadline = time.monotonic() + 60
        while not os.path.exists(self._job(function) + ".taken") and time.monotonic() < deadline:
            time.sleep(0.01)
        return False

    own, real = [], llvm.object_code
    monkeypatch.setattr(objects.llvm, "object_code", lambda f, t: own.append(f.name) or real(f, t))
    monkeypatch.setattr(type(helpers.Helpers(0, llvm.host_target())), "take_back", await_helper)
    started.pop().close()
    assert_right(tw.compile(proto()))
    assert not [name for name in own if name.startswith(("product", "tile", "rows"))]
    assert_gone(started)


def test_the_work_of_a_helper_that_dies_is_done_without_it(started, monkeypatch):
    def die(self, function):
        helpers.emitter.claim(self._job(function))
        for process in self._processes:
            process.kill()
        return False

    monkeypatch.setattr(type(helpers.Helpers(0, llvm.host_target())), "take_back", die)
    started.pop().close()
    assert_right(tw.compile(proto()))
    assert_gone(started)


def test_an_interrupted_compilation_leaves_no_helper(started):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.compile(proto(), progress=interrupt)
    assert_gone(started)


def test_one_thread_starts_no_process(started, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert_right(tw.compile(proto(), threads=1))
    assert not started


def test_a_large_model_is_cached_by_the_time_that_its_process_ends(tmp_path, monkeypatch):
    onnx.save(proto(), path := tmp_path / "model.onnx")
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    script = """
        import time
        from tensorweld.model import plan_cache, saved
        plan_cache._LARGE, write = 0, saved.write
        saved.write = lambda *arguments: time.sleep(0.5) or write(*arguments)
        tw.compile(sys.argv[1])
    """
    output_of(script, path)
    monkeypatch.setattr(plan_cache.PlanSlot, "keep", None)
    assert_right(tw.compile(path))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_in_a_terminal_and_not_in_a_pipe(is_terminal, monkeypatch):
    stream, real = io.StringIO(), objects.Objects.finish
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(objects.Objects, "finish", lambda *xs: time.sleep(0.1) or real(*xs))
    InferenceSession(proto(seed=77 + is_terminal).SerializeToString())
    shown = stream.getvalue()
    assert (
        ("tensorweld is compiling" in shown and shown.endswith(" \r")) if is_terminal else not shown
    )


def test_many_parts_with_lengths_of_their_own():
    parts = [build.input(f"x{n}", "float32", (f"n{n}", 3)) for n in range(70)]
    model = tw.compile(build.graph(lambda *xs: build.concat(xs, 0) * 2, *parts))
    arrays = [np.full((n % 4, 3), n, np.float32) for n in range(70)]
    np.testing.assert_array_equal(model(*arrays), np.concatenate(arrays) * 2)


@pytest.mark.parametrize(("busy_for", "paused"), [(0, 0), (0.095, 0.08), (5, 0.4)])
def test_a_large_entry_is_written_slowly_only_while_other_threads_are_busy(busy_for, paused):
    own, slept = [0.0], []
    clock = SimpleNamespace(
        thread_time=lambda: own[0],
        process_time=lambda: own[0] + min(own[0] + sum(slept), busy_for),
        sleep=slept.append,
    )
    with patch.object(plan_cache, "time", clock):
        pause = plan_cache._Deference()
        for own[0] in (0.001, 0.02):
            pause()
    assert sum(slept) == pytest.approx(paused, abs=0.011)
