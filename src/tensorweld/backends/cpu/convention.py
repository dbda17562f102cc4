"""What the code generator hands to the runtime.

A kernel is a list of sweeps, and every sweep is a native function of one signature:

    void sweep(i64 *frame, i32 *slots, i8 *private, i8 *tile,
               i64 origin, i64 capacity, i64 row, i64 row_end, i64 column, i64 column_end)

Its n-th operand is `frame[slots[n]]`: the address of a tensor's buffer, or the value of a size.
`private` is the thread's own scratch. `tile` holds what sweeps pass on to later ones, for
`capacity` rows from `origin` on. Both are aligned to 64 bytes. A sweep that meets an index out
of range notes it at the head of the frame, and goes on with a safe one.
"""

from enum import IntEnum, auto
from typing import NamedTuple

from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER
from tensorweld.ir.checks import Check
from tensorweld.ir.size import Size

SWEEP_PARAMETERS = (POINTER,) * 4 + (INT64,) * 6

# The head of the frame: a flag, the index that was out of range, the size of its axis, which of a
# nest's lookups met it (counted from 1), the address of the calling thread's watch, and the least
# distance from one thread's scratch to the next's.
FAULT, FAULT_INDEX, FAULT_EXTENT, FAULT_SITE, WATCH, THREAD_PITCH, FRAME_HEAD = range(7)


class NativeKernel(NamedTuple):
    step: int
    grid: int
    sweeps: tuple[tuple[str, tuple[int, ...]], ...]
    """Each sweep's function, and the slot of the frame for each of its operands."""


class Action(IntEnum):
    """What an instruction does with the words `a`, `b` and `c` in its three slots."""

    ADD = auto()
    """`a = b + c`, and likewise the next three. Addresses are numbers too."""
    MULTIPLY = auto()
    DIVIDE = auto()
    """As sizes do: down, and by at least one."""
    LEAST = auto()
    READ = auto()
    """`a` becomes the int64 at `b`."""
    READ_FLAG = auto()
    WRITE = auto()
    """The int64 at `a` becomes `b`."""
    COPY = auto()
    """`c` bytes to `a` from `b`."""
    EXCHANGE = auto()
    SWAP = auto()
    """The words `a` and `b`."""
    SKIP_IF_LESS = auto()
    """Pass over `a` entries of the table if `b < c`. They may be fewer than none."""
    SKIP_IF_DIFFERENT = auto()
    FAIL = auto()


class Instruction(NamedTuple):
    """An entry between kernels, which steers the walk or works on the frame."""

    action: int
    slots: tuple[int, ...]
    failure: Check | str | None = None
    """The check that does not hold, or the name of the size that is negative."""


class NativeStretch(NamedTuple):
    """Its frame has a slot for each array taken and made, then for each of the first four here."""

    constants: tuple[int, ...]
    """By their numbers in the image."""
    sizes: tuple[Size, ...]
    bays: tuple[tuple[Size, ...], ...]
    """Each of a bay's sizes has a slot."""
    grids: tuple[Grid, ...]
    """A grid's slot has its threads' scratch, with any tile buffer that they share just before."""
    kernels: tuple[NativeKernel | Instruction, ...]
    lookups: tuple[tuple[tuple[Size, str], ...], ...]
    """For each step: the size of each axis that data indexes, and words for where."""
    measured: tuple[tuple[str, int], ...] = ()
    """The symbols that get their values as it runs, and their slots."""
