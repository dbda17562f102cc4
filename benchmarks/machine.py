"""What this machine can do at best: multiply-adds in registers, and copies through memory."""

import ctypes
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np

# Enough independent chains to hide an FMA's latency, and few enough for 16 registers.
_CHAINS = 12
_STEPS = 20_000_000
# For each thread: several times any last-level cache.
_COPY_BYTES = 128 << 20


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    flops_per_second: float
    bytes_per_second: float
    """Read plus written."""


def measure(threads: int) -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = f"{platform.machine()} {llvm.get_host_cpu_name()} ({os.cpu_count()} cores)"
    return Machine(cpu, threads, _fma_peak(threads), _bandwidth(threads))


def _best_seconds(job: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(job, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def _bandwidth(threads: int) -> float:
    source, destination = np.ones((2, threads, _COPY_BYTES), np.uint8)
    seconds = _best_seconds(lambda part: np.copyto(destination[part], source[part]), threads)
    return 2 * source.nbytes / seconds


def _fma_peak(threads: int) -> float:
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    target = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten()
    )
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_fma_loop(lanes)), target) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        loop = signature(engine.get_function_address("fma_loop"))
        data = np.zeros((threads, _CHAINS + 1, lanes), np.float32)
        seconds = _best_seconds(lambda part: loop(data[part].ctypes.data), threads)
    return 2 * lanes * _CHAINS * _STEPS * threads / seconds


def _fma_loop(lanes: int) -> str:
    """Written out by hand, so that the yardstick owes nothing to the compiler that it judges."""
    vector, fma = f"<{lanes} x float>", f"@llvm.fma.v{lanes}f32"

    def chains(line: str) -> str:
        return "\n".join(line.replace("#", str(chain + 1)) for chain in range(_CHAINS))

    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        define void @fma_loop(ptr %data) {{
        entry:
            %x = load {vector}, ptr %data, align 4
            {chains(f"%at# = getelementptr {vector}, ptr %data, i64 #")}
            {chains(f"%first# = load {vector}, ptr %at#, align 4")}
            br label %loop
        loop:
            %step = phi i64 [0, %entry], [%next, %loop]
            {chains(f"%sum# = phi {vector} [%first#, %entry], [%new#, %loop]")}
            {chains(f"%new# = call {vector} {fma}({vector} %x, {vector} %x, {vector} %sum#)")}
            %next = add i64 %step, 1
            %again = icmp ult i64 %next, {_STEPS}
            br i1 %again, label %loop, label %exit
        exit:
            {chains(f"store {vector} %new#, ptr %at#, align 4")}
            ret void
        }}
    """
