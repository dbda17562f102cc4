"""The thread pool, in native code.

Each thread has a mailbox, in which the caller posts a contiguous range of a launch's tasks. A
thread takes tasks from the front of its own range, then from the back of the others'. It reads a
job only after claiming a part of it, and a launch ends when all parts are done. So nobody waits
for a thread that is still asleep, and one that wakes late finds nothing, or newer work.
"""

from collections.abc import Callable

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Number, Value
from tensorweld.backends.cpu.runtime import system
from tensorweld.backends.cpu.runtime.tasks import HOLDING, POOL, TASKS, THREADS
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.limits import MOST_THREADS

_LINE = 16
"""Words that keep two threads' writes apart: processors fetch cache lines in pairs."""

# The pool. All zeros but for its first three words is a pool with no workers yet.
WORKER_FUNCTION, SHARE_FUNCTION, MAIN_THREAD = range(3)
HELD, _STARTED, _SERIAL = range(_LINE, _LINE + 3)
_PARTS_LEFT = 2 * _LINE
CORE_MASK = slice(3 * _LINE, 4 * _LINE)
_MAILBOXES = CORE_MASK.stop
POOL_WORDS = _MAILBOXES + MOST_THREADS * _LINE

# A mailbox. The caller's is the first.
_RANGE, _KERNEL, _LAUNCH, _FRAME, _PARTS, _MODE, _ASLEEP, _BELL, _POOL, _OWNER = range(10)

# A range is one word, so that one exchange claims a part: 16 bits each for its front, its back,
# the number of threads that may help, and the launch's serial number.
_BACK, _CREW, _STAMP, _FIELD = 16, 32, 48, 0xFFFF
_PARTS_PER_THREAD = 64

# How long to spin before sleeping. Waking costs tens of microseconds, so workers stay up between
# launches, and between calls that follow each other closely.
_SPIN_IN_CALL_NS, _SPIN_AFTER_CALL_NS = 500_000, 80_000
_PAUSES_PER_LOOK = 32


def _mailbox(pool: Words, thread: Number) -> Words:
    return pool.skip(_MAILBOXES + thread * _LINE)


def _wake(code: Code, mailbox: Words) -> None:
    asleep = mailbox.observe(_ASLEEP).differs(0)
    with code.when(asleep), code.when(mailbox.update("xchg", _ASLEEP, 0).differs(0)):
        system.ring_bell(code, mailbox.pointer(_BELL))


def _wake_helpers(code: Code, pool: Words, thread: Value, crew: Value) -> None:
    """Each thread wakes two more, so that none makes many system calls."""
    with code.loop(2 * thread + 1, code.minimum(2 * thread + 3, crew)) as helper:
        _wake(code, _mailbox(pool, helper))


def _wait(code: Code, pool: Words, mailbox: Words, is_over: Callable[[], Value]) -> None:
    """Spin, then sleep, until `is_over`. Whoever makes it so must `_wake` the mailbox."""
    pauses, since = code.variable(0), code.variable(0)
    with code.forever() as leave_if:
        leave_if(is_over())
        system.pause(code)
        count = pauses.get() + 1
        pauses.set(count)
        with code.when((count & _PAUSES_PER_LOOK - 1).equals(0)):
            now = system.nanoseconds(code)
            since.set(code.select(count.equals(_PAUSES_PER_LOOK), now, since.get()))
            in_call = pool.observe(HELD).differs(0)
            patience = code.select(in_call, _SPIN_IN_CALL_NS, _SPIN_AFTER_CALL_NS)
            with code.when(now - since.get() > patience):
                _sleep(code, mailbox, is_over)
                pauses.set(0)


def _sleep(code: Code, mailbox: Words, is_over: Callable[[], Value]) -> None:
    mailbox.update("xchg", _ASLEEP, 1)
    will_ring = code.variable(1)
    with code.when(is_over()):
        # Whoever clears the flag first decides: a waker that did has rung, or is about to.
        will_ring.set(1 - mailbox.update("xchg", _ASLEEP, 0))
    with code.when(will_ring.get().differs(0)):
        system.await_bell(code, mailbox.pointer(_BELL))


