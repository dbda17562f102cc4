"""Machine code for functions: from this process's memo, from the disk cache, or from LLVM."""

import contextlib
from collections.abc import Iterable

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.cache import store as cache
from tensorweld.plan.backend import Progress

_MEMO_ENTRIES = 2048
_memo: dict[str, bytes] = {}


def compile_objects(
    functions: Iterable[Function], progress: Progress | None = None
) -> dict[str, bytes]:
    """An object file, by name, for each function and for all that they call."""
    needed = llvm.with_callees(functions)
    objects = {}
    for done, function in enumerate(needed, 1):
        objects[function.name] = _memo.pop(function.name, b"") or _stored_object(function)
        _remember(function.name, objects[function.name])
        if progress:
            progress(done, len(needed))
    return objects


def _remember(name: str, image: bytes) -> None:
    """Keep an object at hand, and forget the one that was used longest ago."""
    _memo[name] = image
    if len(_memo) > _MEMO_ENTRIES:
        with contextlib.suppress(KeyError, RuntimeError):  # Another thread is at it too.
            del _memo[next(iter(_memo))]


def _stored_object(function: Function) -> bytes:
    target = llvm.host_target()
    entry = cache.Entry(cache.KERNELS, function.name, repr(target), llvm.VERSION, llvm.RECIPE)
    if (image := entry.read()) is None:
        entry.write(image := llvm.object_code(function, target))
    return image
