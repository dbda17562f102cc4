"""Runs a layout: stretches on the device, with host steps and control flow between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import bind_sizes, enforce_known, run_node
from tensorweld.ir.node import Tensor
from tensorweld.limits import within_memory
from tensorweld.ops import control
from tensorweld.plan.backend import Backend, Entry, Routine, Sizes, Stretch, declining
from tensorweld.plan.layout import HostWork, Layout
from tensorweld.plan.sizes import BoundSizes, SizeBinder

Watcher: TypeAlias = Callable[[Callable[[], None], dict[int, Any], Sizes], object]
"""Is given each part's action to call, the values by number, and the sizes."""

SHAPES_KEPT = 64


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
        self._node, self._constants, self._on_host = work.node, work.constants, backend.on_host
        self._bodies = {graph: Plan(body, backend, routine) for graph, body in work.bodies}

    def run(self, arrays: Sequence[Any], sizes: dict[str, int]) -> list[Array]:
        """Adds the sizes that it defines to `sizes`."""
        taken = iter(arrays)
        operands = [
            self._on_host(next(taken), x.dtype) if known is None else known
            for x, known in zip(self._node.inputs, self._constants, strict=True)
        ]
        with within_memory():
            if self._node.op is control.loop and (results := self._repeated(operands, sizes)):
                bind_sizes(self._node.outputs, [result.shape for result in results], sizes)
                return results
            return run_node(self._node, operands, sizes, partial(self._run_body, {}))

    def _repeated(self, operands: Sequence[Array], sizes: Sizes) -> list[Array] | None:
        trips, going, *others = operands
        body = self._bodies[self._node.attrs["body"]]
        if not (body.sole_routine and going and trips > 0):
            return None
        own = body.bind([trips, *others], sizes).values
        return body.sole_routine.repeat(int(trips), self._node.attrs["carried"], others, own)

    def _run_body(
        self, entries: dict[Graph, Entry], graph: Graph, arrays: Sequence[Array], outer: Sizes
    ) -> list[Array]:
        """A loop's later trips are entered directly, for as long as their shapes last."""
        if (made := entries.get(graph, declining)(*arrays)) is not None:
            return made
        body, arrays = self._bodies[graph], [np.asarray(array) for array in arrays]
        entries[graph] = body.entry(sizes := body.bind(arrays, outer))
        return body.outputs_on_host(body.run(arrays, sizes))
