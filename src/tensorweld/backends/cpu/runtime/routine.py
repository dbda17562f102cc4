"""A stretch of native steps, linked and ready to be called at any sizes."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorweld.backends.cpu.convention import (
    FRAME_HEAD,
    THREAD_PITCH,
    Instruction,
    NativeKernel,
    NativeStretch,
)
from tensorweld.backends.cpu.grid import Grid, cut, sizes_of
from tensorweld.backends.cpu.loop_ir.llvm import Library
from tensorweld.backends.cpu.runtime import executor, memory, steering, tasks, workspace
from tensorweld.errors import InputError
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.size import Size, evaluate, evaluate_shape, symbols_of
from tensorweld.kernel.faults import bad_index, fault_in_nest
from tensorweld.limits import check_call_memory
from tensorweld.ops.host import negative_size
from tensorweld.pages import address_of, usable_memory
from tensorweld.plan.backend import Entry, Routine, Sizes, Stretch
from tensorweld.plan.plan import SHAPES_KEPT
from tensorweld.plan.sizes import evaluator_of

_BYTE = np.dtype(np.uint8)


class Binding(NamedTuple):
    """A routine at particular sizes."""

    entry: Entry
    table: Array
    made_shapes: list[tuple[int, ...]]
    bays: list[list[int]]
    scratch: list[workspace.Scratch]
    raise_fault: Callable[[bytes], NoReturn]


class _Launches(NamedTuple):
    address: int
    scratch: workspace.Scratch
    records: Array


class NativeRoutine(Routine):
    def __init__(
        self, stretch: Stretch, library: Library, constants: Sequence[Array], threads: int
    ) -> None:
        self._stretch = stretch
        self._constants = [constants[number] for number in stretch.code.constants]
        binder = _Binder(stretch, library, self._constants, threads)
        self._symbols, self._bind = binder.symbols, lru_cache(SHAPES_KEPT)(binder.bind)
        weakref.finalize(self, memory.release_idle)

    def bind(self, sizes: Sizes) -> Binding:
        try:
            return self._bind(*[sizes[name] for name in self._symbols])
        except OverflowError:
            raise InputError(
                f"With the sizes {dict(sizes)}, an offset overflows 64 bits."
            ) from None

    def entry(self, sizes: Sizes) -> Entry:
        return self.bind(sizes).entry

    def run(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        entry = self.bind(sizes).entry
        made = entry(*arrays)
        if made is None:
            made = entry(*self.conforming(arrays))
        assert made is not None, "the arrays' shapes were checked"
        return made

    def conforming(self, arrays: Sequence[Array]) -> Iterator[Array]:
        for array, type in zip(arrays, self._stretch.taken, strict=True):
            # The view is for dtypes that are equal without being the same object.
            yield np.asarray(array, type.dtype.numpy, order="C").view(type.dtype.numpy)

    def new_frame(
        self, taken: Sequence[Array], sizes: Sizes, allocate: Callable[[int], Array]
    ) -> executor.Frame:
        """For a caller that walks the kernels itself. Each buffer is allocated on its own."""
        binding, stretch = self.bind(sizes), self._stretch
        made = [
            allocate(math.prod(shape) * type.dtype.itemsize).view(type.dtype.numpy).reshape(shape)
            for shape, type in zip(binding.made_shapes, stretch.made, strict=True)
        ]
        bays = [allocate(max(size, 0)) for bay in binding.bays for size in bay]
        scratch = [allocate(x.shared_bytes + x.of_all_threads(0)) for x in binding.scratch]
        words = [*[0] * FRAME_HEAD, *map(address_of, [*taken, *made, *self._constants])]
        words += [*evaluate_shape(stretch.code.sizes, sizes), *map(address_of, bays)]
        words += [
            address_of(a) + x.shared_bytes for a, x in zip(scratch, binding.scratch, strict=True)
        ]
        frame = np.array(words, np.int64)
        return executor.Frame(
            binding.table, frame, taken, made, bays + scratch, binding.raise_fault
        )


class _Binder:
    """Makes a call's table. Decoding brings new sizes at every call, so the work for that grows
    with the number of distinct sizes and grids, never with the number of steps."""

    def __init__(
        self, stretch: Stretch, library: Library, constants: Sequence[Array], threads: int
    ) -> None:
        self._code: NativeStretch = stretch.code
        code, types = self._code, [*stretch.taken, *stretch.made]
        assert all(x.flags.c_contiguous for x in constants)

        self._types = list(dict.fromkeys(types))
        type_numbers = list(map({type: n for n, type in enumerate(self._types)}.get, types))
        self._made_types: list[Any] = type_numbers[len(stretch.taken) :]
        # What the table expects of each type is written once, and then picked for each array.
        ends = list(itertools.accumulate((2 + len(x.shape) for x in self._types), initial=0))
        taken: list[Any] = type_numbers[: len(stretch.taken)]
        self._expected = np.array([at for n in taken for at in range(*ends[n : n + 2])], np.intp)
        self._grids = [_GridBinder(grid, threads) for grid in code.grids]
        sizes: list[Size] = [size for type in self._types for size in type.shape]
        sizes += [*code.sizes, *itertools.chain(*code.bays)]
        sizes += [size for step in code.lookups for size, _ in step]
        names = [*symbols_of(*sizes), *(name for grid in self._grids for name in grid.symbols)]
        instructions = [x for x in code.kernels if isinstance(x, Instruction)]
        checks = [x.failure for x in instructions if isinstance(x.failure, Check)]
        names += [name for check in checks for name in check.symbols]
        self.symbols = [name for name in dict.fromkeys(names) if name not in dict(code.measured)]
        self._dtypes = [type.dtype.numpy for type in self._types]
        shapes = [type.shape for type in self._types]
        self._evaluate = evaluator_of((shapes, code.bays, code.sizes), self.symbols)

        front = [0] * (FRAME_HEAD + len(types)) + list(map(address_of, constants))
        first_bay = len(front) + len(code.sizes)
        first_scratch = first_bay + sum(map(len, code.bays))
        self._frame_words = first_scratch + len(code.grids)
        kernels, *tables = self._kernel_tables(library, first_scratch)
        head = {
            executor.POOL: executor.executor().pool_address,
            executor.STEER: steering.address() if instructions else 0,
            executor.KERNELS: address_of(kernels),
            executor.KERNEL_COUNT: len(code.kernels),
            executor.GRID_COUNT: len(code.grids),
            executor.TAKEN_COUNT: len(stretch.taken),
            executor.MADE_COUNT: len(stretch.made),
            executor.FIRST_BAY: first_bay,
            executor.FRAME_WORDS: self._frame_words,
            executor.ARRAY_TYPE: id(np.ndarray),
            executor.NONE: id(None),
        }
        self._fixed = np.array([head[n] for n in range(executor.TABLE_HEAD)] + front, np.int64)
        self._addressed = library, kernels, tables, constants

    def _kernel_tables(self, library: Library, first_scratch: int) -> tuple[Array, ...]:
        entries = self._code.kernels
        calls = [call for x in entries if isinstance(x, NativeKernel) for call in x.sweeps]
        slots = np.array([slot for _, operands in calls for slot in operands], np.int32)
        starts = itertools.accumulate((4 * len(x) for _, x in calls), initial=address_of(slots))
        words = [(library.address(name), at) for (name, _), at in zip(calls, starts, strict=False)]
        sweeps = np.array(words, np.int64)
        records, at = [], address_of(sweeps)
        for x in entries:
            if isinstance(x, Instruction):
                records.append(steering.record_of(x))
            else:
                records.append((x.grid, first_scratch + x.grid, at))
                at += 16 * len(x.sweeps)
        return np.array(records, np.int64), sweeps, slots

    def bind(self, *values: int) -> Binding:
        code, sizes = self._code, dict(zip(self.symbols, values, strict=True))
        shapes, bays, words = self._evaluate(*values)
        # Sizes can be negative in a body whose checks would fail, which is no fault until it runs.
        shapes = [shape if min(shape, default=0) >= 0 else [0] * len(shape) for shape in shapes]
        made = [(tuple(shapes[n]), self._dtypes[n]) for n in self._made_types]
        made_bytes = sum([math.prod(shape) * dtype.itemsize for shape, dtype in made])
        check_call_memory(made_bytes + sum([max(0, *bay) for bay in bays]), usable_memory())

        grids = [grid.launches(*[sizes[name] for name in grid.symbols]) for grid in self._grids]
        scratch = [grid.scratch for grid in grids]
        space = workspace.lay_out(self._frame_words * 8, bays, scratch)
        check_call_memory(made_bytes + space.nbytes, usable_memory())

        words += [*space.places, *[space.scratch] * len(grids), *[grid.address for grid in grids]]
        pairs = zip(self._dtypes, shapes, strict=True)
        expected = [word for dtype, shape in pairs for word in (id(dtype), len(shape), *shape)]
        picked = np.array(expected, np.int64)[self._expected]
        table = np.concatenate([self._fixed, np.array(words, np.int64), picked])
        table[executor.TABLE_HEAD + THREAD_PITCH] = space.pitch

        by_type = {array: memory.request(*array) for array in set(made)}
        requests = [by_type[array] for array in made]
        requests.append(memory.request((space.nbytes,), _BYTE, brief=True))
        raise_fault = partial(_raise_fault, code, sizes)
        state = table, tuple(requests), raise_fault, grids, self._addressed
        made_shapes = [shape for shape, _ in made]
        entry = partial(executor.executor().enter, state)
        return Binding(entry, table, made_shapes, bays, scratch, raise_fault)


class _GridBinder:
    def __init__(self, grid: Grid, threads: int) -> None:
        self.symbols = symbols_of(*sizes_of(grid))
        self.launches = lru_cache(8)(partial(_launches, evaluator_of(grid, self.symbols), threads))


def _launches(grid_at: Callable[..., Any], threads: int, *values: int) -> _Launches:
    grid = grid_at(*values)
    launches = cut(grid, threads) if min(sizes_of(grid)) >= 0 else []
    scratch = workspace.Scratch.of(launches)
    check_call_memory(scratch.shared_bytes + scratch.of_all_threads(0), usable_memory())
    if scratch.threads > 1:
        executor.executor().prepare_pool()
    records = tasks.launch_records(launches)
    return _Launches(address_of(records), scratch, records)


def _raise_fault(code: NativeStretch, given: Sizes, frame: bytes) -> NoReturn:
    words = np.frombuffer(frame, np.int64).tolist()
    position, index, extent, site = words[:4]
    sizes = {**given, **{name: words[slot] for name, slot in code.measured}}
    if isinstance(entry := code.kernels[position - 1], Instruction):
        if isinstance(entry.failure, str):
            raise negative_size(entry.failure, sizes[entry.failure])
        assert entry.failure
        raise entry.failure.mismatch(sizes)
    lookups = code.lookups[entry.step]
    if site:
        kind, words = lookups[site - 1]
        raise fault_in_nest(kind, words, index, extent)
    raise bad_index(lookups, lambda size: evaluate(size, sizes), index, extent)
