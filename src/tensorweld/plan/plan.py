"""Runs a layout: stretches on the device, with host steps and control flow between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import bind_sizes, enforce_known, run_node
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import evaluate_shape
from tensorweld.limits import within_memory
from tensorweld.plan.backend import BATCH, Backend, Entry, Routine, Sizes, Stretch, declining
from tensorweld.plan.layout import HostWork, Layout
from tensorweld.plan.sizes import BoundSizes, SizeBinder

Watcher: TypeAlias = Callable[[Callable[[], None], dict[int, Any], Sizes], object]
"""Is given each part's action to call, the values by number, and the sizes."""

SHAPES_KEPT = 64
_FIRST_BATCH_BYTES = 1 << 17


class Plan:
    """Any number of threads may run it at once."""

    def __init__(
        self, layout: Layout, backend: Backend, routine: Callable[[Stretch], Routine]
    ) -> None:
        self.layout, self._backend = layout, backend
        self._runners = [
            routine(x.work) if isinstance(x.work, Stretch) else _Host(x.work, backend, routine)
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
    def __init__(
        self, work: HostWork, backend: Backend, routine: Callable[[Stretch], Routine]
    ) -> None:
        self._work, self._node, self._backend = work, work.node, backend
        self._bodies = {x.graph: (Plan(x.layout, backend, routine), x.results) for x in work.bodies}
        self._trips = routine(work.trips) if work.trips else None

    def run(self, arrays: Sequence[Any], sizes: dict[str, int]) -> list[Array]:
        """Adds the sizes that it defines to `sizes`."""
        node, homes, taken = self._node, self._work.homes, iter(arrays)
        operands = [
            _shaped(self._backend.on_host(next(taken), x.dtype), x.type, sizes)
            if known is None
            else known
            for x, known in zip(node.inputs, self._work.constants, strict=True)
        ]
        with within_memory():
            if self._trips and (results := self._in_batches(self._trips, operands, sizes)):
                bind_sizes(node.outputs, [result.shape for result in results], sizes)
            else:
                results = run_node(node, operands, sizes, partial(self._run_body, {}))
        if not self._bodies:
            return results
        for result, operand in homes.items():
            self._backend.copy_into(operands[operand], results[result], node.outputs[result].dtype)
        made = (np.asarray(x, order="C") for n, x in enumerate(results) if n not in homes)
        return [_shaped(x, type, sizes) for x, type in zip(made, self._work.made, strict=True)]

    def _in_batches(
        self, trips: Routine, operands: Sequence[Array], outer: Sizes
    ) -> list[Array] | None:
        """None unless the loop makes a trip, and its state keeps its shapes."""
        (count, going, *others), carried = operands, self._node.attrs["carried"]
        if not (going and count > 0) or not self._work.trips:
            return None
        [(body, _)], types = self._bodies.values(), self._work.trips.made
        sizes = {**body.bind([count, *others], outer).values, BATCH: 1}
        shapes = [evaluate_shape(type.shape, sizes) for type in types]
        if shapes[:carried] != [x.shape for x in others[:carried]]:
            return None
        rows = zip(shapes[carried:], types[carried:], strict=True)
        row_bytes = sum(math.prod(shape) * type.dtype.itemsize for shape, type in rows)
        # A loop may stop long before its count, so the room for its rows grows as it goes.
        room = -(-_FIRST_BATCH_BYTES // row_bytes) if row_bytes else int(count)
        number, going, batches = np.zeros((), np.int64), np.ones((), bool), list[list[Array]]()
        while going and (start := int(number)) < count:
            end = min(start + max(room, start), int(count))
            sizes[BATCH] = end - start if row_bytes else 0
            made = trips.run([np.array(end), going, number, *others], sizes)
            others[:carried] = made[:carried]
            batches.append([stack[: int(number) - start] for stack in made[carried:]])
        stacks = map(np.concatenate, zip(*batches, strict=True))
        return others[:carried] + [x.reshape(int(number), *x.shape[1:]) for x in stacks]

    def _run_body(
        self, entries: dict[Graph, Entry], graph: Graph, arrays: Sequence[Array], outer: Sizes
    ) -> list[Array]:
        """A loop's later trips are entered directly, for as long as their shapes last."""
        body, results = self._bodies[graph]
        if (made := entries.get(graph, declining)(*arrays)) is None:
            arrays = [np.asarray(array) for array in arrays]
            entries[graph] = body.entry(sizes := body.bind(arrays, outer))
            made = body.outputs_on_host(body.run(arrays, sizes))
        values = [*arrays, *made]
        return [np.array(True) if n is None else values[n] for n in results]


def _shaped(array: Array, type: TensorType, sizes: Sizes) -> Array:
    """A buffer may have held a value of another shape."""
    shape = evaluate_shape(type.shape, sizes)
    return array if array.shape == shape else array.reshape(shape)
