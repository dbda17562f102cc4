"""Runs a layout: stretches on the device, with host steps and control flow between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import bind_sizes, enforce_known, run_node
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import evaluate_shape
from tensorweld.limits import within_memory
from tensorweld.ops import control
from tensorweld.plan.backend import BATCH, Backend, Entry, Routine, Sizes, Stretch, declining
from tensorweld.plan.layout import HostWork, Layout
from tensorweld.plan.sizes import BoundSizes, SizeBinder

Watcher: TypeAlias = Callable[[Callable[[], None], dict[int, Any], Sizes], object]
"""Is given each part's action to call, the values by number, and the sizes."""

_Placing: TypeAlias = Callable[[Any, DType], Any]

SHAPES_KEPT = 64
_FIRST_BATCH_BYTES = 1 << 17


class Plan:
    """Any number of threads may run it at once."""

    def __init__(
        self, layout: Layout, backend: Backend, routine: Callable[[Stretch], Routine]
    ) -> None:
        self.layout, self._backend = layout, backend
        self._runners = [
            routine(x.work) if isinstance(x.work, Stretch) else _host(x.work, backend, routine)
            for x in layout.parts
        ]
        self._inputs = [Tensor(type, name=name) for name, type in layout.inputs]
        self._bind = lru_cache(SHAPES_KEPT)(SizeBinder(self._inputs, layout.checks))
        whole = tuple(range(len(layout.inputs))), tuple(number for number, _ in layout.outputs)
        is_one_stretch = [(x.taken, x.made) for x in layout.parts] == [whole]
        self.sole_routine = next(
            (x for x in self._runners if is_one_stretch and isinstance(x, Routine)), None
        )

    def bind(self, arrays: Sequence[Any], outer: Sizes | None = None) -> BoundSizes:
        """`outer` are the symbols of an enclosing graph."""
        return self._bind(tuple([x.shape for x in arrays]), tuple(outer.items()) if outer else ())

    def entry(self, sizes: BoundSizes) -> Entry:
        return self.sole_routine.entry(sizes.values) if self.sole_routine else declining

    def run(
        self, arrays: Sequence[Any], bound: BoundSizes, watcher: Watcher | None = None
    ) -> list[Any]:
        """Fresh outputs, which stay on the device."""
        if not self.layout.overwrites:
            return self._run(arrays, bound, watcher)
        buffers = list(arrays)
        for n in self.layout.overwrites:
            buffers[n] = self._backend.writable(arrays[n], self._inputs[n].dtype)
        outputs = self._run(buffers, bound, watcher)
        for n in self.layout.overwrites:
            if buffers[n] is not arrays[n]:
                self._backend.copy_into(arrays[n], buffers[n], self._inputs[n].dtype)
        return outputs

    def with_copies(self, arrays: Sequence[Any]) -> list[Any]:
        """Inputs on which it can be run without changing the caller's."""
        dtypes = _as_held((x.dtype for x in self._inputs), self.layout.pairing.inputs)
        pairs = enumerate(zip(arrays, dtypes, strict=True))
        writable, overwrites = self._backend.writable, self.layout.overwrites
        return [writable(a, dtype, copy=True) if n in overwrites else a for n, (a, dtype) in pairs]

    def _run(self, arrays: Sequence[Any], bound: BoundSizes, watcher: Watcher | None) -> list[Any]:
        if self.sole_routine and not watcher:
            return self.sole_routine.run(arrays, bound.values)
        values, sizes, checks = dict(enumerate(arrays)), dict(bound.values), bound.waiting

        def perform(runner: Routine | _Host, taken: Sequence[int], made: Sequence[int]) -> None:
            values.update(zip(made, runner.run([values[n] for n in taken], sizes), strict=True))

        for runner, (_, taken, made, spent) in zip(self._runners, self.layout.parts, strict=True):
            if watcher:
                watcher(partial(perform, runner, taken, made), values, sizes)
            else:
                perform(runner, taken, made)
            if checks and isinstance(runner, _Host):
                checks = enforce_known(checks, sizes)
            for number in spent:
                del values[number]
        return [values[number] for number, _ in self.layout.outputs]

    def outputs_on_host(self, outputs: Sequence[Any]) -> list[Array]:
        dtypes = _as_held((x.dtype for _, x in self.layout.outputs), self.layout.pairing.outputs)
        return [self._backend.on_host(x, dtype) for x, dtype in zip(outputs, dtypes, strict=True)]


