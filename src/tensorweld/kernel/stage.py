"""Stages, and the kernels and steps that are made of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from tensorweld.concurrency import cached_property
from tensorweld.ir.element import (
    Accumulate,
    Apply,
    Axis,
    Body,
    Contract,
    Expr,
    Index,
    Load,
    Lookup,
    Reduce,
    Scan,
    Scatter,
    Sort,
    extents,
    flatten,
    spread_over,
    unflatten,
)
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Atom, Size, as_atom, atoms_of, product, split_linear, substitute
from tensorweld.kernel.traverse import axes_in, expressions_of, walk

Dim: TypeAlias = tuple[Axis, ...]
"""The axes of a stage that, flattened, make one dimension of its kernel's rows."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Defines `tensor[axes] = body`, where the body loads only tensors that are in memory."""

    tensor: Tensor
    axes: tuple[Axis, ...]
    body: Body
    nodes: tuple[Node, ...]
    """The nodes that it computes, the inlined ones too."""

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk(*expressions_of(self.body))

    @cached_property
    def loads(self) -> list[Load]:
        target = self.body.target if isinstance(self.body, Scatter) else None
        return [x for x in self.expressions if isinstance(x, Load) and x is not target]

    @cached_property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple({load.tensor: None for load in self.loads})

    @cached_property
    def cost(self) -> int:
        """Vector instructions for each point of its loops, roughly."""
        applied = sum(x.op.cost for x in self.expressions if isinstance(x, Apply))
        is_ordered = isinstance(self.body, Scan | Sort | Scatter) and self.nodes
        own = self.nodes[-1].op.cost if is_ordered else 1
        return applied + len(self.loads) + own

    @property
    def is_map(self) -> bool:
        return isinstance(self.body, Expr)

    @property
    def needed(self) -> Expr | None:
        """Which rows are read, if it is a contraction that may skip the others."""
        return self.body.needed if isinstance(self.body, Contract) else None

    @property
    def over(self) -> tuple[Axis, ...]:
        if isinstance(self.body, Reduce | Accumulate | Contract | Scatter | Sort):
            return self.body.over
        return ()

    @property
    def points(self) -> Size:
        """How often its innermost loop runs."""
        if isinstance(self.body, Sort) and self.over:
            return self.depth * product(extents(self.independent_axes))
        if isinstance(self.body, Accumulate):
            return self.depth * product(self.tensor.shape[1:])
        return self.depth * (1 if isinstance(self.body, Scatter) else self.tensor.size)

    @cached_property
    def depth(self) -> Size:
        """The points of `over`. Where that varies, as for the chunks of a sum, the first count."""
        return self.first_count(self.over)

    def first_count(self, axes: Iterable[Axis]) -> Size:
        return substitute(product(extents(axes)), dict.fromkeys((*self.axes, *self.over), 0))

    @cached_property
    def independent_axes(self) -> tuple[Axis, ...]:
        """The axes along which it can be cut into rows that share no work."""
        match self.body:
            case Contract(column=bound) | Scan(axis=bound) | Sort(axis=bound):
                axes = self.axes[:bound] + self.axes[bound + 1 :]
            case Scatter(over=over, is_distinct=True) | Accumulate(over=over):
                axes = over
            case Scatter(over=over, kept=kept) if kept:
                axes = over[:-1]
            case Scatter(over=over, target=target):
                axes = tuple(a for a in over if any(_follows(i, a) for i in target.index))
            case _:
                axes = self.axes
        return tuple(axis for axis in axes if axis.extent != 1)

    @cached_property
    def batch_axes(self) -> set[Axis]:
        """For a contraction, the axes along which its right side changes."""
        return axes_in(self.body.right) if isinstance(self.body, Contract) else set()

    def axes_read_along(self, dim: Dim, load: Load) -> Dim | None:
        """The reader's axes that, flattened, run over `dim` of this stage exactly in step."""
        offset = flatten((load.index[self.axes.index(axis)] for axis in dim), extents(dim))
        if isinstance(axis := as_atom(offset), Axis):
            return (axis,) if axis.extent == product(extents(dim)) else None
        unplaced = [atom for atom in atoms_of(offset) if isinstance(atom, Axis)]
        axes: Dim = ()
        while unplaced:
            stride = product(extents(axes))
            fitting = [axis for axis in unplaced if split_linear(offset, axis)[0] == stride]
            if not fitting:
                return None
            axes = (fitting[0], *axes)
            unplaced.remove(fitting[0])
        in_step = flatten((axis.size for axis in axes), extents(axes)) == offset
        return axes if in_step and product(extents(axes)) == product(extents(dim)) else None


def _follows(index: Size, axis: Axis) -> bool:
    """Does the index take a new value at each step along the axis, whatever else varies?"""
    step, rest = split_linear(index, axis)
    varies = any(isinstance(atom, Axis | Lookup) for atom in atoms_of(rest))
    return isinstance(step, int) and step != 0 and not varies


