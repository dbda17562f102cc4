"""The same, once an earlier process has filled the cache."""

from functools import partial

from benchmarks.groups.cold_start import NAMES
from benchmarks.groups.startup import files_of, on_model
from benchmarks.processes import reading, run_fresh
from benchmarks.workload import OURS, Call, Group, Row


def _warm(model: str) -> Call:
    run = partial(run_fresh, "compiled_model", *files_of(model), warm=True)
    run()
    return lambda: reading("s", run())


def _row(name: str, model: str) -> Row:
    peer = on_model(model, "s", "peer_model", "onnx_runtime")
    engines = {"ONNX Runtime": peer, OURS: partial(_warm, model)}
    return Row(name, engines, tolerance=2e-3, unit="s", most_rounds=3)


GROUP = Group(
    "Import to first result: warm cache", [_row(*x) for x in NAMES.items()], target=1, as_cost=True
)
