"""Machine code for functions: from this process's memo, from the disk cache, or from LLVM."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.runtime import native
from tensorweld.cache import store as cache
from tensorweld.plan.backend import Progress

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.helpers import Helpers

_MEMO_ENTRIES = 2048
_memo: dict[str, bytes] = {}
_WORTH_HELPERS = 200_000
"""Characters of text, which take LLVM about twice as long as a helper takes to start."""
_MOST_HELPERS = 4
"""Scheduling could not keep more of them busy."""


class Objects:
    """The object files of one plan, by name. Work on each starts when it is added."""

    def __init__(self, cores: int = 1) -> None:
        self._spare_cores = min(cores, native.default_threads(), _MOST_HELPERS + 1) - 1
        self._ready: dict[str, bytes] = {}
        self._pending: dict[str, Function] = {}
        self._helpers: Helpers | None = None

    def add(self, functions: Iterable[Function]) -> None:
        """With all that they call."""
        for function in llvm.with_callees(functions):
            if function.name in self._ready or function.name in self._pending:
                continue
            if image := _memo.pop(function.name, b"") or _entry(function).read():
                self._keep(function, image)
            else:
                self._pending[function.name] = function
                if self._helpers:
                    self._helpers.offer(function)
        waiting = self._pending.values()
        if self._spare_cores and sum(len(x.text) for x in waiting) >= _WORTH_HELPERS:
            from tensorweld.backends.cpu.loop_ir.helpers import Helpers

            count, self._spare_cores = self._spare_cores, 0
            with contextlib.suppress(OSError):
                self._helpers = Helpers(count, llvm.host_target())
                for function in waiting:
                    self._helpers.offer(function)

    def finish(self, progress: Progress | None = None) -> dict[str, bytes]:
        """Helpers work from the front, so this works from the back, and collects last."""
        helpers, total = self._helpers, len(self._ready) + len(self._pending)
        own = (x for x in [*self._pending.values()][::-1] if not helpers or helpers.take_back(x))
        for function in own:
            self._complete(function, None, progress, total)
        for function in [*self._pending.values()]:
            self._complete(function, helpers.result(function) if helpers else None, progress, total)
        if progress:
            progress(total, total)
        return dict(sorted(self._ready.items()))

    def close(self) -> None:
        if helpers := self._helpers:
            self._helpers = None
            helpers.close()

    def _complete(
        self, function: Function, image: bytes | None, progress: Progress | None, total: int
    ) -> None:
        if progress:
            progress(len(self._ready), total)
        image = image or llvm.object_code(function, llvm.host_target())
        _entry(function).write(image)
        self._keep(self._pending.pop(function.name), image)

    def _keep(self, function: Function, image: bytes) -> None:
        """The memo forgets the object that was used longest ago."""
        self._ready[function.name] = _memo[function.name] = image
        if len(_memo) > _MEMO_ENTRIES:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread is at it too.
                del _memo[next(iter(_memo))]


def compile_objects(functions: Iterable[Function]) -> dict[str, bytes]:
    (objects := Objects()).add(functions)
    return objects.finish()


def _entry(function: Function) -> cache.Entry:
    target = repr(llvm.host_target())
    return cache.Entry(cache.KERNELS, function.name, target, llvm.VERSION, llvm.RECIPE)
