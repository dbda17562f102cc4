"""A stretch of native steps, linked and ready to be called at any sizes."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from tensorweld.backends.cpu.grid import Grid
from tensorweld.backends.cpu.loop_ir.llvm import Library
from tensorweld.backends.cpu.program import FAULT, FRAME_HEAD
from tensorweld.backends.cpu.runtime import executor, guards, memory, system, tasks
from tensorweld.backends.cpu.runtime.words import address_of
from tensorweld.errors import InputError
from tensorweld.ir.dtype import Array
from tensorweld.ir.size import Size, evaluate, evaluate_shape, symbols_of
from tensorweld.kernel.faults import bad_index
from tensorweld.limits import check_call_memory
from tensorweld.plan.layout import Stretch

Entry: TypeAlias = Callable[..., list[Array] | None]
"""Runs on exactly the arrays that it expects (dtypes, shapes, C order), or else gives None."""

_BINDINGS_KEPT = 64
_STAGGER = 5 * executor.ALIGNMENT
"""Between bays, so that buffers of round sizes do not fall on the same sets of the cache."""
_BYTE = np.dtype(np.uint8)


class Binding(NamedTuple):
    """A routine at particular sizes."""

    entry: Entry
    table: Array
    made_shapes: list[tuple[int, ...]]
    bay_bytes: list[int]
    raise_fault: Callable[[bytes], NoReturn]


class _Launches(NamedTuple):
    address: int
    scratch_bytes: int
    records: Array


class Routine:
    def __init__(self, stretch: Stretch, library: Library, threads: int) -> None:
        self.stretch = stretch
        self.guarded = guards.GUARDING.get()
        binder = _Binder(stretch, library, threads, self.guarded)
        self._constants, self._symbols = binder.constants, binder.symbols
        self._bind = lru_cache(_BINDINGS_KEPT)(binder.bind)

    def bind(self, sizes: Mapping[str, int]) -> Binding:
        try:
            return self._bind(*[sizes[name] for name in self._symbols])
        except OverflowError:
            raise InputError(
                f"With the sizes {dict(sizes)}, an offset overflows 64 bits."
            ) from None

    def run(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        if self.guarded:
            return self.run_stepwise(arrays, sizes, lambda: None, lambda buffers, sizes: None)
        entry = self.bind(sizes).entry
        made = entry(*arrays)
        if made is None:
            made = entry(*self._conforming(arrays))
        assert made is not None, "the arrays' shapes were checked"
        return made

    def _conforming(self, arrays: Sequence[Array]) -> Iterator[Array]:
        for array, (_, type) in zip(arrays, self.stretch.taken, strict=True):
            # The view is for dtypes that are equal without being the same object.
            yield np.asarray(array, type.dtype.numpy, order="C").view(type.dtype.numpy)

    def new_frame(
        self, arrays: Sequence[Array], sizes: Mapping[str, int]
    ) -> tuple[Array, list[Any]]:
        """A frame for Python to walk with, and what is in its slots, which must outlive it."""
        binding, stretch = self.bind(sizes), self.stretch
        allocate = guards.guarded_bytes if self.guarded else _aligned_bytes
        taken = list(self._conforming(arrays))
        taken = list(map(guards.guarded_copy, taken)) if self.guarded else taken
        made = [
            allocate(math.prod(shape) * type.dtype.itemsize).view(type.dtype.numpy).reshape(shape)
            for shape, (_, type) in zip(binding.made_shapes, stretch.made, strict=True)
        ]
        values = [evaluate(size, sizes) for size in stretch.sizes]
        bays = map(allocate, binding.bay_bytes)
        slots: list[Any] = [*[0] * FRAME_HEAD, *taken, *made, *self._constants, *values, *bays]
        return np.array(
            [x if isinstance(x, int) else address_of(x) for x in slots], np.int64
        ), slots

    def run_stepwise(
        self,
        arrays: Sequence[Array],
        sizes: Mapping[str, int],
        before_step: Callable[[], None],
        after_step: Callable[[Sequence[Any], Mapping[str, int]], None],
    ) -> list[Array]:
        """Come back to Python around each step. `after_step` gets what is in the frame's slots."""
        binding, stretch = self.bind(sizes), self.stretch
        frame, slots = self.new_frame(arrays, sizes)
        walk = partial(executor.executor().walk, address_of(binding.table), address_of(frame))
        counts = np.bincount([k.step for k in stretch.kernels], minlength=len(stretch.lookups))
        for ends in itertools.pairwise([0, *counts.cumsum().tolist()]):
            before_step()
            walk(*ends)
            if frame[FAULT]:
                binding.raise_fault(frame[:FRAME_HEAD].tobytes())
            after_step(slots, sizes)
        return slots[FRAME_HEAD + len(stretch.taken) :][: len(stretch.made)]


def _aligned_bytes(count: int) -> Array:
    allocate, arguments = memory.request((count + executor.ALIGNMENT,), _BYTE)
    block = allocate(*arguments)
    return block[-address_of(block) % executor.ALIGNMENT :][:count]


