"""Native code that runs the tasks of one launch, and the records that describe them."""

from collections.abc import Sequence

import numpy as np

from tensorweld.backends.cpu.convention import FAULT, THREAD_PITCH
from tensorweld.backends.cpu.grid import Launch
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER
from tensorweld.backends.cpu.runtime import native
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import Array

# A kernel: which list of launches is its own, the frame's slot for its scratch, and the address
# of its sweeps, each of which is a function's address and the address of its slots.
GRID, SCRATCH_SLOT, SWEEPS, KERNEL_WORDS = range(4)

# A launch's record holds its fields, then these.
ROW_TILES, CHUNKS, TASKS, LAUNCH_WORDS = range(len(Launch._fields), len(Launch._fields) + 4)
THREADS = Launch._fields.index("threads")

# The watch, which the calling thread keeps while it computes: what it needs to notice Ctrl-C, and
# for a nest that makes launches of its own, the pool, its desk's bit or 0, and what is running.
# It stays awake while it waits for a worker whose loop may never end.
THREAD_STATE, NEXT_LOOK, INTERRUPTED, POOL, DESK, KERNEL, LAUNCH, STAYS_AWAKE, WATCH_WORDS = range(
    9
)
LOOK_INTERVAL_NS = 100_000_000


def launch_records(launches: Sequence[Launch]) -> Array:
    """The number of launches, then a record for each."""
    words = [len(launches)]
    for launch in launches:
        row_tiles = -(-launch.period // launch.tile_rows)
        chunks = -(-launch.columns // launch.column_chunk)
        words += (*launch, row_tiles, chunks, launch.groups * row_tiles * chunks)
    return np.array(words, np.int64)


def run_tasks(target: Target) -> Function:
    """`(kernel, launch, frame, watch, thread, first, end)`. Only the main thread has a watch."""
    code = Code(target, (POINTER,) * 4 + (INT64,) * 3)
    kernel, record, frame, watch = map(Words, code.parameters[:4])
    thread, first, end = code.parameters[4:]
    launch = {name: record.number(n) for n, name in enumerate(Launch._fields)}
    row_tiles, chunks = record.number(ROW_TILES), record.number(CHUNKS)
    period, tile_rows, chunk = launch["period"], launch["tile_rows"], launch["column_chunk"]

    shared = launch["shared"].differs(0)
    scratch = frame.pointer(kernel.number(SCRATCH_SLOT))
    own_tile = code.select(shared, 0, launch["tile_bytes"])
    pitch = code.maximum(frame.number(THREAD_PITCH), own_tile + launch["private_bytes"])
    own = code.offset(scratch, thread * pitch)
    tile = code.select(shared, code.offset(scratch, -launch["tile_bytes"]), own)
    private = code.offset(own, own_tile)
    capacity = code.select(shared, launch["groups"] * period, tile_rows)
    sweeps = kernel.follow(SWEEPS).skip(2 * launch["first_sweep"])

    with code.loop(first, end) as task:
        with code.when(frame.observe(FAULT).differs(0)):
            code.leave()
        row_tile, column = task // chunks, task % chunks * chunk
        group_start = row_tile // row_tiles * period
        row = group_start + row_tile % row_tiles * tile_rows
        rows = row, code.minimum(row + tile_rows, group_start + period)
        columns = column, code.minimum(column + chunk, launch["columns"])
        buffers = private, tile, code.select(shared, 0, row), capacity
        with code.loop(0, launch["sweep_count"]) as sweep:
            function, slots = sweeps.pointer(2 * sweep), sweeps.pointer(2 * sweep + 1)
            code.call(function, frame.start, slots, *buffers, *rows, *columns)
        with code.when(watch.start.differs(0)):
            look_for_signals(code, watch, frame)
    return code.finish("run_tasks", is_hot=False)


def look_for_signals(code: Code, watch: Words, frame: Words) -> None:
    """Now and then, let Python's handlers run. If one raises, all threads skip what is left."""
    now = native.nanoseconds(code, coarse=True)
    with code.when(now > watch.number(NEXT_LOOK)):
        watch.set(NEXT_LOOK, now + LOOK_INTERVAL_NS)
        code.call("PyEval_RestoreThread", watch.pointer(THREAD_STATE))
        raised = code.call_for(INT32, "PyErr_CheckSignals").differs(0)
        code.call_for(POINTER, "PyEval_SaveThread")
        with code.when(raised):
            watch.set(INTERRUPTED, 1)
            frame.publish(FAULT, 1)
