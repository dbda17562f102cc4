"""The thread pool, in native code.

A call takes a desk, and the calls that are running divide the workers among them. Posting a launch
is one write, of the desk's ticket, which gives each thread of the crew a seat and a range of parts.
A thread takes parts from the front of its own range, then from the back of the others'. It reads a
job only after claiming a part of it, and a launch ends when all parts are done. So nobody waits
for a thread that is still asleep, and one that wakes late finds nothing, or newer work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, POINTER, Number, Value
from tensorweld.backends.cpu.runtime import native
from tensorweld.backends.cpu.runtime.tasks import (
    DESK,
    POOL,
    STAYS_AWAKE,
    TASKS,
    THREADS,
    look_for_signals,
)
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.limits import MOST_THREADS

_LINE = 16
"""Words that keep two threads' writes apart: processors fetch cache lines in pairs."""
_MOST_DESKS = 16

# A sleeper: each worker has one, and so has each desk. A worker's goes on to say who it is.
_ASLEEP, _BELL, _POOL, _NUMBER = range(4)

# A desk: the job, the count of its parts that are not done, the caller's sleeper, and the ranges.
_TICKET, _KERNEL, _LAUNCH, _FRAME, _MODE = range(5)
_PARTS_LEFT, _CALLER, _RANGES = range(_LINE, 4 * _LINE, _LINE)
_DESK_WORDS = _RANGES + MOST_THREADS * _LINE

# The pool. All zeros but for its first four words is a pool with no workers yet.
WORKER_FUNCTION, SHARE_FUNCTION, MAIN_THREAD, SIZE, _WORKERS, _STARTING = range(6)
_TAKEN_DESKS = _LINE
"""A bit for each."""
CORE_MASK = slice(2 * _LINE, 3 * _LINE)
_SLEEPERS = CORE_MASK.stop
_DESKS = _SLEEPERS + MOST_THREADS * _LINE
POOL_WORDS = _DESKS + _MOST_DESKS * _DESK_WORDS

# A range is one word, so that one exchange claims a part: how many have gone from its front and
# from its back, and the launch's serial number. With any other number, none have gone yet.
_BACK, _SERIAL, _FIELD = 8, 24, 0xFF
_MOST_PARTS = 64
"""In a range."""

# How long to spin before yielding the core, and before sleeping. Waking costs tens of microseconds,
# so workers stay up between launches, and between calls that follow each other closely.
_SPIN_ALONE_NS, _SPIN_IN_CALL_NS, _SPIN_AFTER_CALL_NS = 20_000, 500_000, 80_000
_PAUSES_PER_LOOK = 32


class _Ticket(NamedTuple):
    """A byte each for a range's parts, the helpers and the first of them; then a serial number."""

    word: Value

    @property
    def parts(self) -> Value:
        return self.word & _FIELD

    @property
    def crew(self) -> Value:
        return (self.word >> 8 & _FIELD) + 1

    @property
    def first_worker(self) -> Value:
        return self.word >> 16 & _FIELD

    def seat_of(self, worker: Value) -> Value:
        """0, which is the caller's, for a worker that has none."""
        seat = worker - self.first_worker + 1
        return seat.code.select((seat > 0) & (seat < self.crew), seat, 0)


def _desk(pool: Words, number: Number) -> Words:
    return pool.skip(_DESKS + number * _DESK_WORDS)


def _sleeper(pool: Words, worker: Number) -> Words:
    return pool.skip(_SLEEPERS + worker * _LINE)


def _lowest(bits: Value) -> Value:
    return bits.code.intrinsic("llvm.cttz.i64", INT64, bits, bits.code.constant(0, BOOL))


def _wake(code: Code, sleeper: Words) -> None:
    asleep = sleeper.observe(_ASLEEP).differs(0)
    with code.when(asleep), code.when(sleeper.update("xchg", _ASLEEP, 0).differs(0)):
        native.ring_bell(code, sleeper.pointer(_BELL))


def _wake_helpers(code: Code, pool: Words, ticket: _Ticket, seat: Value) -> None:
    """Each thread wakes two more, so that none makes many system calls."""
    with code.loop(2 * seat + 1, code.minimum(2 * seat + 3, ticket.crew)) as helper:
        _wake(code, _sleeper(pool, ticket.first_worker + helper - 1))


