"""The operating system. No other part of the source asks which one it is."""

import os
import sys
from functools import cache
from importlib import import_module

from tensorweld.errors import UnsupportedError
from tensorweld.system.interface import System

_PLATFORMS = {
    "linux": ("Linux", ("x86_64", "aarch64")),
    "darwin": ("MacOS", ("x86_64", "arm64")),
    "win32": ("Windows", ("win-amd64",)),
}
_IN_TRIPLES = {"-linux": "Linux", "-apple": "MacOS", "-windows": "Windows"}


@cache
def _named(name: str) -> System:
    system: System = getattr(import_module(f"{__name__}.{name.lower()}"), name)()
    return system


def of_triple(triple: str) -> System:
    """The system that LLVM's code for this triple runs on."""
    return _named(next(name for part, name in _IN_TRIPLES.items() if part in triple))


def _machine() -> str:
    """On Windows, `platform.machine` would ask a service, which can take seconds."""
    return os.uname().machine if hasattr(os, "uname") else import_module("sysconfig").get_platform()


def _this_one() -> System:
    name, machines = _PLATFORMS.get(sys.platform, ("", ()))
    machine, python, bits = _machine(), sys.implementation.name, sys.maxsize.bit_length() + 1
    if machine not in machines or (python, bits) != ("cpython", 64):
        raise UnsupportedError(
            "tensorweld needs 64-bit CPython on Linux or macOS (x86-64 or Arm) or on Windows "
            f"(x86-64), but this is {bits}-bit {python} on {sys.platform} ({machine})."
        )
    return _named(name)


host = _this_one()
