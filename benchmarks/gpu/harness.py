"""Check the engines against eager mode, time them in turns, and print a table as Markdown.

Each row has a process. All compile at once, and then one at a time has the GPU.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import torch
import triton

from benchmarks.gpu.workloads import ROWS, Contest
from benchmarks.harness import relative_error
from benchmarks.workload import OURS, Call

_ENGINES = ("eager", "Inductor", "Inductor, CUDA graphs", OURS)
_TOLERANCES = {torch.float16: 1e-2, torch.float32: 2e-4}
_ROUNDS, _TURN_SECONDS = 5, 0.02

_contest: Contest


def _seconds(call: Call, repeats: int) -> float:
    """For each of a run of calls, the host's work included, up to when the GPU has finished."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _in_turns(calls: dict[str, Call]) -> dict[str, float]:
    repeats = {name: 3 + int(_TURN_SECONDS / _seconds(call, 5)) for name, call in calls.items()}
    rounds = [{k: _seconds(call, repeats[k]) for k, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _prepare(name: str) -> None:
    global _contest
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 for every engine.
    _contest, expected = ROWS[name](), None
    for engine, call in _contest.calls.items():
        for _ in range(4):  # CUDA graphs are recorded in a later call.
            result = call()
        found = [result.cpu().numpy()]
        expected = expected or found
        if (error := relative_error(found, expected)) > _TOLERANCES[result.dtype]:
            raise AssertionError(f"{engine} differs from eager by {error:.1e}")


def _measure() -> tuple[dict[str, float], int]:
    return _in_turns(_contest.calls), _contest.bytes_moved


def _copy_bandwidth() -> float:
    source, copy = torch.randn(2, 1 << 27, device="cuda")
    return 2 * source.nbytes / _in_turns({"copy": lambda: copy.copy_(source)})["copy"]


def _row(name: str, seconds: dict[str, float], moved: int, bandwidth: float) -> str:
    ours = seconds[OURS]
    times = (f"{seconds[engine] * 1e6:.0f}" if engine in seconds else "" for engine in _ENGINES)
    best = min(value for engine, value in seconds.items() if engine != OURS)
    share = f"{moved / ours / bandwidth:.0%}" if moved else ""
    return f"| {' | '.join([name, *times, f'{best / ours:.2f}', share])} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run the rows whose names hold one of these")
    filters = parser.parse_args().filters or [""]
    names = [name for name in ROWS if any(word.lower() in name.lower() for word in filters)]
    if not names or not torch.cuda.is_available():
        sys.exit("torch finds no GPU." if names else f"The rows are: {'; '.join(ROWS)}.")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    failed = False
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in names]
        prepared = [pool.submit(_prepare, name) for pool, name in zip(pools, names, strict=True)]
        errors = [future.exception() for future in prepared]
        bandwidth = _copy_bandwidth()
        print(
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton "
            f"{triton.__version__}. A copy moves {bandwidth / 1e9:.0f} GB/s. Times are in µs.\n"
        )
        print(f"| Workload | {' | '.join(_ENGINES)} | Speed-up on the best | Of copy bandwidth |")
        print("|---" + "|--:" * (len(_ENGINES) + 2) + "|")
        for name, pool, error in zip(names, pools, errors, strict=True):
            failed |= error is not None
            if error:
                print(f"{name} failed: {error!r:.600}", file=sys.stderr)
            else:
                print(_row(name, *pool.submit(_measure).result(), bandwidth), flush=True)
    return int(failed)