class Stop(NamedTuple):
    """A loop that may end early: the rest would add nothing, or nothing would read it."""

    axis: Axis
    at: Size
    """It varies with the stage's other axes."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A parallel loop over rows, with stages inside.

    Rows are the points of `dims`. A stage reads another of the kernel only in the same row, so a
    tile of rows can go through all stages while it is in cache.
    """

    stages: tuple[Stage, ...]
    dims: tuple[Size, ...]
    batch_rank: int
    """The right sides of its contractions change along this many leading dims, and no others."""
    rows: Mapping[Stage, tuple[Dim, ...]]
    stored: tuple[Tensor, ...]
    """The results that are needed outside, and so go to memory."""
    stops: Mapping[Stage, Stop] = field(default_factory=dict)
    sharing: int = 1
    """So many neighbours along the last batch dim have the same right sides, as query heads may."""

    @property
    def groups(self) -> Size:
        """How many runs of rows have right sides of their own."""
        return product(self.dims[: self.batch_rank]) // self.sharing

    @property
    def period(self) -> Size:
        return product(self.dims[self.batch_rank :]) * self.sharing

    def row_index(self, group: Size, row: Size) -> Index:
        """The index into the dims, for one of the `period` rows of a group."""
        batch, rows = self.dims[: self.batch_rank], self.dims[self.batch_rank :]
        if self.sharing == 1:
            return unflatten(group, batch) + unflatten(row, rows)
        *outer, last = unflatten(group, (*batch[:-1], batch[-1] // self.sharing))
        neighbour, *inner = unflatten(row, (self.sharing, *rows))
        return (*outer, last * self.sharing + neighbour, *inner)

    @staticmethod
    def of(stage: Stage, axes: tuple[Axis, ...] | None = None) -> "Kernel":
        """A loop over the stage's independent axes, or over these, which are those in order."""
        rows = stage.independent_axes if axes is None else axes
        return Kernel((stage,), extents(rows), 0, {stage: tuple(zip(rows))}, (stage.tensor,))

    def without_dim(self, position: int) -> "Kernel":
        """That dim runs inside each row."""
        rows = {x: dims[:position] + dims[position + 1 :] for x, dims in self.rows.items()}
        return replace(self, dims=self.dims[:position] + self.dims[position + 1 :], rows=rows)

    def replacing(self, changes: Mapping[Stage, Sequence[Stage]]) -> "Kernel":
        """Each stage's replacements take its place and its rows."""
        rows = {new: self.rows[old] for old in self.stages for new in changes.get(old, [old])}
        return replace(self, stages=tuple(rows), rows=rows)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        own = {stage.tensor for stage in self.stages}
        return tuple({x: None for stage in self.stages for x in stage.reads if x not in own})

    @cached_property
    def has_products(self) -> bool:
        return any(isinstance(stage.body, Contract) for stage in self.stages)

    def points_per_row(self, stage: Stage) -> Size:
        if isinstance(stage.body, Scatter):
            return stage.first_count(self.within_row(stage, stage.over))
        axes = self.inner_axes(stage)
        if isinstance(stage.body, Sort) and stage.over:
            axes = self.within_row(stage, stage.independent_axes)
        return product(extents(axes)) * (1 if isinstance(stage.body, Accumulate) else stage.depth)

    def bind_rows(self, stage: Stage, row: Iterable[Size]) -> dict[Atom, Size]:
        """A stage's row axes, in terms of an index into the dims."""
        binding: dict[Atom, Size] = {}
        for dim, position in zip(self.rows[stage], row, strict=True):
            binding.update(spread_over(dim, position))
        if isinstance(body := stage.body, Accumulate):
            binding[stage.axes[0]] = binding[body.over[0]] // body.chunk
        return binding

    def inner_axes(self, stage: Stage) -> tuple[Axis, ...]:
        """The axes of a stage's result that lie within a row."""
        return self.within_row(stage, stage.axes[isinstance(stage.body, Accumulate) :])

    def within_row(self, stage: Stage, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        bound = {axis for dim in self.rows[stage] for axis in dim}
        return tuple(axis for axis in axes if axis not in bound and axis.extent != 1)

    def reads_in_step(self, source: Stage, load: Load, axis: Axis) -> bool:
        """Does a load walk along the whole of a stage's row, as `axis` runs?"""
        inner = self.inner_axes(source)
        return len(inner) == 1 and source.axes_read_along(inner, load) == (axis,)


@dataclass(frozen=True, eq=False)
class FusedStep:
    """What the report calls a kernel: a main loop, after any small ones that prepare for it."""

    kernels: tuple[Kernel, ...]
    outputs: tuple[Tensor, ...]

    @property
    def results(self) -> list[Tensor]:
        """The outputs that are values of the graph. The others are a long sum's partial results."""
        return [x for x in self.outputs if x.node]

    @cached_property
    def stages(self) -> list[Stage]:
        return [stage for kernel in self.kernels for stage in kernel.stages]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        nodes = {node for stage in self.stages for node in stage.nodes}
        return tuple(sorted(nodes, key=lambda node: node.serial))

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        own = {stage.tensor for stage in self.stages}
        return tuple({x: None for kernel in self.kernels for x in kernel.inputs if x not in own})


class HostStep(NamedTuple):
    """A step that Python runs."""

    node: Node

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.node.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.node.outputs


Step: TypeAlias = FusedStep | HostStep