def take_parts(target: Target, run_tasks: Function) -> Function:
    """`(pool, watch, thread, crew)` works until no mailbox has anything left."""
    code = Code(target, (POINTER, POINTER, INT64, INT64))
    pool = Words(code.parameters[0])
    watch, thread, crew = code.parameters[1:]
    with code.loop(0, crew) as distance:
        mailbox, own = _mailbox(pool, (thread + distance) % crew), distance.equals(0)
        done = code.variable(0)
        with code.forever() as leave_if:
            word = mailbox.observe(_RANGE)
            front, back = word & _FIELD, word >> _BACK & _FIELD
            leave_if((front >= back) | (thread >= (word >> _CREW & _FIELD)))
            rest = code.select(own, word + 1, word - (1 << _BACK))
            with code.when(code.atomic_replace(mailbox.address(_RANGE), word, rest)):
                part = code.select(own, front, back - 1)
                kernel, launch, frame = map(mailbox.pointer, (_KERNEL, _LAUNCH, _FRAME))
                tasks, parts = Words(launch).number(TASKS), mailbox.number(_PARTS)
                first, end = part * tasks // parts, (part + 1) * tasks // parts
                mode = mailbox.number(_MODE)
                with code.when((thread > 0) & mode.differs(system.arithmetic_mode(code))):
                    system.set_arithmetic_mode(code, mode)
                code.call(run_tasks, kernel, launch, frame, watch, thread, first, end)
                done.set(done.get() + 1)
        count = done.get()
        with code.when(count > 0):
            was_last = pool.update("sub", _PARTS_LEFT, count).equals(count)
            with code.when(was_last):
                with code.when(thread > 0):
                    _wake(code, _mailbox(pool, 0))
                code.leave()
    return code.finish("take_parts", is_hot=False)


def worker(target: Target, take_parts: Function) -> Function:
    """`(mailbox)` is the whole life of a worker."""
    code = Code(target, (POINTER,), POINTER)
    mailbox = Words(code.parameters[0])
    pool, thread = mailbox.follow(_POOL), mailbox.number(_OWNER)
    system.use_cores(code, pool.address(CORE_MASK.start), _LINE)
    seen = code.variable(0)
    with code.forever():
        _wait(code, pool, mailbox, lambda: (mailbox.observe(_RANGE) >> _CREW).differs(seen.get()))
        stamp_and_crew = mailbox.observe(_RANGE) >> _CREW
        seen.set(stamp_and_crew)
        crew = stamp_and_crew & _FIELD
        _wake_helpers(code, pool, thread, crew)
        code.call(take_parts, pool.start, code.constant(0, POINTER), thread, crew)
    return code.finish("worker", code.constant(0, POINTER), is_hot=False)


def share_out(target: Target, take_parts: Function) -> Function:
    """`(pool, kernel, launch, frame, watch)` runs a launch, for the caller that holds the pool."""
    code = Code(target, (POINTER,) * 5)
    pool, kernel, launch, frame, watch = map(Words, code.parameters)
    tasks = launch.number(TASKS)
    crew = _muster(code, pool, code.minimum(launch.number(THREADS), tasks))
    parts = code.minimum(tasks, crew * _PARTS_PER_THREAD)
    serial, mode = pool.number(_SERIAL) + 1, system.arithmetic_mode(code)
    pool.set(_SERIAL, serial)
    pool.publish(_PARTS_LEFT, parts)
    with code.loop(0, crew) as thread:
        mailbox = _mailbox(pool, thread)
        for field, job in ((_KERNEL, kernel), (_LAUNCH, launch), (_FRAME, frame)):
            mailbox.set(field, job.start)
        mailbox.set(_PARTS, parts)
        mailbox.set(_MODE, mode)
        front, back = thread * parts // crew, (thread + 1) * parts // crew
        mailbox.publish(_RANGE, front | back << _BACK | crew << _CREW | serial << _STAMP)
    code.fence()
    _wake_helpers(code, pool, code.constant(0), crew)
    code.call(take_parts, pool.start, watch.start, 0, crew)
    _wait(code, pool, _mailbox(pool, 0), lambda: pool.observe(_PARTS_LEFT).equals(0))
    return code.finish("share_out", is_hot=False)


def run_launch(
    code: Code, run_tasks: Function, watch: Words, job: tuple[Value, Value, Value, Value]
) -> None:
    """Run `(kernel, launch, frame, watch)` on the pool, or alone if another caller holds that."""
    pool, launch = watch.follow(POOL), Words(job[1])
    count = launch.number(TASKS)
    divisible = (launch.number(THREADS) > 1) & (count > 1)
    with code.when(divisible & watch.number(HOLDING).equals(0)):
        watch.set(HOLDING, code.atomic_replace(pool.address(HELD), 0, 1).to(DType.INT64))
    together = divisible & watch.number(HOLDING).differs(0)
    with code.when(together):
        code.call(pool.pointer(SHARE_FUNCTION), pool.start, *job)
    with code.when(~together):
        code.call(run_tasks, *job, 0, 0, count)


def _muster(code: Code, pool: Words, wanted: Value) -> Value:
    """Start the threads that are still missing, and give how many there are to be had."""
    with code.forever() as leave_if:
        thread = pool.number(_STARTED)
        leave_if(thread >= wanted)
        mailbox = _mailbox(pool, thread)
        with code.when(mailbox.pointer(_BELL).equals(0)):
            mailbox.set(_BELL, system.new_bell(code))
        mailbox.set(_POOL, pool.start)
        mailbox.set(_OWNER, thread)
        running = code.variable(thread.equals(0))
        with code.when(thread > 0):
            running.set(system.start_thread(code, pool.pointer(WORKER_FUNCTION), mailbox.start))
        leave_if(~running.get())
        pool.set(_STARTED, thread + 1)
    return code.minimum(wanted, pool.number(_STARTED))