def _wait(code: Code, pool: Words, sleeper: Words, is_over: Callable[[], Value]) -> None:
    """Spin, yield, then sleep, until `is_over`. Whoever makes it so must `_wake` the sleeper."""
    pauses, since = code.variable(0), code.variable(0)
    is_crowded = pool.observe(_WORKERS) >= pool.number(SIZE)
    with code.forever() as leave_if:
        leave_if(is_over())
        native.pause(code)
        count = pauses.get() + 1
        pauses.set(count)
        with code.when((count & _PAUSES_PER_LOOK - 1).equals(0)):
            now = native.nanoseconds(code)
            since.set(code.select(count.equals(_PAUSES_PER_LOOK), now, since.get()))
            in_call, waited = pool.observe(_TAKEN_DESKS).differs(0), now - since.get()
            with code.when(is_crowded | (waited > _SPIN_ALONE_NS)):
                native.yield_core(code)
            with code.when(waited > code.select(in_call, _SPIN_IN_CALL_NS, _SPIN_AFTER_CALL_NS)):
                _sleep(code, sleeper, is_over)
                pauses.set(0)


def _sleep(code: Code, sleeper: Words, is_over: Callable[[], Value]) -> None:
    with code.when(sleeper.pointer(_BELL).equals(0)):
        sleeper.set(_BELL, native.new_bell(code))
    sleeper.update("xchg", _ASLEEP, 1)
    will_ring = code.variable(1)
    with code.when(is_over()):
        # Whoever clears the flag first decides: a waker that did has rung, or is about to.
        will_ring.set(1 - sleeper.update("xchg", _ASLEEP, 0))
    with code.when(will_ring.get().differs(0)):
        native.await_bell(code, sleeper.pointer(_BELL))


def take_parts(target: Target, run_tasks: Function) -> Function:
    """`(desk, watch, ticket, seat)` works until no range has anything left."""
    code = Code(target, (POINTER, POINTER, INT64, INT64))
    desk, watch = Words(code.parameters[0]), code.parameters[1]
    ticket, seat = _Ticket(code.parameters[2]), code.parameters[3]
    untouched, crew, each = ticket.word & -1 << _SERIAL, ticket.crew, ticket.parts
    with code.loop(0, crew) as distance:
        owner, own, done = (seat + distance) % crew, distance.equals(0), code.variable(0)
        place = _RANGES + owner * _LINE
        with code.forever() as leave_if:
            found = desk.observe(place)
            with code.when(desk.observe(_TICKET).differs(ticket.word)):
                code.leave()  # So `found` is never from a later launch.
            word = code.select((found & -1 << _SERIAL).equals(untouched), found, untouched)
            front, back = word & _FIELD, word >> _BACK & _FIELD
            leave_if(front + back >= each)
            rest = word + code.select(own, 1, 1 << _BACK)
            with code.when(code.atomic_replace(desk.address(place), found, rest)):
                part = owner * each + code.select(own, front, each - 1 - back)
                kernel, launch, frame = map(desk.pointer, (_KERNEL, _LAUNCH, _FRAME))
                tasks, parts, mode = Words(launch).number(TASKS), crew * each, desk.number(_MODE)
                first, end = part * tasks // parts, (part + 1) * tasks // parts
                with code.when((seat > 0) & mode.differs(native.arithmetic_mode(code))):
                    native.set_arithmetic_mode(code, mode)
                code.call(run_tasks, kernel, launch, frame, watch, seat, first, end)
                done.set(done.get() + 1)
        count = done.get()
        with code.when(count > 0), code.when(desk.update("sub", _PARTS_LEFT, count).equals(count)):
            with code.when(seat > 0):
                _wake(code, desk.skip(_CALLER))
            code.leave()
        with code.when(seat.equals(0)), code.when(desk.observe(_PARTS_LEFT).equals(0)):
            code.leave()
    return code.finish("take_parts", is_hot=False)


@contextmanager
def _seats(code: Code, pool: Words, worker: Value) -> Iterator[tuple[Value, _Ticket, Value]]:
    """A loop over the desks at which a worker has a seat: the number, the ticket and the seat."""
    unvisited = code.variable(pool.observe(_TAKEN_DESKS))
    with code.forever() as leave_if:
        leave_if((bits := unvisited.get()).equals(0))
        unvisited.set(bits & bits - 1)
        number = _lowest(bits)
        ticket = _Ticket(_desk(pool, number).observe(_TICKET))
        with code.when((seat := ticket.seat_of(worker)) > 0):
            yield number, ticket, seat


def worker(target: Target, take_parts: Function) -> Function:
    """`(sleeper)` is the whole life of a worker."""
    code = Code(target, (POINTER,), POINTER)
    sleeper = Words(code.parameters[0])
    pool, number = sleeper.follow(_POOL), sleeper.number(_NUMBER)
    native.use_cores(code, pool.address(CORE_MASK.start), _LINE)
    served = Words(code.allocate(INT64, _MOST_DESKS))
    for desk_number in range(_MOST_DESKS):
        served.set(desk_number, 0)

    def has_news() -> Value:
        found = code.variable(0, BOOL)
        with _seats(code, pool, number) as (at, ticket, _):
            found.set(found.get() | served.number(at).differs(ticket.word))
        return found.get()

    with code.forever():
        _wait(code, pool, sleeper, has_news)
        with (
            _seats(code, pool, number) as (at, ticket, seat),
            code.when(served.number(at).differs(ticket.word)),
        ):
            served.set(at, ticket.word)
            _wake_helpers(code, pool, ticket, seat)
            code.call(take_parts, _desk(pool, at).start, code.constant(0, POINTER), ticket, seat)
    return code.finish("worker", code.constant(0, POINTER), is_hot=False)


