"""Native code that carries out the instructions between a stretch's kernels."""

import itertools
from contextlib import AbstractContextManager

from tensorweld.backends.cpu.convention import FAULT, WATCH, Action, Instruction
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.llvm import Library, host_target
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT32, INT64, POINTER, Value
from tensorweld.backends.cpu.runtime import tasks
from tensorweld.backends.cpu.runtime.objects import compile_objects
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

_EXCHANGED_WORDS = 1024


def record_of(instruction: Instruction) -> tuple[int, int, int]:
    """As long as a kernel's, and told from one by its sign."""
    a, b, c = (*instruction.slots, 0, 0, 0)[:3]
    return -instruction.action, a, b | c << 32


def _steer(target: Target) -> Function:
    """`(kernels, frame, position, end)` gives the position of the next kernel to run.

    After a fault, it gives the position that follows the instruction.
    """
    code = Code(target, (POINTER, POINTER, INT64, INT64), INT64)
    kernels, frame = map(Words, code.parameters[:2])
    position = code.variable(code.parameters[2])
    with code.forever() as leave_if:
        number = position.get()
        leave_if(number >= code.parameters[3])
        record = kernels.skip(number * tasks.KERNEL_WORDS)
        action = -record.number(0)
        leave_if(action <= 0)
        position.set(number + 1)
        halves = (code.offset(record.address(2), n, DType.INT32) for n in (0, 1))
        slots = [record.number(1), *(code.load(x, INT32).to(DType.INT64) for x in halves)]
        a, b, c = map(frame.number, slots)

        def case(wanted: Action) -> AbstractContextManager[None]:
            return code.when(action.equals(int(wanted)))

        def skip_if(condition: Value) -> None:
            with code.when(condition):
                with code.when(a < 0):  # A trip need not run any task.
                    tasks.look_for_signals(code, frame.follow(WATCH), frame)
                    with code.when(frame.number(FAULT).differs(0)):
                        code.leave(number + 1)
                position.set(number + 1 + a)

        with case(Action.ADD):
            frame.set(slots[0], b + c)
        with case(Action.MULTIPLY):
            frame.set(slots[0], b * c)
        with case(Action.DIVIDE):
            divisor = code.maximum(frame.number(slots[2]), 1)
            frame.set(slots[0], b // divisor - (b % divisor < 0).to(DType.INT64))
        with case(Action.LEAST):
            frame.set(slots[0], code.minimum(b, c))
        with case(Action.READ):
            frame.set(slots[0], frame.follow(slots[1]).number(0))
        with case(Action.READ_FLAG):
            frame.set(slots[0], code.load(frame.pointer(slots[1]), BOOL).to(DType.INT64))
        with case(Action.WRITE):
            frame.follow(slots[0]).set(0, b)
        with case(Action.COPY):
            code.call_for(POINTER, "memcpy", *map(frame.pointer, slots[:2]), code.maximum(c, 0))
        with case(Action.EXCHANGE):
            _exchange(code, frame.pointer(slots[0]), frame.pointer(slots[1]), c)
        with case(Action.SWAP):
            frame.set(slots[0], b)
            frame.set(slots[1], a)
        with case(Action.SKIP_IF_LESS):
            skip_if(b < c)
        with case(Action.SKIP_IF_DIFFERENT):
            skip_if(b.differs(c))
        with case(Action.FAIL):
            frame.set(FAULT, 1)
            code.leave(number + 1)
    return code.finish("steer", position.get())


def _exchange(code: Code, first: Value, second: Value, nbytes: Value) -> None:
    spare, most = code.allocate(INT64, _EXCHANGED_WORDS), 8 * _EXCHANGED_WORDS
    with code.loop(0, nbytes, most) as start:
        ring = spare, code.offset(first, start), code.offset(second, start), spare
        for target, source in itertools.pairwise(ring):
            code.call_for(POINTER, "memcpy", target, source, code.minimum(nbytes - start, most))


_linked: dict[None, tuple[int, Library]] = {}


def address() -> int:
    """Of `steer`. Threads that race here all keep the first one's library."""
    if not _linked:
        function = _steer(host_target())
        library = Library(compile_objects([function]))
        _linked.setdefault(None, (library.address(function.name), library))
    return _linked[None][0]