def _as_held(dtypes: Iterable[DType], paired: Sequence[int]) -> list[DType]:
    return [dtype.complex if n in paired else dtype for n, dtype in enumerate(dtypes)]


class _PairedPlan(Plan):
    """Its kernels see each complex array as pairs of reals, in the same memory."""

    def _as_pairs(self, arrays: Sequence[Any]) -> list[Any]:
        paired, as_pairs = self.layout.pairing.inputs, self._backend.as_pairs
        return [as_pairs(x) if n in paired else x for n, x in enumerate(arrays)]

    def _as_complex(self, outputs: Sequence[Any]) -> list[Any]:
        paired, as_complex = self.layout.pairing.outputs, self._backend.as_complex
        return [as_complex(x) if n in paired else x for n, x in enumerate(outputs)]

    def bind(self, arrays: Sequence[Any], outer: Sizes | None = None) -> BoundSizes:
        return super().bind(self._as_pairs(arrays), outer)

    def entry(self, sizes: BoundSizes) -> Entry:
        inner, count, paired = super().entry(sizes), len(self._inputs), self.layout.pairing.inputs

        def enter(*arrays: Any) -> list[Any] | None:
            if len(arrays) != count:
                return None
            for n in paired:
                if type(arrays[n]) is not np.ndarray or arrays[n].dtype.kind != "c":
                    return None
            outputs = inner(*self._as_pairs(arrays))
            return outputs and self._as_complex(outputs)

        return declining if inner is declining else enter

    def run(
        self, arrays: Sequence[Any], bound: BoundSizes, watcher: Watcher | None = None
    ) -> list[Any]:
        return self._as_complex(super().run(self._as_pairs(arrays), bound, watcher))


def plan_of(layout: Layout, backend: Backend, routine: Callable[[Stretch], Routine]) -> Plan:
    return (_PairedPlan if any(layout.pairing) else Plan)(layout, backend, routine)


