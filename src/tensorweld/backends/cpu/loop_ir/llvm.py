"""From LLVM text to machine code in this process. No other module imports llvmlite."""

import ctypes
import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.target import Target
from tensorweld.concurrency import llvm_lock

VERSION = ".".join(map(str, llvm.llvm_version_info))
RECIPE = "2"
"""Part of the key of cached objects: change it with the passes or the options below."""

_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_unloading: list[list[Any]] = []


@cache
def host_target() -> Target:
    with llvm_lock:
        features = llvm.get_host_cpu_features().flatten()
        target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    is_refused = target.has("amx-tile") and not _ask_for_amx()
    return target.without("amx-bf16", "amx-int8") if is_refused else target


def _ask_for_amx() -> bool:
    """Linux kills a process that has not asked. The answer holds for its threads and its forks."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


@cache
def _machine(target: Target, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
    )


def _optimised(function: Function, target: Target, context: Any) -> Any:
    machine = _machine(target)
    module = llvm.parse_assembly(function.text, context)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()  # LLVM's own assertions would end the process.
    # The code arrives scheduled, so it needs only its variables in registers and a tidy-up.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def object_code(function: Function, target: Target) -> bytes:
    with (
        llvm_lock,
        llvm.create_context() as context,
        _optimised(function, target, context) as module,
    ):
        return bytes(_machine(target, 2 if function.is_hot else 0).emit_object(module))


def assembly(function: Function, target: Target) -> str:
    with (
        llvm_lock,
        llvm.create_context() as context,
        _optimised(function, target, context) as module,
    ):
        return str(_machine(target).emit_assembly(module))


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
    return llvm.create_lljit_compiler(_machine(host_target()), use_jit_link=True)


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
