import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.runtime import objects
from tensorweld.cache import store as cache
from tensorweld.formats import fingerprints
from tensorweld.frontends.onnx import loader
from tests.serving.models import dense_in_numpy, output_of, proto, rows, run_script, weights


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(objects, "_memo", {})
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, folder):
    onnx.save(proto(), path := tmp_path / "model.onnx")
    return path


@pytest.fixture
def work(monkeypatch):
    """Lists each reading of an ONNX file and each compilation of a function."""
    done = []
    for module, name in ((loader, "load_model"), (llvm, "object_code")):

        def noted(*arguments, name=name, real=getattr(module, name), **options):  # noqa: B008
            done.append(name)
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, noted)
    return done


def assert_right(model, seed=0):
    np.testing.assert_allclose(model(rows(3)), dense_in_numpy(rows(3), seed), rtol=1e-5)


def test_a_warm_start_does_not_import_onnx(source):
    wanted = tw.compile(source)(rows(3))
    script = """
        x = np.sin(np.arange(15, dtype=np.float32)).reshape(3, 5)
        print(tw.compile(sys.argv[1])(x).tobytes().hex(), "onnx" in sys.modules)
    """
    assert output_of(script, source) == f"{wanted.tobytes().hex()} False"


def test_options_have_their_own_entries_and_share_kernels(source, work):
    tw.compile(source)
    work.clear()
    objects._memo.clear()
    assert_right(tw.compile(source, threads=1))
    assert work == []
    assert_right(tw.compile(source, exact=True))
    assert work == ["load_model"]


@pytest.mark.parametrize("hashed_up_to", [0, 1 << 20], ids=["large", "small"])
@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_seen_even_with_the_old_time(
    source, monkeypatch, hashed_up_to, external
):
    monkeypatch.setattr(fingerprints, "_SMALL_FILE_BYTES", hashed_up_to)
    onnx.save(proto(), source, save_as_external_data=external, location="data", size_threshold=0)
    assert_right(tw.compile(source))
    holder = source.with_name("data") if external else source
    before = holder.stat()
    holder.write_bytes(holder.read_bytes().replace(weights(0).tobytes(), weights(1).tobytes()))
    os.utime(holder, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_right(tw.compile(source), seed=1)
    assert len(list(cache.contents(cache.PLANS))) == 1


@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: b"", lambda x: x[:999] + x[:998:-1]]
)
def test_damaged_entries_are_rebuilt(source, folder, work, damage):
    tw.compile(source)
    for entry in folder.glob("*/*"):
        entry.write_bytes(damage(entry.read_bytes()))
    objects._memo.clear()
    work.clear()
    assert_right(tw.compile(source))
    assert set(work) == {"load_model", "object_code"}
    work.clear()
    assert_right(tw.compile(source))
    assert work == []


def test_a_folder_that_cannot_be_written_only_costs_time(source, folder):
    folder.write_text("a file is in the way")
    assert_right(tw.compile(source))


@pytest.mark.linux
def test_a_kill_during_a_write_leaves_the_old_entry(folder):
    cache.Entry(cache.KERNELS, "key").write(b"old")
    script = """
        from tensorweld.cache import store as cache
        del os.O_TMPFILE
        with cache.Entry(cache.KERNELS, "key").writing() as file:
            file.write(b"new" * 100_000)
            os.kill(os.getpid(), 9)
    """
    assert run_script(script).returncode == -signal.SIGKILL
    assert cache.Entry(cache.KERNELS, "key").read() == b"old"
    [partial] = folder.glob("*/*.partial")
    os.utime(partial, (0, 0))
    cache.trim(cache.capacity())
    assert not partial.exists()


def test_concurrent_writers_leave_a_whole_entry(folder):
    versions = [bytes([n]) * 50_000 for n in range(8)]

    def write_and_read(contents):
        cache.Entry(cache.KERNELS, "key").write(contents)
        return cache.Entry(cache.KERNELS, "key").read()

    with ThreadPoolExecutor(8) as writers:
        assert set(writers.map(write_and_read, versions * 20)) <= set(versions)


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_MB", "1")
    entries = [cache.Entry(cache.KERNELS, n) for n in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.write(bytes(300_000))
        os.utime(entry.path, (age, age))
    (stranger := folder / cache.KERNELS / "notes.txt").write_bytes(bytes(2 << 20))
    entries[0].read()
    entries[3].write(bytes(300_000))
    assert [entry.path.exists() for entry in entries] == [True, False, True, True]
    cache.trim(0)
    assert list(folder.glob("*/*")) == [stranger]
