"""Steps that follow each other on the device: their launches, their arena and their faults."""

import ctypes
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tensorweld.backends.cuda.device import Buffer, Job
from tensorweld.backends.cuda.launch import Fault, Launch
from tensorweld.backends.cuda.target import Ceilings, rounded
from tensorweld.backends.cuda.workshop import Workshop, alignment_of, evaluator
from tensorweld.errors import UnsupportedError
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Poly, Size, symbols_of
from tensorweld.kernel.faults import bad_index, describe_lookups
from tensorweld.kernel.stage import FusedStep
from tensorweld.plan.arena import plan_arena
from tensorweld.plan.sizes import evaluator_of

_BAY_ALIGNMENT = 256


class Launches:
    """Steps at one set of the steady sizes, and at a range of those that move.

    `border` are the tensors whose buffers each call brings.
    """

    def __init__(
        self,
        workshop: Workshop,
        steps: Sequence[FusedStep],
        border: Sequence[Tensor],
        sizes: Mapping[str, int],
    ) -> None:
        self._device, self._lock = workshop.device, threading.Lock()
        value_of, moves = evaluator(sizes), workshop.moving.moves
        bounds = Ceilings(value_of)
        by_step = zip(steps, workshop.launches(steps, bounds), strict=True)
        launches = [(step, x, alignment_of(x, value_of)) for step, own in by_step for x in own]
        if writer := workshop.moving.writer(x for _, x, _ in launches):
            launches.insert(0, (steps[0], writer, (False,) * len(writer.operands)))

        slots: dict[object, int] = {x: slot for slot, x in enumerate(border)}
        self._readers: dict[int, list[int]] = defaultdict(list)
        jobs, checked = [], 0
        for number, (step, launch, aligned) in enumerate(launches):
            keys = _keys(step, launch, workshop.fused.owners)
            *own, programs = used = [slots.setdefault(key, len(slots)) for key in keys]
            jobs.append(Job(launch.function, aligned, tuple(own), programs))
            for slot in used:
                self._readers[slot].append(number)
            if any(isinstance(x, Fault) for x in launch.operands):
                checked = number + 1

        self._frame = (ctypes.c_int64 * len(slots))()
        self._faults = [key for key in slots if isinstance(key, tuple)]
        self._fault_words = self._device.shared_words(len(self._faults))
        uses: list[list[Tensor]] = [[] for _ in launches]
        for key, slot in list(slots.items())[len(border) :]:
            if isinstance(key, tuple):
                self._frame[slot] = self._fault_words[self._faults.index(key)].data_ptr()
            elif not isinstance(key, Tensor):
                self._frame[slot] = value_of(key)  # type: ignore[arg-type]
            elif key.value is not None:
                self._frame[slot] = workshop.constant(key).data_ptr()
            else:
                for number in self._readers[slot]:
                    uses[number].append(key)
        arena = plan_arena(uses, value_of)
        room = (max(bounds(x) if moves(x) else value_of(x) for x in bay) for bay in arena.bays)
        offsets = list(itertools.accumulate((n + -n % _BAY_ALIGNMENT for n in room), initial=0))
        self._bays = {slots[x]: offsets[bay] for x, bay in arena.bay_of.items()}
        self._arena_bytes, self._arena_address = max(offsets[-1], 1), 0

        moving = [key for key in slots if isinstance(key, Poly) and moves(key)]
        limits: dict[Size, int] = {x: n for x, n in bounds.answers.items() if moves(x)}
        self._symbols, self._limits = symbols_of(*moving, *limits), list(limits.values())
        self._limited, self._moved = (
            evaluator_of(list(x), self._symbols) for x in (limits, moving)
        )
        self._given_slots = [*range(len(border)), *map(slots.__getitem__, moving)]
        self._given = [self._frame[slot] for slot in self._given_slots]
        self._send = self._device.sender(jobs, self._frame, awaited=checked)

    def serves(self, sizes: Mapping[str, int]) -> bool:
        """For a call whose steady sizes are those that it was made for."""
        found = self._limited(*map(sizes.__getitem__, self._symbols))
        return list(map(rounded, found)) == self._limits

    def run(self, buffers: Sequence[Buffer], sizes: Mapping[str, int]) -> None:
        if self._faults and self._device.is_recording():
            raise UnsupportedError(
                "This call waits for a check of its indices, so it cannot be recorded in a CUDA "
                "graph. It replays its own from the second call on."
            )
        given = [buffer.data_ptr() for buffer in buffers]
        given += self._moved(*map(sizes.__getitem__, self._symbols))
        arena = self._device.arena(self._arena_bytes) if self._bays else None
        with self._lock:
            self._send({*self._point_at(given, 0 if arena is None else arena.data_ptr())})
            if self._faults:
                self._raise_any_fault(sizes)

    def _raise_any_fault(self, sizes: Mapping[str, int]) -> None:
        for (step, extent), index in zip(self._faults, self._fault_words.tolist(), strict=True):
            if index:
                self._fault_words.zero_()
                value_of = evaluator(sizes)
                raise bad_index(describe_lookups(step.nodes), value_of, index, value_of(extent))

    def _point_at(self, given: list[int], arena: int) -> Iterator[int]:
        """Write new addresses and sizes into the frame, and give the launches that read them."""
        if given != self._given:
            for slot, new, old in zip(self._given_slots, given, self._given, strict=True):
                if new != old:
                    self._frame[slot] = new
                    yield from self._readers[slot]
        if arena != self._arena_address:
            for slot, offset in self._bays.items():
                self._frame[slot] = arena + offset
                yield from self._readers[slot]
        self._given, self._arena_address = given, arena


def _keys(step: FusedStep, launch: Launch, owners: Mapping[Tensor, Tensor]) -> Iterator[object]:
    """What names the slot of each operand, and then that of the number of programs."""
    for x in launch.operands:
        yield (step, x.extent) if isinstance(x, Fault) else owners.get(x, x)  # type: ignore[arg-type]
    yield launch.programs
