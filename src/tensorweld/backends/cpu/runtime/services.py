"""What a nest asks of the runtime while it runs: the thread pool, and a look for Ctrl-C."""

from functools import cache

from tensorweld.backends.cpu.convention import FAULT, WATCH
from tensorweld.backends.cpu.grid import Launch
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER
from tensorweld.backends.cpu.runtime import pool, tasks
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.fusion.cost import TASKS_PER_THREAD, WORK_PER_THREAD


@cache
def look_around(target: Target) -> Function:
    """`(frame, private)` gives the fault word. The caller's thread has the first private part."""
    code = Code(target, (POINTER, POINTER), INT64)
    frame, private = Words(code.parameters[0]), code.parameters[1]
    watch = frame.follow(WATCH)
    scratch = frame.pointer(watch.follow(tasks.KERNEL).number(tasks.SCRATCH_SLOT))
    with code.when(private.equals(scratch)):
        tasks.look_for_signals(code, watch, frame)
    return code.finish("look_around", frame.observe(FAULT), is_hot=False)


@cache
def share_rows(target: Target) -> Function:
    """`(frame, sweep, context, rows, work, may_be_endless)` runs a sweep, with `context` for slots.

    It has the scratch of the kernel that calls it, and as many of that one's threads as pay.
    """
    code = Code(target, (POINTER, POINTER, POINTER, INT64, INT64, INT64))
    frame, (sweep, context, rows, work, may_be_endless) = (
        Words(code.parameters[0]),
        code.parameters[1:],
    )
    watch = frame.follow(WATCH)
    sweeps, kernel, launch = (
        Words(code.allocate(INT64, words)) for words in (2, tasks.KERNEL_WORDS, tasks.LAUNCH_WORDS)
    )
    sweeps.set(0, sweep)
    sweeps.set(1, context)
    kernel.set(tasks.SCRATCH_SLOT, watch.follow(tasks.KERNEL).number(tasks.SCRATCH_SLOT))
    kernel.set(tasks.SWEEPS, sweeps.start)

    outer = watch.pointer(tasks.LAUNCH)
    code.call_for(POINTER, "memcpy", launch.start, outer, tasks.LAUNCH_WORDS * 8)
    shares = code.maximum(work // WORK_PER_THREAD, 1)
    threads = code.minimum(launch.number(tasks.THREADS), shares)
    wanted = code.select(
        threads > 1, threads * code.minimum(shares // threads, TASKS_PER_THREAD), 1
    )
    tile_rows = (rows - 1) // wanted + 1
    count = (rows - 1) // tile_rows + 1
    for name, value in {"threads": threads, "period": rows, "tile_rows": tile_rows}.items():
        launch.set(Launch._fields.index(name), value)
    launch.set(tasks.ROW_TILES, count)
    launch.set(tasks.TASKS, count)
    job = kernel.start, launch.start, frame.start, watch.start
    watch.set(tasks.STAYS_AWAKE, may_be_endless)
    pool.run_launch(code, tasks.run_tasks(target), watch, job)
    watch.set(tasks.STAYS_AWAKE, 0)
    return code.finish("share_rows", is_hot=False)
