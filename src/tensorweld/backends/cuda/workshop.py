"""What the kernels of one graph need on a device: their launches and their constants."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

from tensorweld.backends.cuda.compiler import ALIGNMENT
from tensorweld.backends.cuda.device import Buffer, Device
from tensorweld.backends.cuda.launch import Fault, Launch
from tensorweld.backends.cuda.moving import MovingSizes
from tensorweld.backends.cuda.packing import packed_orders
from tensorweld.backends.cuda.schedule import schedule
from tensorweld.backends.cuda.target import Ceilings, Precision
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.partition import Partition
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, evaluate
from tensorweld.kernel.stage import FusedStep, Kernel

Evaluator: TypeAlias = Callable[[Size], int]

_MOST_SHRINKS = 6


def evaluator(sizes: Mapping[str, int]) -> Evaluator:
    return cache(partial(evaluate, symbols=sizes))


def alignment_of(launch: Launch, value_of: Evaluator) -> tuple[bool, ...]:
    return tuple(
        not isinstance(x, Fault) and (isinstance(x, Tensor) or value_of(x) % ALIGNMENT == 0)
        for x in launch.operands
    )


class Workshop:
    def __init__(self, device: Device, fused: Partition, exact: bool, precision: Precision) -> None:
        self.device, self.fused, self.exact, self.precision = device, fused, exact, precision
        self._target = replace(device.target, precision=precision, exact=exact)
        self.moving = MovingSizes(fused, self._target)
        stages = (x for kernel in fused.kernels for x in kernel.stages)
        self._layouts = fused.layouts.overridden(packed_orders(stages, self._target))
        self._schedules: dict[tuple[Kernel, int], list[tuple[Ceilings, list[Launch]]]] = {}
        self._constants: dict[Tensor, Buffer] = {}

    def constant(self, x: Tensor) -> Buffer:
        assert x.value is not None
        if x in self._constants:
            return self._constants[x]
        buffer = self.device.upload(x.value.transpose(self._layouts.order(x)))
        return self._constants.setdefault(x, buffer)

    def _schedule(self, kernel: Kernel, bounds: Ceilings, shrinks: int) -> list[Launch]:
        known = self._schedules.setdefault((kernel, shrinks), [])
        found = next((x for x in reversed(known) if x[0].hold_for(bounds.value_of)), None)
        if not found:
            ceilings = Ceilings(bounds.value_of)
            launches = schedule(kernel, self._layouts, self._target, ceilings, shrinks)
            known.append(found := (ceilings, list(map(self.moving.from_memory, launches))))
        bounds.answers.update(found[0].answers)
        return found[1]

    def launches(
        self,
        steps: Sequence[FusedStep],
        bounds: Ceilings,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[list[Launch]]:
        """For each step, compiled side by side. They serve wherever `bounds` then hold."""
        chosen: dict[Kernel, list[Launch]] = {}
        waiting = [kernel for step in steps for kernel in step.kernels]
        for shrinks in range(_MOST_SHRINKS):
            chosen |= {kernel: self._schedule(kernel, bounds, shrinks) for kernel in waiting}
            wanted = {
                kernel: [(x.function, alignment_of(x, bounds.value_of)) for x in chosen[kernel]]
                for kernel in waiting
            }
            fits = dict.fromkeys((key for keys in wanted.values() for key in keys), False)
            with ThreadPoolExecutor() as pool:
                answers = pool.map(lambda key: self.device.fits(*key), fits)
                for done, (key, answer) in enumerate(zip(list(fits), answers, strict=True), 1):
                    fits[key] = answer
                    if progress and not shrinks:
                        progress(done, len(fits))
            waiting = [kernel for kernel in waiting if not all(map(fits.get, wanted[kernel]))]
            if not waiting:
                return [[x for kernel in step.kernels for x in chosen[kernel]] for step in steps]
        raise UnsupportedError("A kernel needs more shared memory than this GPU has.")
