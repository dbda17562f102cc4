"""From LLVM text to machine code in this process."""

import itertools
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tensorweld.backends.cpu.loop_ir import emitter
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.target import Target
from tensorweld.concurrency import llvm_lock
from tensorweld.system import host

VERSION = ".".join(map(str, llvm.llvm_version_info))
HOME = str(Path(llvm.__file__).parents[2])
RECIPE = "2"
"""Part of the key of cached objects: change it with the passes or the options below."""

_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32
_unloading: list[list[Any]] = []


@cache
def host_target() -> Target:
    with llvm_lock:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    features.update(host.features(features))
    if not triple.startswith("x86_64"):  # A processor's name implies it, but a hypervisor may not.
        features.update(sve=False, sve2=False)
    return Target(
        triple + host.triple_suffix, cpu, features.flatten(), is_far=not host.has_jit_link
    )


def processor_of(target: Target) -> emitter.Processor:
    return emitter.Processor(target.triple, target.cpu, target.features, target.is_far)


def object_code(function: Function, target: Target) -> bytes:
    with llvm_lock:
        return emitter.object_code(function.text, processor_of(target), function.is_hot)


def assembly(function: Function, target: Target) -> str:
    processor = processor_of(target)
    with (
        llvm_lock,
        llvm.create_context() as context,
        emitter.optimised(function.text, processor, context) as module,
    ):
        return str(emitter.machine(processor).emit_assembly(module))


def with_callees(functions: Iterable[Function]) -> list[Function]:
    """The functions and all that they call, each once."""
    found = dict.fromkeys(functions)
    pending = list(found)
    while pending:
        fresh = [callee for callee in pending.pop().callees if callee not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker never forgets a library's name and symbols, so each serves for a few of them."""
    machine = emitter.machine(processor_of(host_target()))
    return llvm.create_lljit_compiler(machine, use_jit_link=host.has_jit_link)


class Library:
    """Object files linked into the process. The code is freed with this object."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        """Each object defines the function that it is named after."""
        builder, number = llvm.JITLibraryBuilder().add_current_process(), next(_library_numbers)
        for name, image in objects.items():
            builder.add_object_img(image).export_symbol(name)
        with llvm_lock:
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            tracker = builder.link(linker, f"library{number}")
        self._addresses = {name: int(tracker[name]) for name in objects}
        weakref.finalize(self, _unload, [tracker, linker]).atexit = False

    def address(self, name: str) -> int:
        return self._addresses[name]


def _unload(tracker_and_linker: list[Any]) -> None:
    """Any thread may collect a library, and must not wait for one that is compiling."""
    _unloading.append(tracker_and_linker)
    if llvm_lock.acquire(blocking=False):
        try:
            while _unloading:
                (spent := _unloading.pop())[0].close()
                spent.clear()
        finally:
            llvm_lock.release()
