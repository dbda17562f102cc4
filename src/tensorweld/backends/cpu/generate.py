"""From fused steps to native functions, and the frame through which they find their operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tensorweld.backends.cpu.convention import FRAME_HEAD, NativeKernel, NativeStretch
from tensorweld.backends.cpu.elements.storage import Operand, Sweep, Traits
from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.halos import Scheduled, bands_of, schedule_chain
from tensorweld.backends.cpu.loop_ir.code import Function
from tensorweld.backends.cpu.products.constants import (
    Dense,
    Panels,
    Recipe,
    fits_16_bits,
    is_finite,
    panels_of_codes,
)
from tensorweld.backends.cpu.schedule import schedule
from tensorweld.backends.cpu.target import Target
from tensorweld.fusion.hidden import with_stops
from tensorweld.fusion.normalising import with_cheap_softmax
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Coded, Contract, Load
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, evaluate
from tensorweld.kernel.faults import describe_lookups
from tensorweld.kernel.nest import NestStep
from tensorweld.kernel.signature import signature
from tensorweld.kernel.stage import FusedStep, Kernel
from tensorweld.kernel.traverse import loads_in
from tensorweld.kernel.zeros import is_often_zero
from tensorweld.plan.arena import plan_arena

_Slot: TypeAlias = Tensor | Recipe | Size
_Faults: TypeAlias = tuple[tuple[Size, str], ...]

_NOMINAL_SIZES: dict[str, int] = defaultdict(lambda: 61)
"""For comparing buffers by size."""


class Generator:
    """Kernels of one structure are scheduled once."""

    def __init__(self, target: Target, exact: bool, add: Callable[[list[Function]], None]) -> None:
        """`add` is given the functions of each step of a stretch, as soon as they are made."""
        self._target, self._exact, self._add = target, exact, add
        self._scheduled: dict[Hashable, tuple[list[Sweep], Grid, list[Tensor]]] = {}
        self._tied: dict[Tensor, Panels] = {}
        self.recipes: dict[Recipe, int] = {}

    def kernel(self, kernel: Kernel, fused: Partition) -> Scheduled:
        layouts, owners = fused.layouts, fused.owners
        is_linked = any(kernel is x.kernel for chain in fused.chains for x in chain.links)
        kernel = with_stops(with_cheap_softmax(kernel, layouts.typical, self._exact))
        structure, tensors = signature(kernel, layouts)
        tied = {x: self._tied[x] for x in tensors if x in self._tied}
        traits = _traits_of(kernel)._replace(tied=tied, banded=kernel.stored * is_linked)
        key = structure, tuple(x in group for group in traits for x in tensors)
        if key not in self._scheduled:
            self._scheduled[key] = (*schedule(kernel, layouts, self._target, traits), tensors)
        sweeps, grid, first_tensors = self._scheduled[key]
        own = dict(zip(first_tensors, tensors, strict=True))

        def slot(x: Operand) -> _Slot:
            if isinstance(x, Panels):
                return x._replace(source=own[x.source])
            if isinstance(x, Size):
                return x
            assert isinstance(x, Tensor)
            x = own[x]
            return owners.get(x, x) if x.value is None else Dense(x, layouts.order(x))

        return [(x.function, list(map(slot, x.operands))) for x in sweeps], grid

    def step(self, step: FusedStep, fused: Partition) -> tuple[list[Scheduled], _Faults]:
        if not isinstance(step, NestStep):
            return [self.kernel(x, fused) for x in step.kernels], describe_lookups(step.nodes)
        from tensorweld.backends.cpu.nests.control import schedule_nest

        def slot(x: Operand) -> _Slot:
            if isinstance(x, Size):
                return x
            assert isinstance(x, Tensor)
            x = step.buffers.get(x, x)
            return fused.owners.get(x, x) if x.value is None else Dense(x, tuple(range(x.rank)))

        sweep, grid, faults = schedule_nest(step.nest, self._target)
        calls = [(sweep.function, list(map(slot, sweep.operands)))]
        return [(calls, grid)], faults

    def _chains(
        self,
        steps: Sequence[FusedStep],
        border: Sequence[Tensor],
        fused: Partition,
        by_step: list[list[Scheduled]],
        uses: list[list[_Slot]],
    ) -> dict[tuple[int, int], Scheduled]:
        """By the place of its first kernel. Notes each in its kernels' grids and in their uses."""
        places = {x: (n, at) for n, step in enumerate(steps) for at, x in enumerate(step.kernels)}
        chains = {}
        for chain in fused.chains:
            own = [places[x.kernel] for x in chain.links if x.kernel in places]
            if len(own) < len(chain.links) or not set(chain.passed).isdisjoint(border):
                continue
            members = [by_step[n][at] for n, at in own]
            chains[own[0]] = schedule_chain(chain, members, fused.model.typical, self._target)
            [(function, used)], _ = chains[own[0]]
            self._add([function])
            for (n, at), (calls, grid) in zip(own, members, strict=True):
                by_step[n][at] = calls, grid._replace(bands=(bands_of(chain),))
                uses[n] += [x for x in used if x not in chain.passed]  # All are in use throughout.
        return chains

    def stretch(
        self, steps: Sequence[FusedStep], border: Sequence[Tensor], fused: Partition
    ) -> NativeStretch:
        for body in (stage.body for step in steps for stage in step.stages):
            if isinstance(body, Contract) and (coded := body.coded) and _is_in_words(coded):
                self._tied[coded.codes] = panels_of_codes(coded, self._target)
        scheduled = []
        for fused_step in steps:
            scheduled.append(made := self.step(fused_step, fused))
            self._add([function for calls, _ in made[0] for function, _ in calls])
        by_step = [kernels for kernels, _ in scheduled]
        uses = [[x for calls, _ in step for _, xs in calls for x in xs] for step in by_step]
        ahead = self._chains(steps, border, fused, by_step, uses)
        operands = dict.fromkeys(x for used in uses for x in used)
        recipes = [x for x in operands if isinstance(x, Recipe)]
        sizes = [x for x in operands if isinstance(x, Size)]
        named: list[_Slot] = [*border, *recipes, *sizes]
        slots = {x: slot for slot, x in enumerate(named, FRAME_HEAD)}
        buffers = [[x for x in used if isinstance(x, Tensor) and x not in slots] for used in uses]
        arena = plan_arena(buffers, lambda size: evaluate(size, _NOMINAL_SIZES))
        places = arena.places(FRAME_HEAD + len(named))
        slots |= {x: places[bay, x.nbytes] for x, bay in arena.bay_of.items()}

        grids: dict[Grid, int] = {}
        kernels = []
        for number, step in enumerate(by_step):
            for at, own in enumerate(step):
                for calls, grid in filter(None, [ahead.get((number, at)), own]):
                    sweeps = tuple((f.name, tuple(slots[x] for x in xs)) for f, xs in calls)
                    kernels.append(NativeKernel(number, grids.setdefault(grid, len(grids)), sweeps))
        return NativeStretch(
            tuple(self.recipes.setdefault(x, len(self.recipes)) for x in recipes),
            tuple(sizes),
            arena.bays,
            tuple(grids),
            tuple(kernels),
            tuple(faults for _, faults in scheduled),
        )


def _is_in_words(coded: Coded) -> bool:
    """Do panels hold every byte of the codes unchanged?"""
    bits = coded.shape[0] * coded.bits
    return coded.axis == 1 and bits % 32 == 0 and coded.codes.shape[1] == bits // 8


def _traits_of(kernel: Kernel) -> Traits:
    narrow: set[Tensor] = set()
    sparse: set[Tensor] = set()
    for stage in kernel.stages:
        if not isinstance(body := stage.body, Contract):
            continue
        if body.coded:
            narrow.update(x for x in [body.coded.scales] if fits_16_bits(x, fewest=1))
            continue
        weights = [body.right.tensor] if isinstance(body.right, Load) else []
        narrow.update(filter(fits_16_bits, weights))
        lefts = [load.tensor for load in loads_in(body.left)]
        has_zeros = body.left.dtype.widened is DType.FLOAT32 and any(map(is_often_zero, lefts))
        if (
            has_zeros
            and not body.needed
            and all(x.value is None or is_finite(x.value) for x in weights)
        ):
            sparse.add(stage.tensor)
    return Traits(narrow, sparse)