class _Binder:
    """Makes a call's table. Decoding brings new sizes at every call, so the work for that grows
    with the number of distinct sizes and grids, never with the number of steps."""

    def __init__(self, stretch: Stretch, library: Library, threads: int, guarded: bool) -> None:
        self._stretch, self._guarded = stretch, guarded
        self.constants = [guards.guarded_copy(x) if guarded else x for x in stretch.constants]
        assert all(x.flags.c_contiguous for x in self.constants)

        types = [type for _, type in (*stretch.taken, *stretch.made)]
        self._types = list(dict.fromkeys(types))
        type_numbers = list(map({type: n for n, type in enumerate(self._types)}.get, types))
        self._taken_types: list[Any] = type_numbers[: len(stretch.taken)]
        self._made_types: list[Any] = type_numbers[len(stretch.taken) :]
        self._grids = [_GridBinder(grid, threads) for grid in stretch.grids]
        sizes: list[Size] = [size for type in self._types for size in type.shape]
        sizes += [*stretch.sizes, *itertools.chain(*stretch.bays)]
        sizes += [size for step in stretch.lookups for size, _ in step]
        names = [*symbols_of(*sizes), *(name for grid in self._grids for name in grid.symbols)]
        self.symbols = list(dict.fromkeys(names))

        front = [0] * (FRAME_HEAD + len(types)) + list(map(address_of, self.constants))
        first_bay = len(front) + len(stretch.sizes)
        first_scratch = first_bay + len(stretch.bays)
        self._frame_words = first_scratch + (len(stretch.grids) if guarded else 1)
        kernels, *tables = self._kernel_tables(library, first_scratch)
        head = {
            executor.POOL: executor.executor().pool_address,
            executor.KERNELS: address_of(kernels),
            executor.KERNEL_COUNT: len(stretch.kernels),
            executor.GRID_COUNT: len(stretch.grids),
            executor.TAKEN_COUNT: len(stretch.taken),
            executor.MADE_COUNT: len(stretch.made),
            executor.FIRST_BAY: first_bay,
            executor.FRAME_WORDS: self._frame_words,
            executor.ARRAY_TYPE: id(np.ndarray),
            executor.NONE: id(None),
        }
        self._fixed = np.array([head[n] for n in range(executor.TABLE_HEAD)] + front, np.int64)
        self._addressed = library, kernels, tables, self.constants

    def _kernel_tables(self, library: Library, first_scratch: int) -> tuple[Array, ...]:
        kernels = self._stretch.kernels
        calls = [call for kernel in kernels for call in kernel.sweeps]
        slots = np.array([slot for _, operands in calls for slot in operands], np.int32)
        starts = itertools.accumulate((4 * len(x) for _, x in calls), initial=address_of(slots))
        words = [(library.address(name), at) for (name, _), at in zip(calls, starts, strict=False)]
        sweeps = np.array(words, np.int64)
        starts = itertools.accumulate(
            (16 * len(kernel.sweeps) for kernel in kernels), initial=address_of(sweeps)
        )
        records = [
            (kernel.grid, first_scratch + kernel.grid * self._guarded, at)
            for kernel, at in zip(kernels, starts, strict=False)
        ]
        return np.array(records, np.int64), sweeps, slots

    def bind(self, *values: int) -> Binding:
        stretch, sizes = self._stretch, dict(zip(self.symbols, values, strict=True))
        arrays = [(evaluate_shape(t.shape, sizes), t.dtype.numpy) for t in self._types]
        bay_bytes = [max(evaluate_shape(bay, sizes)) for bay in stretch.bays]
        nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in arrays]
        made_bytes = sum([nbytes[n] for n in self._made_types])
        check_call_memory(made_bytes + sum(bay_bytes), system.usable_memory())

        grids = [grid.launches(*[sizes[name] for name in grid.symbols]) for grid in self._grids]
        scratch = [grid.scratch_bytes for grid in grids]
        bay_bytes += scratch if self._guarded else [max(scratch, default=0)]
        *offsets, workspace = itertools.accumulate(
            map(_spaced, [self._frame_words * 8, *bay_bytes])
        )
        check_call_memory(made_bytes + workspace, system.usable_memory())

        words = [*evaluate_shape(stretch.sizes, sizes), *offsets, *[g.address for g in grids]]
        expected = [(id(dtype), len(shape), *shape) for shape, dtype in arrays]
        words += itertools.chain(*[expected[n] for n in self._taken_types])
        table = np.concatenate([self._fixed, np.array(words, np.int64)])

        by_type = [memory.request(*array) for array in arrays]
        requests = [by_type[n] for n in self._made_types]
        requests.append(memory.request((workspace,), _BYTE, brief=True))
        raise_fault = partial(_raise_fault, stretch, sizes)
        state = table, tuple(requests), raise_fault, grids, self._addressed
        entry = partial(executor.executor().enter, state)
        return Binding(
            entry, table, [arrays[n][0] for n in self._made_types], bay_bytes, raise_fault
        )


def _spaced(nbytes: int) -> int:
    return -(-nbytes // executor.ALIGNMENT) * executor.ALIGNMENT + _STAGGER


class _GridBinder:
    def __init__(self, grid: Grid, threads: int) -> None:
        self.symbols = symbols_of(*grid[:3], *itertools.chain(*grid.sweeps))
        self.launches = lru_cache(8)(partial(_launches, grid, threads, self.symbols))


def _launches(grid: Grid, threads: int, symbols: Sequence[str], *values: int) -> _Launches:
    launches = grid.launches(dict(zip(symbols, values, strict=True)), threads)
    scratch_bytes = max([launch.scratch_bytes for launch in launches], default=0)
    check_call_memory(scratch_bytes, system.usable_memory())
    if any(launch.threads > 1 for launch in launches):
        executor.executor().prepare_pool()
    records = tasks.launch_records(launches)
    return _Launches(address_of(records), scratch_bytes, records)


def _raise_fault(stretch: Stretch, sizes: Mapping[str, int], frame_head: bytes) -> NoReturn:
    kernel, index, extent = struct.unpack("3q", frame_head)
    lookups = stretch.lookups[stretch.kernels[kernel - 1].step]
    raise bad_index(lookups, lambda size: evaluate(size, sizes), index, extent)
