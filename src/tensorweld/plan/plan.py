"""A compiled program: stretches of native steps, with any host steps between them."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from tensorweld.backends.cpu.loop_ir.llvm import Library
from tensorweld.backends.cpu.program import Program
from tensorweld.backends.cpu.runtime import guards, memory, system, trips
from tensorweld.backends.cpu.runtime.objects import Progress, compile_objects, link
from tensorweld.backends.cpu.runtime.routine import Entry, Routine
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import bind_sizes, enforce_known, run_node
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import evaluate, evaluate_shape
from tensorweld.limits import MOST_THREADS, within_memory
from tensorweld.ops import control
from tensorweld.plan.layout import HostCall, Layout, Planner, Stretch, functions_of

Observer: TypeAlias = Callable[[int, Callable[[Tensor], Array], Mapping[str, int]], None]
_Hooks: TypeAlias = tuple[Callable[[], None], Callable[[Sequence[Any], Mapping[str, int]], None]]
"""Called before each step, and after it with its buffers and the sizes known by then."""

_SHAPES_KEPT = 64


class LinkedLayout:
    """A layout whose functions are in the process. Any number of threads may run it at once."""

    def __init__(self, layout: Layout, library: Library, threads: int | None) -> None:
        self.layout, self.objects = layout, library.objects
        self.threads = min(threads or system.default_threads(), MOST_THREADS)
        self._parts = [
            Routine(part, library, self.threads)
            if isinstance(part, Stretch)
            else _HostRoutine(part, library, self.threads)
            for part in layout.parts
        ]
        inputs = [Tensor(type, name=name) for name, type in layout.inputs]
        self._sizes_for = lru_cache(_SHAPES_KEPT)(_SizeReader(inputs, layout.checks))
        weakref.finalize(self, memory.release_idle)

    def run(self, arrays: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
        """Fresh outputs for `arrays`. `sizes` are the symbols of an enclosing graph."""
        return self._run(arrays, sizes, None)

    def entry(
        self, arrays: Sequence[Array], sizes: Mapping[str, int] | None = None
    ) -> Entry | None:
        """The quickest way to run again on arrays like these, unless the plan has host steps.

        `entry(*arrays)` gives the outputs, or None if an argument differs from these in dtype
        or shape, is not in C order, or is not an array.
        """
        routine = self._sole_routine()
        return routine.bind(self._read_sizes(arrays, sizes)[0]).entry if routine else None

    def repeated(
        self, count: int, carried: int, operands: Sequence[Array], outer: Mapping[str, int]
    ) -> list[Array] | None:
        """The results of a loop with this body, if its trips need nothing from Python."""
        if not (routine := self._sole_routine()):
            return None
        sizes = self._read_sizes([np.array(0), *operands], outer)[0]
        following = routine.bind(sizes).made_shapes[1 : 1 + carried]
        if following != [x.shape for x in operands[:carried]]:
            return None
        return trips.run_trips(routine, sizes, count, carried, operands)

    def _sole_routine(self) -> Routine | None:
        routine = self._parts[0] if len(self._parts) == 1 else None
        if not isinstance(routine, Routine) or routine.guarded:
            return None
        return routine if routine.stretch.made == self.layout.outputs else None

    def timed(self, arrays: Sequence[Array]) -> list[float]:
        """The seconds that each step takes."""
        clock: list[float] = []

        def tick(*_: object) -> None:
            clock.append(time.perf_counter())

        self._run(arrays, None, (tick, tick))
        return [end - start for start, end in zip(clock[::2], clock[1::2], strict=True)]

    def _read_sizes(
        self, arrays: Sequence[Array], outer: Mapping[str, int] | None
    ) -> tuple[dict[str, int], list[Check]]:
        shapes = tuple([array.shape for array in arrays])
        return self._sizes_for(shapes, tuple(outer.items()) if outer else ())

    def _run(
        self, arrays: Sequence[Array], outer: Mapping[str, int] | None, hooks: _Hooks | None
    ) -> list[Array]:
        sizes, checks = self._read_sizes(arrays, outer)
        values = dict(enumerate(arrays))
        for part in self._parts:
            if isinstance(part, Routine):
                stretch = part.stretch
                taken = [values[number] for number, _ in stretch.taken]
                if hooks:
                    made = part.run_stepwise(taken, sizes, hooks[0], hooks[1])
                else:
                    made = part.run(taken, sizes)
                values.update(zip([number for number, _ in stretch.made], made, strict=True))
                del taken, made
                spent = stretch.spent
            else:
                sizes = dict(sizes)
                part.run(values, sizes, hooks)
                checks = enforce_known(checks, sizes)
                spent = part.call.spent
            for number in spent:
                del values[number]
        # No kernel needs to mention an output that is always empty.
        return [
            values[n] if n in values else np.empty(evaluate_shape(t.shape, sizes), t.dtype.numpy)
            for n, t in self.layout.outputs
        ]


class Plan(LinkedLayout):
    """A program, compiled and linked."""

    def __init__(
        self, program: Program, threads: int | None, progress: Progress | None = None
    ) -> None:
        planner = Planner(program, share_bays=not guards.GUARDING.get())
        self._slots = planner.slots
        library = link(compile_objects(functions_of(program), progress))
        super().__init__(planner.layout, library, threads)

    def observed(self, arrays: Sequence[Array], after_step: Observer) -> list[Array]:
        """Run, calling `after_step(step_number, read, sizes)` after each step.

        `read(tensor)` gives the live buffer of one of that step's operands, as a flat array.
        """
        steps = enumerate(self._slots)

        def after(buffers: Sequence[Any], sizes: Mapping[str, int]) -> None:
            number, slots = next(steps)

            def read(x: Tensor) -> Array:
                flat: Array = np.ravel(buffers[slots[x]]).view(np.uint8)
                return flat[: evaluate(x.nbytes, sizes)].view(x.dtype.numpy)

            after_step(number, read, sizes)

        return self._run(arrays, None, (lambda: None, after))


class _SizeReader:
    """Reads symbols off the inputs' shapes, and gives the checks that must wait for more."""

    def __init__(self, inputs: Sequence[Tensor], checks: Sequence[Check]) -> None:
        first_alike = {x.shape: x for x in reversed(inputs)}
        self._inputs, self._checks = inputs, checks
        self._kinds = [first_alike[x.shape] for x in inputs]

    def __call__(
        self, shapes: tuple[tuple[int, ...], ...], outer: tuple[tuple[str, int], ...]
    ) -> tuple[dict[str, int], list[Check]]:
        # A decoder has dozens of inputs that are alike, and one of them can stand for all.
        distinct: dict[object, tuple[Tensor, tuple[int, ...]]] = {}
        for x, kind, shape in zip(self._inputs, self._kinds, shapes, strict=True):
            distinct.setdefault((kind, shape), (x, shape))
        sizes = dict(outer)
        pairs = distinct.values()
        bind_sizes([x for x, _ in pairs], [shape for _, shape in pairs], sizes)
        return sizes, enforce_known(self._checks, sizes)


