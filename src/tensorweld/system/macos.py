"""macOS, on Apple's processors and on Intel's."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tensorweld.system.interface import WORKER_STACK_BYTES, Emitter
from tensorweld.system.posix import Posix, c_function

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.values import Value

_ARM_FEATURES = {
    "lse": "LSE",
    "fullfp16": "FP16",
    "dotprod": "DotProd",
    "i8mm": "I8MM",
    "bf16": "BF16",
}
_ATTRIBUTE_WORDS = 8
"""Of a `pthread_attr_t`."""


def _setting(name: str) -> bytes:
    """Empty if this version of the system does not know it."""
    address, size = ctypes.c_void_p, ctypes.c_size_t
    read = c_function("sysctlbyname", ctypes.c_int, ctypes.c_char_p, *[address] * 3, size)
    value, length = ctypes.create_string_buffer(64), size(64)
    failed = read(name.encode(), value, ctypes.byref(length), None, 0)
    return b"" if failed else value.raw[: length.value]


def _number(name: str) -> int:
    return int.from_bytes(_setting(name), "little")


class MacOS(Posix):
    fine_clock, coarse_clock = 4, 5
    """CLOCK_MONOTONIC_RAW, and its _APPROX."""

    def usable_cores(self) -> int:
        """Kinds of core are numbered from the quickest, which may not be the only quick one."""
        levels = [f"hw.perflevel{n}" for n in range(_number("hw.nperflevels"))]
        named = [x for x in levels[1:] if _setting(f"{x}.name").startswith(b"Performance")]
        quick = levels[:1] + named
        return sum(_number(f"{level}.logicalcpu") for level in quick) or os.cpu_count() or 1

    def features(self, reported: Mapping[str, bool]) -> Mapping[str, bool]:
        """Under Rosetta, x86 code is told of Arm's features too."""
        if os.uname().machine != "arm64":
            return {}
        found = {name: _setting(f"hw.optional.arm.FEAT_{x}") for name, x in _ARM_FEATURES.items()}
        # Before macOS 12 there is no answer, and only the M1, which lacks these two.
        return {"neon": True} | {
            name: any(answer) if answer else name not in ("i8mm", "bf16")
            for name, answer in found.items()
        }

    def start_thread(self, native: Emitter, function: Value, argument: Value) -> Value:
        """By default it would get a stack of 512 KB."""
        native.call("pthread_attr_init", attributes := native.scratch(_ATTRIBUTE_WORDS))
        native.call("pthread_attr_setstacksize", attributes, WORKER_STACK_BYTES)
        error = native.call("pthread_create", native.scratch(1), attributes, function, argument)
        native.call("pthread_attr_destroy", attributes)
        return error.equals(0)
