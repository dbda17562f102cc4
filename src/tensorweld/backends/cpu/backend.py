"""This processor, as the plan layer sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.backends.cpu.convention import NativeStretch
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products.constants import Constants, shared
from tensorweld.backends.cpu.runtime import memory, native
from tensorweld.backends.cpu.runtime.objects import Objects
from tensorweld.backends.cpu.runtime.routine import NativeRoutine
from tensorweld.backends.cpu.target import Target
from tensorweld.concurrency import cached_property
from tensorweld.errors import InputError
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.kernel.stage import FusedStep
from tensorweld.limits import MOST_THREADS
from tensorweld.plan.backend import Backend, Image, Progress, Routine, Stretch

if TYPE_CHECKING:
    from tensorweld.backends.cpu.generate import Generator
    from tensorweld.fusion.partition import Partition
    from tensorweld.plan.layout import HostWork, Part


class CpuBackend(Backend):
    routine = NativeRoutine

    def __init__(self, target: Target, threads: int | None, exact: bool = False) -> None:
        self._target, self._exact = target, exact
        self._threads = min(threads or native.default_threads(), MOST_THREADS)
        self._constants, self._objects = Constants(), Objects(self._threads)
        self.identity = f"{llvm.VERSION} {llvm.RECIPE} {target} {exact}"

    @cached_property
    def generator(self) -> Generator:
        """A stored plan has no need of the schedules, which take a while to import."""
        from tensorweld.backends.cpu.generate import Generator

        return Generator(self._target, self._exact, self._objects.add)

    def compile(
        self, fused: Partition, steps: Sequence[FusedStep], border: Sequence[Tensor]
    ) -> NativeStretch:
        return self.generator.stretch(steps, border, fused)

    def join(
        self,
        parts: Sequence[Part],
        types: Sequence[TensorType],
        taken: Sequence[int],
        made: Sequence[int],
        checks: Sequence[Check],
    ) -> NativeStretch | None:
        from tensorweld.backends.cpu.joining import join

        return join(parts, types, taken, made, checks, self.generator.recipes)

    def repeat(self, loop: HostWork) -> Stretch | None:
        from tensorweld.backends.cpu.joining import batch_of_trips

        return batch_of_trips(loop, self.generator.recipes)

    def finish(self, progress: Progress | None) -> Image:
        recipes = tuple(self.generator.recipes)
        if recipes:
            memory.release_idle()
        for recipe in recipes:  # Meanwhile, helpers go on compiling.
            self._constants.make(recipe)
        return Image(self._objects.finish(progress), recipes=recipes)

    def rest(self) -> None:
        self._objects.close()

    def link(self, image: Image) -> tuple[Image, Callable[[Stretch], Routine]]:
        if image.recipes:
            memory.release_idle()
            image = image._replace(constants=tuple(map(self._constants.make, image.recipes)))
        else:
            image = image._replace(constants=tuple(map(shared, image.constants)))
        library = llvm.Library(image.objects)
        return image, lambda x: self.routine(x, library, image.constants, self._threads)

    def listing(self, fused: Partition, step: FusedStep, form: str) -> str:
        if form == "triton":
            raise InputError("Only kernels for device='cuda' have a Triton form.")
        kernels, _ = self.generator.step(step, fused)
        functions = llvm.with_callees(function for calls, _ in kernels for function, _ in calls)
        if form == "llvm":
            return "\n\n".join(function.text for function in functions)
        return "\n".join(llvm.assembly(function, llvm.host_target()) for function in functions)

    def on_host(self, value: Any, dtype: DType) -> Array:
        return np.asarray(value, dtype.numpy)

    def writable(self, value: Any, dtype: DType, copy: bool = False) -> Array:
        return np.asarray(value, dtype.numpy, order="C", copy=copy or None)

    def copy_into(self, target: Any, buffer: Any, dtype: DType) -> None:
        if not np.may_share_memory(target, buffer):
            target[...] = buffer

    def seconds(self, action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start
