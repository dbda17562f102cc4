"""The native side of a call: check the arrays, allocate, and walk the kernels without the GIL."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorweld.backends.cpu.convention import FAULT, FRAME_HEAD, WATCH
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.llvm import Library, host_target
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Value
from tensorweld.backends.cpu.runtime import native, tasks
from tensorweld.backends.cpu.runtime import pool as pools
from tensorweld.backends.cpu.runtime.objects import compile_objects
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import Array, DType
from tensorweld.limits import MOST_THREADS
from tensorweld.pages import address_of, map_pages
from tensorweld.system import host

# A call's table. After its head come the frame's first contents, then the address of each grid's
# launches, then for each array that it takes: the dtype object, the rank and the shape.
(
    POOL,
    STEER,
    KERNELS,
    KERNEL_COUNT,
    GRID_COUNT,
    TAKEN_COUNT,
    MADE_COUNT,
    FIRST_BAY,
    FRAME_WORDS,
    ARRAY_TYPE,
    NONE,
    TABLE_HEAD,
) = range(12)

# Where CPython and NumPy keep things, in words. Their binary interfaces fix these.
_OBJECT_HEAD = object.__basicsize__ // 8
_TYPE = _OBJECT_HEAD - 1
_DATA, _RANK, _SHAPE, _, _, _DTYPE, _FLAGS = range(_OBJECT_HEAD, _OBJECT_HEAD + 7)
_ITEMS = tuple.__basicsize__ // 8
_C_CONTIGUOUS = 1
_METH_FASTCALL = 0x80

ALIGNMENT = 64


class Frame(NamedTuple):
    """A call's frame as Python sets it up, with the arrays that it points to."""

    table: Array
    words: Array
    taken: Sequence[Array]
    made: list[Array]
    bays: list[Array]
    raise_fault: Callable[[bytes], NoReturn]

    def raise_any_fault(self) -> None:
        if self.words[FAULT]:
            self.raise_fault(self.words.tobytes())


def _walk(target: Target, run_tasks: Function) -> Function:
    """`(table, frame, first, end)` runs kernels, and leaves the GIL to others meanwhile.

    It gives -1 if a signal's handler raised, and else 0. After a bad index, the frame's fault
    word holds the number of the kernel, counted from 1.
    """
    code = Code(target, (POINTER, POINTER, INT64, INT64), INT64)
    table, frame = map(Words, code.parameters[:2])
    pool, kernels = table.follow(POOL), table.follow(KERNELS)
    grids = table.skip(TABLE_HEAD + table.number(FRAME_WORDS))

    watch = Words(code.allocate(INT64, tasks.WATCH_WORDS))
    watch.set(tasks.INTERRUPTED, 0)
    watch.set(tasks.DESK, 0)
    watch.set(tasks.STAYS_AWAKE, 0)
    watch.set(tasks.POOL, pool.start)
    frame.set(WATCH, watch.start)
    is_main = native.identity(code).equals(pool.number(pools.MAIN_THREAD))
    first_look = native.nanoseconds(code, coarse=True) + tasks.LOOK_INTERVAL_NS
    watch.set(tasks.NEXT_LOOK, code.select(is_main, first_look, DType.INT64.highest))
    own_watch = code.select(is_main, watch.start, 0)
    watch.set(tasks.THREAD_STATE, code.call_for(POINTER, "PyEval_SaveThread"))

    position = code.variable(code.parameters[2])
    with code.forever() as leave_if:
        number = position.get()
        leave_if(number >= code.parameters[3])
        position.set(number + 1)
        kernel = kernels.skip(number * tasks.KERNEL_WORDS)
        grid = kernel.number(tasks.GRID)
        with code.when(grid < 0):
            span = kernels.start, frame.start, number, code.parameters[3]
            position.set(code.call_for(INT64, table.pointer(STEER), *span))
        with code.when(grid >= 0):
            launches = grids.follow(grid)
            with code.loop(0, launches.number(0)) as n:
                launch = launches.skip(1 + n * tasks.LAUNCH_WORDS)
                watch.set(tasks.KERNEL, kernel.start)
                watch.set(tasks.LAUNCH, launch.start)
                job = kernel.start, launch.start, frame.start, own_watch
                pools.run_launch(code, run_tasks, watch, job)
        stopped = frame.number(FAULT).differs(0)
        with code.when(stopped):
            frame.set(FAULT, position.get())
        leave_if(stopped)

    pools.leave_desk(code, watch)
    code.call("PyEval_RestoreThread", watch.pointer(tasks.THREAD_STATE))
    return code.finish("walk", -watch.number(tasks.INTERRUPTED), is_hot=False)


