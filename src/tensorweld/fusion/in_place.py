"""Which results take over the memory of a value that nothing reads any more.

A scatter or an update that does so runs over its part alone. Otherwise it copies its base first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from tensorweld.fusion.bands import in_bands
from tensorweld.fusion.cost import CostModel
from tensorweld.fusion.updates import earlier_version
from tensorweld.ir.element import Axis, Expr, Load, Position, Scatter, axes_over, extents, positions
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Atom, Size, as_atom, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import FusedStep, HostStep, Kernel, Stage, Step
from tensorweld.kernel.traverse import axes_in, expressions_of, loads_in, lookups_in, sizes_in, walk
from tensorweld.ops import control


class Heirs:
    """`outputs` keep their memory. `sources` name what a host step's operands read."""

    def __init__(
        self,
        steps: Sequence[Step],
        layouts: Layouts,
        model: CostModel,
        outputs: Collection[Tensor],
        sources: Mapping[Tensor, Tensor],
    ) -> None:
        self._steps, self._layouts, self._model = steps, layouts, model
        self._made_in: dict[Tensor, tuple[int, Kernel, Stage]] = {}
        self._last_read: dict[Tensor, int] = {}
        self._carried: dict[Tensor, tuple[int, Tensor]] = {}
        """For a result of a loop or a branch: its position, and the operand that it may replace."""
        self._results: dict[Tensor, None] = {}
        self._inherited: dict[Tensor, Tensor] = {}
        self._callers: set[Tensor] = set()
        loops = (
            x for step in steps for x in (step.kernels if isinstance(step, FusedStep) else [step])
        )
        for position, loop in enumerate(loops):
            is_host = isinstance(loop, HostStep)
            reads = [sources.get(x, x) if is_host else x for x in loop.inputs]
            self._last_read.update(dict.fromkeys(reads, position))
            if isinstance(loop, Kernel):
                self._made_in.update({x.tensor: (position, loop, x) for x in loop.stages})
                self._results.update(dict.fromkeys(x.tensor for x in loop.stages))
            elif model.machine.steers and loop.node.op in (control.loop, control.branch):
                self._results.update(dict.fromkeys(loop.outputs))
                unshared = {x for x, count in Counter(reads).items() if count == 1}
                for x in loop.outputs:
                    old = earlier_version(x)
                    if old is not None and (old := sources.get(old, old)) in unshared:
                        self._carried[x] = position, old
                        unshared.remove(old)
        bases = {x: self._copied_base(stage) for x, (_, _, stage) in self._made_in.items()}
        for x, base in (bases | {x: old for x, (_, old) in self._carried.items()}).items():
            if base in self._results and base not in outputs and self._can_take(x, base):
                self._inherited[x] = base

    def overwrite(self, target: Tensor, result: Tensor) -> bool:
        """Put a result, and the versions that lead to it, in an input's memory, if that is safe."""
        first = result
        while first in self._inherited:
            first = self._inherited[first]
        if self._can_take(first, target):
            self._inherited[first] = target
            self._callers.add(target)
        return target in self._callers

    def owners(self) -> dict[Tensor, Tensor]:
        """For each heir, the first tensor in its memory."""
        owners: dict[Tensor, Tensor] = {}
        for x in self._results:
            if x in self._inherited:
                owners[x] = owners.get(self._inherited[x], self._inherited[x])
        return owners

    def _is_at(self, load: Load, other: Load) -> bool:
        """Is it the same element, if the two tensors share their memory?"""
        offset = self._layouts.offset
        return offset(load.tensor, load.index) == offset(other.tensor, other.index)

    def _copied_base(self, stage: Stage) -> Tensor | None:
        """The tensor whose bytes a scatter starts from."""
        if not isinstance(stage.body, Scatter) or not isinstance(base := stage.body.base, Load):
            return None
        is_whole = base.tensor.size == stage.tensor.size and base.tensor.value is None
        return base.tensor if is_whole and self._is_at(base, _own_element(stage)) else None

    def _can_take(self, x: Tensor, old: Tensor) -> bool:
        if x not in self._made_in:
            return self._carried.get(x, ()) == (self._last_read.get(old), old)
        position, kernel, stage = self._made_in[x]
        if self._last_read.get(old, -1) > position:
            return False
        if isinstance(body := stage.body, Scatter):  # Its updates can be computed ahead.
            if any(load.tensor is old for load in loads_in(body.target)[1:]):
                return False
            if self._copied_base(stage) is old:
                return True
            kernel = _loop_over(replace(stage, body=body.base), self._layouts)
            [stage] = kernel.stages
        # A kernel that fails goes on with made-up values, which the caller must not be left with.
        if _can_fail(e for each in kernel.stages for e in expressions_of(each.body)):
            return False
        loads = [
            (each, load) for each in kernel.stages for load in each.loads if load.tensor is old
        ]
        if loads and not (self._model.machine.reads_before_it_writes and stage.is_map):
            return False
        return all(self._comes_first(kernel, each, load, stage) for each, load in loads)

    def _comes_first(self, kernel: Kernel, reader: Stage, load: Load, writer: Stage) -> bool:
        """Is the element always read before the writer gets to it?"""
        if reader is writer:
            return self._is_at(load, _own_element(writer))
        inner, old, new = kernel.inner_axes(writer), load.tensor, writer.tensor
        in_order = kernel.stages.index(reader) < kernel.stages.index(writer)
        alike = (old.shape, self._layouts.order(old)) == (new.shape, self._layouts.order(new))
        if kernel.has_products or not in_order or not alike or len(inner) > 1:
            return False
        # The two may share a loop along the row, so they must walk it in step.
        row = positions(axes_over(kernel.dims, "p"))
        theirs, ours = (kernel.bind_rows(stage, row) for stage in (reader, writer))
        # A schedule may move short dims into that loop, where each map follows its own memory.
        if reader.is_map and self._route(reader, theirs) != self._route(writer, ours):
            return False
        return all(
            isinstance(along := as_atom(i), Axis)
            and along not in theirs
            and along.extent == axis.extent
            if axis in inner
            else substitute(i, theirs) == substitute(axis.position, ours)
            for i, axis in zip(load.index, writer.axes, strict=True)
        )

    def _route(self, stage: Stage, rows: Mapping[Atom, Size]) -> list[Size | None]:
        """For each axis in the order of memory, its position in the rows, or None within one."""
        axes = self._layouts.in_memory_order(stage, stage.axes)
        return [rows.get(axis) for axis in axes if axis.extent != 1]

    def steps(self) -> tuple[Step, ...]:
        """The steps, with the loops that must run ahead of each scatter."""
        owners = self.owners()

        def with_preparations(kernel: Kernel) -> list[Kernel]:
            stage = kernel.stages[0]
            if not isinstance(stage.body, Scatter):
                return [kernel]
            return self._scatter_loops(
                kernel, stage.body, owners.get(stage.tensor) in self._callers
            )

        return tuple(
            replace(step, kernels=tuple(x for k in step.kernels for x in with_preparations(k)))
            if isinstance(step, FusedStep)
            else step
            for step in self._steps
        )

    def _scatter_loops(self, kernel: Kernel, body: Scatter, is_callers: bool) -> list[Kernel]:
        [stage], ahead = kernel.stages, []
        old, target = self._inherited.get(stage.tensor), Load(stage.tensor, body.target.index)
        keeps_base = old is not None and old is self._copied_base(stage)
        is_distinct = all(a in stage.independent_axes or a.extent == 1 for a in body.over)
        may_read = keeps_base and is_distinct and self._model.machine.reads_before_it_writes
        loads = [load for load in loads_in(body.value) if load.tensor is old]
        clashes = not all(may_read and self._is_at(load, target) for load in loads)
        in_one_pass = clashes and may_read and body.is_distinct and not _can_fail([body.value])
        if old is not None and in_one_pass and (bands := in_bands(kernel, old, self._model)):
            return bands
        if is_callers and _can_fail([target]):
            indices = Position(sum(atom.size for atom in lookups_in(target.index)))
            ahead.append(_ahead(indices, [a for a in body.over if a in axes_in(indices)], stage))
        if clashes or (is_callers and _can_fail([body.value])):
            ahead.append(_ahead(body.value, body.over, stage))
            computed = replace(stage, body=replace(body, value=_own_element(ahead[-1])))
            kernel = replace(kernel, stages=(computed,), rows={computed: kernel.rows[stage]})
        if not keeps_base and not body.kept:
            ahead.append(replace(stage, body=body.base))
        return [*(_loop_over(each, self._layouts) for each in ahead), kernel]


def _own_element(stage: Stage) -> Load:
    return Load(stage.tensor, positions(stage.axes))


def _can_fail(expressions: Iterable[Expr]) -> bool:
    sizes = (size for expr in walk(*expressions) for size in sizes_in(expr))
    return not all(lookup.clamp for lookup in lookups_in(sizes))


def _ahead(value: Expr, axes: Sequence[Axis], scatter: Stage) -> Stage:
    return Stage(Tensor(TensorType(value.dtype, extents(axes))), tuple(axes), value, scatter.nodes)


def _loop_over(stage: Stage, layouts: Layouts) -> Kernel:
    return Kernel.of(stage, layouts.in_memory_order(stage, stage.independent_axes))
