"""Compiling Triton source, which needs no GPU."""

import ast
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tensorweld.backends.cuda.compiler import compile_function
from tensorweld.backends.cuda.launch import Function


def test_kernels_that_compile_side_by_side_are_parsed_one_at_a_time(monkeypatch, tmp_path):
    parse, parsing = ast.parse, threading.Lock()

    def parse_slowly(*arguments, **options):
        assert parsing.acquire(blocking=False)
        time.sleep(0.01)
        parsing.release()
        return parse(*arguments, **options)

    def compiled(number):
        source = f"def fused(out):\n    tl.store(out, largest(tl.arange(0, 32) * {number}))\n"
        return compile_function(Function(source, (("out", "*i32"),), 1, 1), (True,), 90).cubin

    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(ast, "parse", parse_slowly)
        assert len(set(pool.map(compiled, (3, 5, 7)))) == 3


def test_kernels_are_kept_in_our_cache_and_not_in_triton_s(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "theirs"))
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "ours"))
    source = "def fused(out):\n    tl.store(out, 918273645)\n"
    job = Function(source, (("out", "*i32"),), 1, 1), (True,), 90
    cold = compile_function.__wrapped__(*job)
    monkeypatch.setattr("tensorweld.backends.cuda.compiler._Source.make_ir", None)
    assert compile_function.__wrapped__(*job) == cold
    [entry] = (path for path in tmp_path.rglob("*") if path.is_file())
    assert entry.is_relative_to(tmp_path / "ours")
    assert "918273645" in cold.listings["ptx"]
    assert b"918273645" not in entry.read_bytes()
