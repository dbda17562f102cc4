"""Small programs written straight in the loop IR, to test the runtime without the compiler."""

from functools import cache

from tensorweld.backends.cpu.grid import Grid, SweepShape
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.llvm import host_target
from tensorweld.backends.cpu.loop_ir.values import INT32
from tensorweld.backends.cpu.program import (
    FAULT,
    FAULT_EXTENT,
    FAULT_INDEX,
    SWEEP_PARAMETERS,
    NativeKernel,
    NativeStep,
    Program,
    SweepCall,
)
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.ir.node import Tensor, placeholder


def _sweep():
    code = Code(host_target(), SWEEP_PARAMETERS)
    frame, slots = Words(code.parameters[0]), code.parameters[1]
    return code, frame, lambda n: code.load(code.offset(slots, 4 * n), INT32), code.parameters[6:8]


@cache
def _mix():
    """out[i] = 3 * left[n - 1 - i] + right[i]: each task reads what another one wrote."""
    code, frame, slot, rows = _sweep()
    left, right, out = (frame.follow(slot(n)) for n in range(3))
    length = frame.number(slot(3))
    with code.loop(*rows) as i:
        out.set(i, 3 * left.number(length - 1 - i) + right.number(i))
    return code.finish("mix")


@cache
def _take():
    code, frame, slot, rows = _sweep()
    table, indices, out = (frame.follow(slot(n)) for n in range(3))
    extent = frame.number(slot(3))
    with code.loop(*rows) as i:
        index = indices.number(i)
        bad = (index < 0) | (index >= extent)
        with code.when(bad):
            for word, value in ((FAULT, 1), (FAULT_INDEX, index), (FAULT_EXTENT, extent)):
                frame.set(word, value)
        out.set(i, table.number(code.select(bad, 0, index)))
    return code.finish("take")


def _step(function, operands, rows, lookups=()):
    # The work is overstated, so that even short arrays go to the pool.
    grid = Grid(1, rows, 0, (SweepShape(10_000, 1, 64),))
    return NativeStep((NativeKernel((SweepCall(function, operands),), grid),), lookups)


def mix_step(left, right):
    out = Tensor(left.type)
    return _step(_mix(), (left, right, out, out.size), out.size), out


def take_step(table, indices):
    out = Tensor(indices.type)
    lookups = ((table.size, "the test's table"),)
    return _step(_take(), (table, indices, out, table.size), out.size, lookups), out


def chain(length):
    """A program of `length` steps, each on the two values before it."""
    values = [placeholder(name, "int64", ["n"]) for name in "xy"]
    steps = []
    for _ in range(length):
        step, out = mix_step(*values[-2:])
        steps.append(step)
        values.append(out)
    return Program(tuple(values[:2]), (values[-1],), tuple(steps), ())


def chain_in_numpy(length, x, y):
    for _ in range(length):
        x, y = y, 3 * x[::-1] + y
    return y
