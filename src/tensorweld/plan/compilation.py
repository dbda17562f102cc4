"""One plan for a graph, and all that it takes to explain, time and check it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorweld.concurrency import cached_property
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.plan.backend import Backend, Image, Progress, Sizes
from tensorweld.plan.layout import Layout, Pairing, lay_out, left_to_python
from tensorweld.plan.plan import Plan, plan_of

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition
    from tensorweld.report import FusionReport

_PROFILED_RUNS = 5


class Stored(NamedTuple):
    """A plan as a file or the cache has it."""

    layout: Layout
    image: Image

    def without_constants(self) -> Stored:
        return self._replace(image=self.image._replace(constants=()))

    def without_recipes(self) -> Stored:
        return self._replace(image=self.image._replace(recipes=()))


class Compilation:
    """`graph` gives the graph after the passes. With a stored plan, only a report needs that."""

    def __init__(
        self,
        graph: Callable[[], Graph],
        fuse: Callable[[Graph, Sequence[int]], Partition],
        backend: Backend,
        overwrites: Sequence[int] = (),
        stored: Stored | None = None,
        progress: Progress | None = None,
        pairing: Pairing | None = None,
    ) -> None:
        self._graph, self._fuse, self._overwrites = graph, fuse, overwrites
        self.backend = backend
        if stored is None:
            layout, _, image = self._compiled(progress)
            stored = Stored(layout._replace(pairing=pairing or Pairing()), image)
        elif progress:
            progress(*[len(stored.image.objects)] * 2)
        image, routine = backend.link(stored.image)
        self.stored = Stored(stored.layout, image)
        self.plan = plan_of(stored.layout, backend, routine)

    def _compiled(
        self, progress: Progress | None, stepwise: bool = False
    ) -> tuple[Layout, list[Tensor], Image]:
        try:
            return *lay_out(self.fused, self.backend, stepwise), self.backend.finish(progress)
        finally:
            self.backend.rest()

    @cached_property
    def fused(self) -> Partition:
        return self._fuse(self._graph(), self._overwrites)

    @cached_property
    def _stepwise(self) -> tuple[Plan, list[Tensor]]:
        layout, tensors, image = self._compiled(None, stepwise=True)
        layout = layout._replace(pairing=self.stored.layout.pairing)
        routine = self.backend.link(image)[1]
        return plan_of(layout, self.backend, routine), tensors

    def report(
        self, nodes_before: int, sizes: Sizes, seconds: Sequence[float] | None = None
    ) -> FusionReport:
        from tensorweld.report.compose import compose_report

        hosted = set(left_to_python(self.fused, self.stored.layout))
        listing = self.backend.listing
        return compose_report(self.fused, nodes_before, sizes, listing, hosted, seconds)

    def timed(self, arrays: Sequence[Any]) -> list[float]:
        """Each step's best time of a few runs, in seconds."""
        plan, steps = self._stepwise[0], len(self.fused.steps)
        arrays, times = plan.with_copies(arrays), list[float]()
        for _ in range(_PROFILED_RUNS):
            plan.run(arrays, plan.bind(arrays), lambda f, *_: times.append(self.backend.seconds(f)))
        return [min(times[step::steps]) for step in range(steps)]

    def observe(
        self, arrays: Sequence[Any], after: Callable[[int, Callable[[Tensor], Array], Sizes], None]
    ) -> None:
        """Call `after(number, read, sizes)` for each step. `read` gives a flat buffer."""
        plan, tensors = self._stepwise
        numbers, owners = {x: n for n, x in enumerate(tensors)}, self.fused.owners
        steps = enumerate(self.fused.steps)

        def watch(action: Callable[[], None], values: dict[int, Any], sizes: Sizes) -> None:
            def read(x: Tensor) -> Array:
                return self.backend.on_host(values[numbers[owners.get(x, x)]], x.dtype).ravel()

            number, step = next(steps)
            written = {owners[x] for x in step.outputs if x in owners}
            before = {x: read(x).copy() for x in step.inputs if owners.get(x, x) in written}
            action()
            after(number, lambda x: before[x] if x in before else read(x), sizes)

        plan.run(plan.with_copies(arrays), plan.bind(arrays), watch)
