"""Threads, forks, signals and memory, mostly in processes of their own."""

import os
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.runtime import native
from tensorweld.system import host
from tests.serving.models import LOOP, output_of, proto, rows

LOAD = """
import signal, threading, time
model, x = tw.load(sys.argv[1], trust=True, threads=3), np.ones((50_000, 5), np.float32)
def threads():
    return len(os.listdir("/proc/self/task"))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tw.compile(proto()).save(path := tmp_path_factory.mktemp("saved") / "model.tw")
    return path


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_eight_callers_get_the_bits_that_one_does(saved, threads):
    inputs = [rows(count) for count in (0, 1, 7, 333, 5001, 40_003)] * 8
    alone, shared = (tw.load(saved, trust=True, threads=count) for count in (1, threads))
    with ThreadPoolExecutor(8) as callers:
        for x, y in zip(inputs, callers.map(shared, inputs), strict=True):
            assert y.tobytes() == alone(x).tobytes()


@pytest.mark.linux
def test_a_child_forked_during_a_call_runs_on_a_pool_of_its_own(saved):
    script = """
wanted = model(x)
def keep_calling():
    while True:
        model(x)
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(5):
    if not os.fork():
        same = np.array_equal(model(x), wanted)
        os._exit(threads() if same else 0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ")
"""
    assert output_of(LOAD + script, saved) == "3 3 3 3 3"


@pytest.mark.linux
def test_idle_workers_sleep(saved):
    script = """
before = set(os.listdir("/proc/self/task"))
model(x)
workers = set(os.listdir("/proc/self/task")) - before
def states():
    return [open(f"/proc/self/task/{n}/stat").read().split()[2] for n in workers]
deadline = time.time() + 20
while states() != ["S", "S"] and time.time() < deadline:
    time.sleep(0.01)
print(states())
"""
    assert output_of(LOAD + script, saved) == "['S', 'S']"


INTERRUPTED = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
model = tw.compile(sys.argv[1])
{prepare}
model(*short)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    model(*long)
except KeyboardInterrupt:
    print(model(*short).ravel()[0])
"""
DISTANCES = """distances (float[n, 1] x) => (float[n] y) <int64[1] last = {1}> {
    row = Transpose(x)
    gaps = Sub(x, row)
    terms = Exp(gaps)
    y = ReduceSum <keepdims = 0> (terms, last)
}"""


@pytest.mark.parametrize(
    ("text", "prepare", "first"),
    [
        (DISTANCES, "short, long = ([np.ones((n, 1), 'f')] for n in (4, 3_000_000))", "4.0"),
        (LOOP, "short, long = ([np.array(n), np.ones(3, 'f')] for n in (2, 2**62))", "0.25"),
    ],
    ids=["one long kernel", "an endless loop"],
)
@pytest.mark.linux
def test_an_interrupt_stops_a_run_and_leaves_the_model_usable(text, prepare, first, tmp_path):
    onnx.save(proto(text), path := tmp_path / "model.onnx")
    assert output_of(INTERRUPTED.format(prepare=prepare), path, timeout=60) == first


@pytest.mark.linux
def test_the_pool_follows_affinity_and_the_environment(monkeypatch):
    script = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        from tensorweld.backends.cpu.runtime.native import default_threads
        print(default_threads())
    """
    assert output_of(script, TENSORWELD_NUM_THREADS="") == "1"
    monkeypatch.setenv("TENSORWELD_NUM_THREADS", "5")
    assert native.default_threads() == 5
    monkeypatch.setenv("TENSORWELD_NUM_THREADS", "many")
    with pytest.raises(tw.InputError, match="TENSORWELD_NUM_THREADS"):
        native.default_threads()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "777"}),
        (
            "0::/pod/app",
            {"pod/cpu.max": "3 1", "pod/app/cpu.max": "max 100000", "pod/app/memory.max": "777"},
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": "300",
                "cpu/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "777",
            },
        ),
    ],
    ids=["a container", "nested", "version 1"],
)
@pytest.mark.linux
def test_the_quotas_of_cgroups_bound_threads_and_memory(membership, files, tmp_path, monkeypatch):
    from tensorweld.system import linux

    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(linux, "_CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (host.usable_cores(), host.usable_memory()) == (3, 777)


@pytest.mark.slow
def test_memory_stays_level():
    script = """
        import gc, resource
        from tests.serving.models import proto, rows
        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
        model, x, rng = tw.compile(proto()), rows(30_000), np.random.default_rng(0)
        def call():
            model(x[: rng.integers(len(x))])
        def compile_and_drop():
            tw.compile(proto(seed=rng.integers(99)))(x)
        for action, count in ((call, 10_000), (compile_and_drop, 200)):
            for done in range(count):
                action()
                if done == count // 10:
                    start = resident()
            print(resident() - start)
    """
    assert max(map(int, output_of(script, timeout=300).split())) < 8