class _HostRoutine:
    def __init__(self, call: HostCall, library: Library, threads: int) -> None:
        self.call = call
        self._bodies = {graph: LinkedLayout(body, library, threads) for graph, body in call.bodies}

    def run(self, values: dict[int, Array], sizes: dict[str, int], hooks: _Hooks | None) -> None:
        operands = [values[x] if isinstance(x, int) else x for x in self.call.operands]
        if hooks:
            hooks[0]()
        with within_memory():
            results = self._native_loop(operands, sizes)
            if results is None:
                results = run_node(self.call.node, operands, sizes, partial(self._run_body, {}))
        values.update(zip(self.call.results, results, strict=True))
        if hooks:
            hooks[1]([*operands, *results], sizes)

    def _native_loop(self, operands: Sequence[Array], sizes: dict[str, int]) -> list[Array] | None:
        node = self.call.node
        if node.op is not control.loop or operands[0] < trips.FEWEST_TRIPS or not operands[1]:
            return None
        body = self._bodies[node.attrs["body"]]
        results = body.repeated(int(operands[0]), node.attrs["carried"], operands[2:], sizes)
        if results is not None:
            bind_sizes(node.outputs, [result.shape for result in results], sizes)
        return results

    def _run_body(
        self,
        entries: dict[Graph, Entry | None],
        graph: Graph,
        arrays: Sequence[Array],
        sizes: Mapping[str, int],
    ) -> list[Array]:
        """A loop's later trips enter native code directly, for as long as their shapes last."""
        if (entry := entries.get(graph)) and (made := entry(*arrays)) is not None:
            return made
        body, arrays = self._bodies[graph], [np.asarray(array) for array in arrays]
        entries[graph] = body.entry(arrays, sizes)
        return body.run(arrays, sizes)