class _Host:
    """A step that NumPy runs."""

    def __init__(self, work: HostWork, backend: Backend) -> None:
        self._work, self._node, self._backend = work, work.node, backend

    def _operands(
        self, arrays: Sequence[Any], constants: Iterable[Any], sizes: Sizes, place: _Placing
    ) -> list[Any]:
        taken = iter(arrays)
        return [
            _shaped(place(next(taken), x.dtype), x.type, sizes) if known is None else known
            for x, known in zip(self._node.inputs, constants, strict=True)
        ]

    def run(self, arrays: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        """Adds the sizes that it defines to `sizes`."""
        operands = self._operands(arrays, self._work.constants, sizes, self._backend.on_host)
        with within_memory():
            return run_node(self._node, operands, sizes)


class _Control(_Host):
    """A loop or a branch. Only its count and its conditions come to the host."""

    def __init__(
        self, work: HostWork, backend: Backend, routine: Callable[[Stretch], Routine]
    ) -> None:
        super().__init__(work, backend)
        self._bodies = [(Plan(x.layout, backend, routine), x.results) for x in work.bodies]
        self._trips = routine(work.trips) if work.trips else None
        self._constants = [
            None if known is None else backend.on_device(known, x.dtype)
            for x, known in zip(work.node.inputs, work.constants, strict=True)
        ]

    def run(self, arrays: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        node, homes, backend = self._node, self._work.homes, self._backend
        operands = self._operands(arrays, self._constants, sizes, backend.on_device)
        with within_memory():
            if node.op is not control.loop:
                results = self._body(0 if operands[0] else 1, (), sizes)(*operands[1:])
            elif not (results := self._in_batches(operands, sizes)):
                results = self._in_trips(operands, sizes)
        bind_sizes(node.outputs, [tuple(result.shape) for result in results], sizes)
        for result, operand in homes.items():
            backend.copy_into(operands[operand], results[result], node.outputs[result].dtype)
        made = zip(
            (x for n, x in enumerate(results) if n not in homes), self._work.made, strict=True
        )
        return [_shaped(backend.writable(x, type.dtype), type, sizes) for x, type in made]

    def _in_trips(self, operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        (count, going, *others), node, backend = operands, self._node, self._backend
        carried = node.attrs["carried"]
        pairs = zip(others[:carried], node.outputs, strict=False)
        state = [backend.writable(first, x.dtype, copy=True) for first, x in pairs]
        step, stacked = self._body(0, others[carried:], sizes), node.outputs[carried:]
        state, stacks = control.run_trips(int(count), going, state, step, len(stacked))
        for rows, x, shape in zip(stacks, stacked, node.attrs["shapes"][carried:], strict=True):
            if rows:
                state.append(backend.stack(rows, x.dtype))
            else:
                state.append(backend.zeros(evaluate_shape(control.no_rows(shape), sizes), x.dtype))
        return state

    def _in_batches(self, operands: Sequence[Array], outer: Sizes) -> list[Array]:
        """Nothing unless the device can, there is a trip, and the state keeps its shapes."""
        (count, going, *others), carried = operands, self._node.attrs["carried"]
        if not (self._trips and self._work.trips and going and count > 0):
            return []
        [(body, _)], types = self._bodies, self._work.trips.made
        sizes = {**body.bind([count, *others], outer).values, BATCH: 1}
        shapes = [evaluate_shape(type.shape, sizes) for type in types]
        if shapes[:carried] != [x.shape for x in others[:carried]]:
            return []
        rows = zip(shapes[carried:], types[carried:], strict=True)
        row_bytes = sum(math.prod(shape) * type.dtype.itemsize for shape, type in rows)
        # A loop may stop long before its count, so the room for its rows grows as it goes.
        room = -(-_FIRST_BATCH_BYTES // row_bytes) if row_bytes else int(count)
        number, going, batches = np.zeros((), np.int64), np.ones((), bool), list[list[Array]]()
        while going and (start := int(number)) < count:
            end = min(start + max(room, start), int(count))
            sizes[BATCH] = end - start if row_bytes else 0
            made = self._trips.run([np.array(end), going, number, *others], sizes)
            others[:carried] = made[:carried]
            batches.append([stack[: int(number) - start] for stack in made[carried:]])
        stacks = map(np.concatenate, zip(*batches, strict=True))
        return others[:carried] + [x.reshape(int(number), *x.shape[1:]) for x in stacks]

    def _body(self, number: int, captured: Sequence[Any], outer: Sizes) -> Callable[..., list[Any]]:
        """A loop's later trips are entered directly, for as long as their shapes last."""
        (body, results), entry = self._bodies[number], declining

        def run(*given: Any) -> list[Any]:
            nonlocal entry
            arrays = [*given, *captured]
            if (made := entry(*arrays)) is None:
                entry = body.entry(sizes := body.bind(arrays, outer))  # type: ignore[assignment]
                made = body.run(arrays, sizes)
            values = [*arrays, *made]
            return [np.array(True) if n is None else values[n] for n in results]

        return run


def _host(work: HostWork, backend: Backend, routine: Callable[[Stretch], Routine]) -> _Host:
    return _Control(work, backend, routine) if work.bodies else _Host(work, backend)


def _shaped(array: Array, type: TensorType, sizes: Sizes) -> Array:
    """A buffer may have held a value of another shape."""
    shape = evaluate_shape(type.shape, sizes)
    return array if array.shape == shape else array.reshape(shape)