def _enter(target: Target, walk: Function) -> Function:
    """The Python function `enter((table, requests, on_fault, ...), *arrays)`.

    It gives a list of the arrays that it made, or None if `arrays` are not exactly what the
    table expects. Each request is a function and its arguments, which allocate one of those
    arrays, except that the last allocates the workspace: the frame, and behind it the arena.
    """
    code = Code(target, (POINTER, POINTER, INT64), POINTER)
    arguments, count = Words(code.parameters[1]), code.parameters[2] - 1
    binding, arrays = arguments.follow(0).skip(_ITEMS), arguments.skip(1)
    table, requests = binding.follow(0).follow(_DATA), binding.follow(1).skip(_ITEMS)
    _decline_unless_expected(code, table, arrays, count)

    made_count, frame_words = table.number(MADE_COUNT), table.number(FRAME_WORDS)
    made = code.call_for(POINTER, "PyList_New", made_count)

    def fail_if(condition: Value, *owned: Value) -> None:
        with code.when(condition):
            for item in (made, *owned):
                code.call("Py_DecRef", item)
            code.leave(code.constant(0, POINTER))

    def allocate(n: Value) -> Value:
        request = requests.follow(n).skip(_ITEMS)
        array = code.call_for(POINTER, "PyObject_CallObject", *map(request.pointer, (0, 1)))
        fail_if(array.equals(0))
        return array

    fail_if(made.equals(0))
    with code.loop(0, made_count) as n:
        code.call_for(INT32, "PyList_SetItem", made, n, allocate(n))
    workspace = allocate(made_count)
    padding = -Words(workspace).number(_DATA) & ALIGNMENT - 1
    frame = Words(code.offset(Words(workspace).pointer(_DATA), padding))

    code.call_for(POINTER, "memcpy", frame.start, table.address(TABLE_HEAD), frame_words * 8)
    with code.loop(0, count) as n:
        frame.set(FRAME_HEAD + n, arrays.follow(n).pointer(_DATA))
    with code.loop(0, made_count) as n:
        array = Words(code.call_for(POINTER, "PyList_GetItem", made, n))
        frame.set(FRAME_HEAD + count + n, array.pointer(_DATA))
    with code.loop(table.number(FIRST_BAY), frame_words) as slot:
        frame.set(slot, code.offset(frame.start, frame.number(slot)))

    status = code.call_for(INT64, walk, table.start, frame.start, 0, table.number(KERNEL_COUNT))
    fail_if(status.differs(0), workspace)
    faulted = frame.number(FAULT).differs(0)
    with code.when(faulted):
        words = code.call_for(POINTER, "PyBytes_FromStringAndSize", frame.start, frame_words * 8)
        fail_if(words.equals(0), workspace)
        code.call_for(POINTER, "PyObject_CallOneArg", binding.pointer(2), words)  # It raises.
        fail_if(faulted, workspace, words)
    code.call("Py_DecRef", workspace)
    return code.finish("enter", made, is_hot=False)


def _decline_unless_expected(code: Code, table: Words, arrays: Words, count: Value) -> None:
    def decline_if(condition: Value) -> None:
        with code.when(condition):
            code.call("Py_IncRef", table.pointer(NONE))
            code.leave(table.pointer(NONE))

    decline_if(count.differs(table.number(TAKEN_COUNT)))
    position = code.variable(TABLE_HEAD + table.number(FRAME_WORDS) + table.number(GRID_COUNT))
    with code.loop(0, count) as n:
        array, expected = arrays.follow(n), table.skip(position.get())
        decline_if(array.number(_TYPE).differs(table.number(ARRAY_TYPE)))
        rank = code.load(array.address(_RANK), INT32).to(DType.INT64)
        scattered = (code.load(array.address(_FLAGS), INT32) & _C_CONTIGUOUS).equals(0)
        other_dtype = array.number(_DTYPE).differs(expected.number(0))
        decline_if(scattered | other_dtype | rank.differs(expected.number(1)))
        with code.loop(0, rank) as axis:
            decline_if(array.follow(_SHAPE).number(axis).differs(expected.number(2 + axis)))
        position.set(position.get() + 2 + rank)


def _keep_for_ever(*things: object) -> None:
    """Workers outlive the interpreter's last clean-up, and so must their code and memory."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


class Executor:
    """The process's native entry points and its thread pool."""

    def __init__(self) -> None:
        target = host_target()
        self._run_tasks = tasks.run_tasks(target)
        walk = _walk(target, self._run_tasks)
        enter = _enter(target, walk)
        library = Library(compile_objects([enter]))

        self._pool = np.frombuffer(map_pages(pools.POOL_WORDS * 8), np.int64)
        self._note_process()
        host.on_fork(after_in_child=self._empty_pool)
        self.pool_address = address_of(self._pool)

        self.walk_address, pointer = library.address(walk.name), ctypes.c_void_p
        name = np.frombuffer(b"enter\0", np.uint8)
        method = np.array([address_of(name), library.address(enter.name), _METH_FASTCALL, 0])
        wrap = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, pointer)
        new_function = wrap(("PyCFunction_NewEx", ctypes.pythonapi))
        self.enter: Callable[..., Any] = new_function(address_of(method), None, None)
        _keep_for_ever(library, self._pool, name, method)

    def prepare_pool(self) -> None:
        """Needed before a launch on several threads. A process with none starts sooner."""
        if not self._pool[pools.SHARE_FUNCTION]:
            target = host_target()
            take_parts = pools.take_parts(target, self._run_tasks)
            functions = pools.worker(target, take_parts), pools.share_out(target, take_parts)
            _keep_for_ever(library := Library(compile_objects(functions)))
            self._note_cores()
            self._pool[pools.WORKER_FUNCTION] = library.address(functions[0].name)
            self._pool[pools.SHARE_FUNCTION] = library.address(functions[1].name)

    def _empty_pool(self) -> None:
        """A forked child has none of the workers. It starts its own when it needs them."""
        self._pool[pools.SIZE :] = 0
        self._note_process()
        if self._pool[pools.SHARE_FUNCTION]:
            self._note_cores()

    def _note_process(self) -> None:
        self._pool.view(np.uint64)[pools.MAIN_THREAD] = threading.main_thread().ident or 0

    def _note_cores(self) -> None:
        self._pool[pools.SIZE] = min(native.default_threads(), MOST_THREADS)
        native.write_core_mask(self._pool[pools.CORE_MASK])


_first: dict[None, Executor] = {}


@cache
def executor() -> Executor:
    # Threads that race here must end up with one pool. The loser's never starts a worker.
    return _first.setdefault(None, Executor())