def share_out(target: Target, take_parts: Function) -> Function:
    """`(pool, desk bit, kernel, launch, frame, watch)` runs a launch with the desk's workers."""
    code = Code(target, (POINTER, INT64) + (POINTER,) * 4)
    pool = Words(code.parameters[0])
    bit, kernel, launch, frame, watch = code.parameters[1:]
    desk, tasks = _desk(pool, _lowest(bit)), Words(launch).number(TASKS)
    wanted, taken = Words(launch).number(THREADS), pool.observe(_TAKEN_DESKS)
    # Each caller is a thread too, and counts towards its share.
    size, calls = code.maximum(pool.number(SIZE), wanted), code.math("ctpop", taken)
    workers, rank = code.maximum(size - calls, 0), code.math("ctpop", taken & bit - 1)
    first, end = (n * workers // calls for n in (rank, rank + 1))
    helpers = code.minimum(end - first, code.minimum(wanted, tasks) - 1)
    with code.when(helpers > 0):
        _start_workers(code, pool, first + helpers)
    each = code.minimum((tasks + helpers) // (helpers + 1), _MOST_PARTS)
    for field, value in ((_KERNEL, kernel), (_LAUNCH, launch), (_FRAME, frame)):
        desk.set(field, value)
    desk.set(_MODE, native.arithmetic_mode(code))
    desk.publish(_PARTS_LEFT, each * (helpers + 1))
    serial = (desk.observe(_TICKET) >> _SERIAL) + 1
    ticket = _Ticket(each | helpers << 8 | first << 16 | serial << _SERIAL)
    desk.publish(_TICKET, ticket.word)
    code.fence()
    _wake_helpers(code, pool, ticket, code.constant(0))
    code.call(take_parts, desk.start, watch, ticket, 0)

    def is_done() -> Value:
        return desk.observe(_PARTS_LEFT).equals(0)

    with (
        code.when(watch.differs(0)),
        code.when(Words(watch).number(STAYS_AWAKE).differs(0)),
        code.forever() as leave_if,
    ):
        leave_if(is_done())
        native.yield_core(code)
        look_for_signals(code, Words(watch), Words(frame))
    _wait(code, pool, desk.skip(_CALLER), is_done)
    return code.finish("share_out", is_hot=False)


def run_launch(
    code: Code, run_tasks: Function, watch: Words, job: tuple[Value, Value, Value, Value]
) -> None:
    """Run `(kernel, launch, frame, watch)` on the pool, or alone if no desk is free."""
    pool, launch = watch.follow(POOL), Words(job[1])
    count = launch.number(TASKS)
    divisible = (launch.number(THREADS) > 1) & (count > 1)
    with code.when(divisible & watch.number(DESK).equals(0)):
        taken = pool.observe(_TAKEN_DESKS)
        free = ~taken & taken + 1 & (1 << _MOST_DESKS) - 1
        is_won = code.atomic_replace(pool.address(_TAKEN_DESKS), taken, taken | free)
        watch.set(DESK, code.select(is_won, free, 0))
    together = divisible & watch.number(DESK).differs(0)
    with code.when(together):
        code.call(pool.pointer(SHARE_FUNCTION), pool.start, watch.number(DESK), *job)
    with code.when(~together):
        code.call(run_tasks, *job, 0, 0, count)


def leave_desk(code: Code, watch: Words) -> None:
    with code.when(watch.number(DESK).differs(0)):
        watch.follow(POOL).update("sub", _TAKEN_DESKS, watch.number(DESK))


def _start_workers(code: Code, pool: Words, wanted: Value) -> None:
    """Unless another call is at it. The crew takes over the parts of any that are missing."""
    with (
        code.when(pool.observe(_WORKERS) < wanted),
        code.when(code.atomic_replace(pool.address(_STARTING), 0, 1)),
    ):
        with code.forever() as leave_if:
            leave_if((number := pool.observe(_WORKERS)) >= wanted)
            sleeper = _sleeper(pool, number)
            sleeper.set(_POOL, pool.start)
            sleeper.set(_NUMBER, number)
            leave_if(~native.start_thread(code, pool.pointer(WORKER_FUNCTION), sleeper.start))
            pool.publish(_WORKERS, number + 1)
        pool.publish(_STARTING, 0)
