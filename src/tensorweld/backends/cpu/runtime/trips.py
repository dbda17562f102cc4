"""A loop whose body is one stretch, and whose state keeps its shapes, makes its trips natively."""

import ctypes
import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from tensorweld.backends.cpu.convention import FAULT, FRAME_HEAD
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.llvm import Library, host_target
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT32, INT64, POINTER
from tensorweld.backends.cpu.runtime import executor
from tensorweld.backends.cpu.runtime.objects import compile_objects
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import Array
from tensorweld.pages import address_of

FEWEST_TRIPS = 8
"""That repay setting up a frame in Python."""
_BATCH_BYTES = 1 << 20
"""Rows are stacked in batches, because a loop may stop long before its count."""


def _repeat(target: Target) -> Function:
    """`(walk, table, frame, end, carried, row_bytes)` makes trips until number `end`.

    The frame's arrays are the body's: the trip's number and the state, whatever else it takes,
    then whether to go on, the next state and the rows. Each trip swaps the two states' buffers.
    It gives -1 if a signal's handler raised, and ctypes passes the exception on.
    """
    code = Code(target, (POINTER, POINTER, POINTER, INT64, INT64, POINTER), INT64)
    walk, _, _, end, carried, _ = code.parameters
    table, frame, row_bytes = (Words(code.parameters[n]) for n in (1, 2, 5))
    taken = frame.skip(FRAME_HEAD)
    made, number = taken.skip(table.number(executor.TAKEN_COUNT)), taken.follow(0)
    state, following, rows = taken.skip(1), made.skip(1), made.skip(1 + carried)
    with code.forever() as leave_if:
        leave_if(number.number(0) >= end)
        kernels = table.number(executor.KERNEL_COUNT)
        with code.when(code.call_for(INT64, walk, table.start, frame.start, 0, kernels) < 0):
            code.leave(-1)
        with code.when(code.call_for(INT32, "PyErr_CheckSignals") < 0):
            code.leave(-1)
        leave_if(frame.number(FAULT).differs(0))
        with code.loop(0, carried) as n:
            spent = state.pointer(n)
            state.set(n, following.pointer(n))
            following.set(n, spent)
        with code.loop(0, table.number(executor.MADE_COUNT) - 1 - carried) as n:
            rows.set(n, code.offset(rows.pointer(n), row_bytes.number(n)))
        number.set(0, number.number(0) + 1)
        leave_if(~code.load(made.pointer(0), BOOL))
    return code.finish("repeat", 0, is_hot=False)


@cache
def _linked() -> tuple[Callable[..., int], Library]:
    """The code lasts as long as its library."""
    function = _repeat(host_target())
    library = Library(compile_objects([function]))
    signature = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 7)
    return signature(library.address(function.name)), library


def run_trips(frame: executor.Frame, count: int, carried: int) -> list[Array]:
    """The last state and the stacked rows, after one trip or more of the frame's stretch."""
    repeat, _library = _linked()
    (number, *others), (going, *made) = frame.taken, frame.made
    rows, first_row = made[carried:], FRAME_HEAD + len(frame.taken) + 1 + carried
    row_bytes = np.array([row.nbytes for row in rows], np.int64)
    most = math.ceil(_BATCH_BYTES / total) if (total := int(row_bytes.sum())) else count
    fixed = executor.executor().walk_address, address_of(frame.table), address_of(frame.words)

    batches: list[list[Array]] = []
    for start in itertools.count(0, most):
        end = min(start + most, count)
        # Empty rows take no room, however many trips are allowed, and are counted at the end.
        stacks = [np.empty((end - start if row.size else 0, *row.shape), row.dtype) for row in rows]
        frame.words[first_row : first_row + len(rows)] = list(map(address_of, stacks))
        repeat(*fixed, end, carried, address_of(row_bytes))  # Sets `number` and `going`.
        frame.raise_any_fault()
        batches.append([stack[: int(number) - start] for stack in stacks])
        if end == count or not going:
            break
    state = (made if number % 2 else others)[:carried]
    stacked = map(np.concatenate, zip(*batches, strict=True))
    return state + [x.reshape(int(number), *x.shape[1:]) for x in stacked]
