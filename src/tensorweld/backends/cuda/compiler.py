"""From Triton source to a cubin. This needs no GPU."""

from __future__ import annotations

import hashlib
import linecache
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from tensorweld.backends.cuda import library
from tensorweld.backends.cuda.launch import ENTRY, Function
from tensorweld.backends.cuda.target import WARP
from tensorweld.backends.cuda.triton_cache import in_our_cache

ALIGNMENT = 16
"""Every buffer starts at a multiple of this many bytes."""
_MOST_BINARIES_KEPT = 1024


class Binary(NamedTuple):
    cubin: bytes
    shared_bytes: int
    threads: int
    listings: Mapping[str, Any]
    tensor_memory_columns: int = 0


class _Source(ASTSource):  # type: ignore[misc]
    """Parsed by one thread at a time: in some releases of Python, `ast.parse` fails if two do."""

    _parsing = threading.Lock()

    def hash(self) -> Any:
        with self._parsing:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with self._parsing:
            return super().make_ir(*arguments)


def library_names() -> dict[str, Any]:
    return {name: getattr(library, name) for name in library.__all__}


def define(source: str, names: Mapping[str, Any]) -> Callable[..., None]:
    """The Python function of a kernel. Triton finds its source again through `linecache`."""
    path = f"<tensorweld {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    scope = {"__name__": __name__, **names}
    exec(compile(source, path, "exec"), scope)
    function: Callable[..., None] = scope[ENTRY]
    return function


@lru_cache(_MOST_BINARIES_KEPT)
def compile_function(function: Function, aligned: tuple[bool, ...], capability: int) -> Binary:
    """`aligned` says which operands are multiples of `ALIGNMENT`."""
    hints = {(n,): [["tt.divisibility", ALIGNMENT]] for n, flag in enumerate(aligned) if flag}
    entry = JITFunction(define(function.source, library_names()))
    options = {
        "num_warps": function.warps,
        "num_stages": function.pipeline_stages,
        "enable_fp_fusion": False,  # x * y + z is rounded twice, as in NumPy.
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    source = _Source(entry, dict(function.signature), attrs=hints)
    with in_our_cache():
        compiled = triton.compile(source, GPUTarget("cuda", capability, WARP), options)
    needs = compiled.metadata
    threads, columns = needs.num_warps * WARP, getattr(needs, "tmem_size", None) or 0
    return Binary(compiled.asm["cubin"], needs.shared, threads, compiled.asm, columns)
