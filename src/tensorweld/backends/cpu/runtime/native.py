"""What the pool and the executor need of a thread: clocks, sleep, its cores and its rounding."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorweld import system
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Number, Value
from tensorweld.ir.dtype import Array, DType
from tensorweld.options import setting
from tensorweld.system.interface import System

_STICKY_FLAGS = 0x3F
"""The bits of x86's control word that only record what has happened."""

_usable_cores = cache(system.host.usable_cores)
system.host.on_fork(after_in_child=_usable_cores.cache_clear)


def default_threads() -> int:
    return setting("TENSORWELD_NUM_THREADS", least=1) or _usable_cores()


class _Emitter(NamedTuple):
    code: Code

    def call(self, name: str, *arguments: Number, bits: int = 32) -> Value:
        return self.code.call_for(INT64 if bits == 64 else INT32, name, *arguments).to(DType.INT64)

    def scratch(self, words: int) -> Value:
        return self.code.allocate(INT64, words)

    def word(self, address: Value, position: int = 0) -> Value:
        return self.code.load(self.code.offset(address, position, DType.INT64), INT64)


def _system(code: Code) -> System:
    return system.of_triple(code.target.triple)


def nanoseconds(code: Code, coarse: bool = False) -> Value:
    return _system(code).nanoseconds(_Emitter(code), coarse)


def identity(code: Code) -> Value:
    return _system(code).thread_identity(_Emitter(code))


def pause(code: Code) -> None:
    """Tell the core that this is a spin loop."""
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause")
    else:
        code.call("llvm.aarch64.hint", code.constant(1, INT32))


def yield_core(code: Code) -> None:
    _system(code).yield_core(_Emitter(code))


def arithmetic_mode(code: Code) -> Value:
    """How this thread rounds, and whether it flushes denormals."""
    if not code.target.is_x86:
        return code.call_for(INT64, "llvm.aarch64.get.fpcr")
    code.call("llvm.x86.sse.stmxcsr", word := code.allocate(INT32))
    return code.load(word, INT32).to(DType.INT64) & ~_STICKY_FLAGS


def set_arithmetic_mode(code: Code, mode: Value) -> None:
    if not code.target.is_x86:
        return code.call("llvm.aarch64.set.fpcr", mode)
    code.store(word := code.allocate(INT32), mode.to(DType.INT32))
    return code.call("llvm.x86.sse.ldmxcsr", word)


def write_core_mask(words: Array) -> None:
    """For `use_cores`. It stays empty unless OpenMP has pinned this thread."""
    for core in system.host.worker_cores():
        if core < 64 * len(words):
            words.view(np.uint8)[core // 8] |= 1 << core % 8


def use_cores(code: Code, mask: Value, words: int) -> None:
    _system(code).use_cores(_Emitter(code), mask, words)


def start_thread(code: Code, function: Value, argument: Value) -> Value:
    return _system(code).start_thread(_Emitter(code), function, argument)


# CPython's locks are portable semaphores, which any thread may use without the GIL.


def new_bell(code: Code) -> Value:
    bell = code.call_for(POINTER, "PyThread_allocate_lock")
    await_bell(code, bell)
    return bell


def await_bell(code: Code, bell: Value) -> None:
    code.call_for(INT32, "PyThread_acquire_lock", bell, code.constant(1, INT32))


def ring_bell(code: Code, bell: Value) -> None:
    code.call("PyThread_release_lock", bell)
