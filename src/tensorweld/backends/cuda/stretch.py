"""Steps that follow each other on the device: their launches, their arena and their faults."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import TypeAlias

from tensorweld.backends.cuda.compiler import ALIGNMENT
from tensorweld.backends.cuda.device import Buffer, Device, Job
from tensorweld.backends.cuda.launch import Fault, Launch
from tensorweld.backends.cuda.packing import packed_orders
from tensorweld.backends.cuda.schedule import schedule
from tensorweld.backends.cuda.target import Ceilings, Precision
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.partition import Partition
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, evaluate
from tensorweld.kernel.faults import bad_index, describe_lookups
from tensorweld.kernel.stage import FusedStep, Kernel
from tensorweld.plan.arena import plan_arena

Evaluator: TypeAlias = Callable[[Size], int]

_MOST_SHRINKS = 6
_BAY_ALIGNMENT = 256


def evaluator(sizes: Mapping[str, int]) -> Evaluator:
    return cache(partial(evaluate, symbols=sizes))


def alignment_of(launch: Launch, value_of: Evaluator) -> tuple[bool, ...]:
    return tuple(
        not isinstance(x, Fault) and (isinstance(x, Tensor) or value_of(x) % ALIGNMENT == 0)
        for x in launch.operands
    )


class Workshop:
    """Keeps what the kernels of one graph need on a device: their launches and their constants."""

    def __init__(self, device: Device, fused: Partition, exact: bool, precision: Precision) -> None:
        self.device, self.owners = device, fused.owners
        self._target = replace(device.target, precision=precision, exact=exact)
        stages = (x for step in fused.steps if isinstance(step, FusedStep) for x in step.stages)
        self._layouts = fused.layouts.overridden(packed_orders(stages, self._target))
        self._schedules: dict[tuple[Kernel, int], list[tuple[Ceilings, list[Launch]]]] = {}
        self._constants: dict[Tensor, Buffer] = {}

    def constant(self, x: Tensor) -> Buffer:
        assert x.value is not None
        if x in self._constants:
            return self._constants[x]
        buffer = self.device.upload(x.value.transpose(self._layouts.order(x)))
        return self._constants.setdefault(x, buffer)

    def _schedule(self, kernel: Kernel, value_of: Evaluator, shrinks: int) -> list[Launch]:
        known = self._schedules.setdefault((kernel, shrinks), [])
        for ceilings, launches in reversed(known):
            if ceilings.hold_for(value_of):
                return launches
        ceilings = Ceilings(value_of)
        launches = schedule(kernel, self._layouts, self._target, ceilings, shrinks)
        known.append((ceilings, launches))
        return launches

    def launches(
        self,
        steps: Sequence[FusedStep],
        value_of: Evaluator,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[list[Launch]]:
        """For each step, compiled side by side."""
        chosen: dict[Kernel, list[Launch]] = {}
        waiting = [kernel for step in steps for kernel in step.kernels]
        for shrinks in range(_MOST_SHRINKS):
            chosen |= {kernel: self._schedule(kernel, value_of, shrinks) for kernel in waiting}
            wanted = {
                kernel: [(x.function, alignment_of(x, value_of)) for x in chosen[kernel]]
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


class Launches:
    """Steps at one set of sizes. `border` are the tensors whose buffers each call brings."""

    def __init__(
        self,
        workshop: Workshop,
        steps: Sequence[FusedStep],
        border: Sequence[Tensor],
        value_of: Evaluator,
    ) -> None:
        self._device, self._value_of = workshop.device, value_of
        self._lock = threading.Lock()
        by_step = zip(steps, workshop.launches(steps, value_of), strict=True)
        launches = [(step, launch) for step, own in by_step for launch in own]

        slots: dict[object, int] = {x: slot for slot, x in enumerate(border)}
        self._readers: dict[int, list[int]] = defaultdict(list)
        jobs, checked = [], 0
        for number, (step, launch) in enumerate(launches):
            owned = (
                workshop.owners.get(x, x) if isinstance(x, Tensor) else x for x in launch.operands
            )
            keys = [(step, x.extent) if isinstance(x, Fault) else x for x in owned]
            own = tuple(slots.setdefault(key, len(slots)) for key in keys)
            aligned = alignment_of(launch, value_of)
            jobs.append(Job(launch.function, aligned, own, value_of(launch.programs)))
            for slot in own:
                self._readers[slot].append(number)
            if any(isinstance(x, Fault) for x in launch.operands):
                checked = number + 1

        self._frame = (ctypes.c_int64 * len(slots))()
        self._faults = [key for key in slots if isinstance(key, tuple)]
        self._fault_words = self._device.shared_words(len(self._faults))
        scratch: list[Tensor] = []
        for key, slot in list(slots.items())[len(border) :]:
            if isinstance(key, tuple):
                self._frame[slot] = self._fault_words[self._faults.index(key)].data_ptr()
            elif not isinstance(key, Tensor):
                self._frame[slot] = value_of(key)  # type: ignore[arg-type]
            elif key.value is not None:
                self._frame[slot] = workshop.constant(key).data_ptr()
            else:
                scratch.append(key)
        uses: list[list[Tensor]] = [[] for _ in launches]
        for x in scratch:
            for number in self._readers[slots[x]]:
                uses[number].append(x)
        arena = plan_arena(uses, value_of)
        room = (max(map(value_of, bay)) for bay in arena.bays)
        offsets = list(itertools.accumulate((n + -n % _BAY_ALIGNMENT for n in room), initial=0))
        self._bays = {slots[x]: offsets[bay] for x, bay in arena.bay_of.items()}
        self._arena_bytes = max(offsets[-1], 1)
        self._addresses = [0] * len(border)
        self._arena_address = 0
        self._send = self._device.sender(jobs, self._frame, awaited=checked)

    def run(self, buffers: Sequence[Buffer]) -> None:
        if self._faults and self._device.is_recording():
            raise UnsupportedError(
                "This call waits for a check of its indices, so it cannot be recorded in a CUDA "
                "graph. It replays its own from the second call on."
            )
        addresses = [buffer.data_ptr() for buffer in buffers]
        arena = self._device.arena(self._arena_bytes) if self._bays else None
        with self._lock:
            self._send({*self._point_at(addresses, 0 if arena is None else arena.data_ptr())})
            if self._faults:
                self._raise_any_fault()

    def _raise_any_fault(self) -> None:
        for (step, extent), index in zip(self._faults, self._fault_words.tolist(), strict=True):
            if index:
                self._fault_words.zero_()
                size = self._value_of(extent)
                raise bad_index(describe_lookups(step.nodes), self._value_of, index, size)

    def _point_at(self, addresses: list[int], arena: int) -> Iterator[int]:
        """Write new addresses into the frame, and give the launches that read them."""
        if addresses != self._addresses:
            for slot, (new, old) in enumerate(zip(addresses, self._addresses, strict=True)):
                if new != old:
                    self._frame[slot] = new
                    yield from self._readers[slot]
        if arena != self._arena_address:
            for slot, offset in self._bays.items():
                self._frame[slot] = arena + offset
                yield from self._readers[slot]
        self._addresses, self._arena_address = addresses, arena
