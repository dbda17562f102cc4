"""The loops within one row: stages that walk the same points share one."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorweld.backends.cpu.elements import access, arithmetic, interior
from tensorweld.backends.cpu.elements.loops import (
    Fold,
    Loops,
    Multiplied,
    Vectors,
    unroll_for,
    vectors_for,
)
from tensorweld.backends.cpu.elements.nests import (
    Nest,
    Probe,
    Role,
    bound,
    probes_of,
    rim_of,
    shape_nest,
    vector_cost,
)
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.storage import Storage
from tensorweld.backends.cpu.loop_ir.values import INT64, Type, Value
from tensorweld.backends.cpu.rows import sorters
from tensorweld.backends.cpu.rows.bundles import Bundle
from tensorweld.backends.cpu.rows.compaction import compact
from tensorweld.backends.cpu.target import Target
from tensorweld.concurrency import cached_property
from tensorweld.ir.element import (
    Accumulate,
    Apply,
    Axis,
    Expr,
    Load,
    Reduce,
    Scan,
    Scatter,
    Sort,
    extents,
    positions,
)
from tensorweld.ir.node import Kind, Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, product, substitute
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import expressions_of

MOST_UNROLLED = 9
_MOST_UNROLLED_COST, _BUSY = 1200, 16
_REDUCTION_UNROLLS = {1: 4, 2: 2, 3: 2}
"""By the number of reductions that share a loop, so that their totals stay in registers."""


@dataclass
class RowLoop:
    """Stages under `outer` and then `inner`: the axes that a reduction, scan or sort runs over."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    bindings: dict[Stage, dict[Atom, Size]] = field(default_factory=dict)

    @property
    def first(self) -> Stage:
        return next(iter(self.bindings))

    @property
    def operations(self) -> int:
        return sum(stage.cost for stage in self.bindings)

    def holds(self, stage: Stage) -> bool:
        """Is the stage's result in a register for the rest of the row?"""
        return not self.outer and (isinstance(stage.body, Reduce) or not self.inner)


def form_loops(stages: Sequence[Stage], storage: Storage, row: Sequence[Size]) -> list[RowLoop]:
    loops: list[RowLoop] = []
    for stage in stages:
        binding = storage.kernel.bind_rows(stage, row)
        outer, inner = _axes_within_row(stage, storage)
        binding.update({axis: 0 for axis in (*stage.axes, *stage.over) if axis.extent == 1})
        own: list[Axis] = []
        for axis in outer + inner:
            extent = stop.at if (stop := storage.kernel.stops.get(stage)) else axis.extent
            own.append(Axis(f"k{len(own)}", substitute(extent, binding)))
            binding[axis] = own[-1].position
        loop = RowLoop(tuple(own[: len(outer)]), tuple(own[len(outer) :]), {stage: binding})
        if loops and _can_share(loops[-1], loop):
            loops[-1].bindings[stage] = binding
        else:
            loops.append(loop)
    return loops


def _axes_within_row(stage: Stage, storage: Storage) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    kept, over = storage.inner_axes(stage), [axis for axis in stage.over if axis.extent != 1]
    match stage.body:
        case Reduce():
            return kept, storage.layouts.in_reading_order(stage.loads, over)
        case Scan(axis=along) | Sort(axis=along):
            others = tuple(axis for axis in kept if axis != stage.axes[along])
            return others, (stage.axes[along], *stage.over)
        case Scatter():
            return (), storage.kernel.within_row(stage, over)
    return (), kept


def _can_share(loop: RowLoop, other: RowLoop) -> bool:
    if loop.outer or other.outer or loop.inner != other.inner:
        return False
    if not all(isinstance(x.first.body, Expr | Reduce | Accumulate) for x in (loop, other)):
        return False
    mates = {stage.tensor: stage for stage in loop.bindings}
    for load in other.first.loads:
        if mate := mates.get(load.tensor):
            read = [substitute(i, other.bindings[other.first]) for i in load.index]
            written = [substitute(i, loop.bindings[mate]) for i in positions(mate.axes)]
            if not mate.is_map or read != written:
                return False
    return True


def stage_probes(stage: Stage, storage: Storage) -> list[Probe]:
    """The addresses and other integers that a stage computes, its own store included."""
    own = Load(stage.tensor, positions(stage.axes))
    if isinstance(stage.body, Scatter):
        return probes_of(storage, [stage.body.value, replace(own, index=stage.body.target.index)])
    sizes = [Probe(axis.extent, Role.EXTENT) for axis in stage.over]
    if stop := storage.kernel.stops.get(stage):
        sizes.append(Probe(stop.at, Role.EXTENT))
    return [*probes_of(storage, [*expressions_of(stage.body), own]), *sizes]


def walks_one_row(stage: Stage) -> bool:
    """Can its vectors only run along a row?"""
    return isinstance(stage.body, Sort | Accumulate) or (
        isinstance(stage.body, Scatter) and bool(stage.body.kept)
    )


def lanes_for(stages: Sequence[Stage], target: Target) -> int:
    return min(target.lanes(stage.tensor.dtype) for stage in stages)


def finish_stage(point: Point, stage: Stage, value: Value) -> None:
    """Keep a result for the stages after it."""
    point.held[stage.tensor] = value
    if point.sweep.storage.keeps(stage.tensor):
        access.store(point, stage.tensor, positions(stage.axes), value)


class ShapedLoop:
    """A `RowLoop` whose nests fit its memory, ready to be costed and emitted."""

    def __init__(
        self, loop: RowLoop, probes: list[Probe], storage: Storage, target: Target
    ) -> None:
        self.loop, self.typical, self.target = loop, storage.layouts.typical, target
        self.outer = shape_nest(loop.outer, probes)
        probes = bound(probes, *self.outer.bindings)
        in_order = isinstance(loop.first.body, Scan) or walks_one_row(loop.first)
        self.inner = Nest(loop.inner, ()) if in_order else shape_nest(loop.inner, probes)
        self.probes = bound(probes, *self.inner.bindings)
        self.prefetches: dict[Tensor, Size] = {}
        self.reductions = [stage for stage in loop.bindings if isinstance(stage.body, Reduce)]
        self.lanes = lanes_for(self.reductions or list(loop.bindings), target)
        self.points = self.typical(product(extents(loop.outer + loop.inner)))

    def cost_along(self, axis: Axis | None) -> float:
        cost = vector_cost(axis, self.probes, self.loop.operations, self.lanes, self.typical)
        finishing = 8 * len(self.reductions) * (axis in self.inner.axes)
        lines = self.typical(product(extents(self.outer.axes)))
        return cost * max(self.points, 1) + finishing * lines

    @cached_property
    def best_axis(self) -> Axis | None:
        body = self.loop.first.body
        is_free = isinstance(body, Expr | Reduce | Accumulate) or (
            isinstance(body, Scatter) and body.is_distinct
        )
        inner = self.inner.axes if is_free else ()
        outer = () if isinstance(body, Sort) else self.outer.axes
        return min([*reversed(outer + inner), None], key=self.cost_along)

    def unrolled(self, vector: Axis | None) -> list[Axis]:
        """Short axes, where unrolling folds guards away or shares work between the points."""
        if not isinstance(self.loop.first.body, Expr | Reduce):
            return []
        chosen: list[Axis] = []
        copies = 1
        for axis in reversed(self.inner.axes):
            if axis == vector or not isinstance(axis.extent, int) or not axis.extent:
                continue
            guarded = any(
                x.role is Role.MARGIN and list(atoms_of(x.size)) == [axis] for x in self.probes
            )
            if not guarded and vector in self.inner.axes:
                continue
            more = copies * axis.extent
            if more <= MOST_UNROLLED and more * self.loop.operations <= _MOST_UNROLLED_COST:
                chosen.insert(0, axis)
                copies = more
        return chosen

    def emit(self, point: Point, scratch: Size) -> None:
        """`scratch` is where a sort or a compaction may work, in the private scratch."""
        vector = None if point.vector else self.best_axis
        unrolled, vectors = self.unrolled(vector), None
        if vector:
            operations = self.loop.operations * (2 if unrolled else 1)
            unroll = unroll_for(operations)
            if self.reductions:
                unroll = _REDUCTION_UNROLLS.get(len(self.reductions), 1)
            vectors = vectors_for(vector, self.lanes, unroll)
            is_busy = self.loop.operations >= _BUSY
            vectors = vectors._replace(rim=rim_of(vector, self.probes), is_busy=is_busy)
        nests = (*self.outer.bindings, *self.inner.bindings)
        point = replace(point, bindings=(*point.bindings, *nests))

        def line(at: Point) -> list[Value]:
            match self.loop.first.body:
                case Scan() as scan:
                    self._scan(at, scan)
                case Sort() as sort:
                    self._sort(at, sort, scratch)
                case Scatter() as scatter if scatter.kept:
                    stage, [axis] = self.loop.first, self.inner.axes
                    along = vectors_for(axis, self.lanes, 1)
                    work = at.code.offset(at.sweep.private, at.index(scratch))
                    compact(at, stage, self.loop.bindings[stage], along, work)
                case _:
                    self._fold(at, vectors, unrolled)
            return []

        Loops(vectors).run(point, _vector_last(self.outer.axes, vector), line)

    def emit_bundle(self, point: Point, bundle: Bundle) -> None:
        """For a loop that has no outer axes, and whose vectors run along its last."""
        axes = self.inner.axes
        unroll = 2 if len(self.reductions) < 2 else 1
        vectors = vectors_for(axes[-1], self.lanes, unroll) if axes else None
        point = replace(point, bindings=(*point.bindings, *self.inner.bindings))
        folds = [fold_of(stage) for stage in self.reductions for _ in bundle.held]

        def body(at: Point) -> list[Value]:
            rows = bundle.rows(at, is_in_loop=bool(axes))
            for row, (x, offset) in itertools.product(rows, self.prefetches.items()):
                access.prefetch_line(row, x, offset)
            return self._compute(rows)

        totals = Loops(vectors, folds=folds).run(point, axes, body)
        places = itertools.product(self.reductions, bundle.rows(point, is_in_loop=False))
        for (stage, row), total in zip(places, totals, strict=True):
            self._finish_fold(row, stage, total)

    def _compute(self, rows: Sequence[Point]) -> list[Value]:
        """The stages at one point of each row. Gives the reductions' terms, stage by stage."""
        terms = []
        for stage, binding in self.loop.bindings.items():
            points = [row.bind(binding) for row in rows]
            if isinstance(stage.body, Accumulate):
                _accumulate(points, stage, stage.body)
            for here in points:
                if isinstance(stage.body, Reduce):
                    terms.append(term_of(here, stage, stage.body))
                elif isinstance(stage.body, Scatter):
                    scatter_element(here, stage, stage.body)
                elif isinstance(stage.body, Expr):
                    finish_stage(here, stage, here.value(stage.body))
        return terms

    def _finish_fold(self, point: Point, stage: Stage, total: Value) -> None:
        value = arithmetic.rounded(total, stage.tensor.dtype)
        finish_stage(point.bind(self.loop.bindings[stage]), stage, value)

    def _fold(self, point: Point, vectors: Vectors | None, unrolled: list[Axis]) -> None:
        bindings: Mapping[Stage, dict[Atom, Size]] = self.loop.bindings
        axes = self.inner.axes

        def body(at: Point) -> list[Value]:
            for x, offset in self.prefetches.items():
                access.prefetch(at, x, offset)
            return self._compute([at])

        def copies(at: Point) -> list[Value]:
            with access.interleaving(at) as inner:
                return Loops(None, unrolled).run(inner, unrolled, body)

        first = self.loop.first.body
        if not self.reductions and (not isinstance(first, Scatter) or first.is_distinct):
            rolled = [axis for axis in axes if axis not in unrolled]
            order = _vector_last(rolled, vectors and vectors.axis)
            Loops(vectors).run(point, order, copies if unrolled else body)
            return
        folds = [fold_of(stage) for stage in self.reductions]
        totals = [point.code.variable(x.identity, Type(x.dtype, point.lanes)) for x in folds]
        terms = [(expressions_of(stage.body)[0], binding) for stage, binding in bindings.items()]
        for version in interior.versions(point, terms if folds else [], axes):
            results = Loops(vectors, unrolled, folds).run(version, axes, body)
            for total, result in zip(totals, results, strict=True):
                total.set(result)
        for stage, total in zip(self.reductions, totals, strict=True):
            self._finish_fold(point, stage, total.get())

    def _scan(self, point: Point, scan: Scan) -> None:
        stage, [axis] = self.loop.first, self.inner.axes
        dtype = stage.tensor.dtype.widened
        fold = Fold(scan.combine.name, scan.identity, dtype)
        total = point.code.variable(fold.identity, INT64._replace(dtype=dtype, lanes=point.lanes))
        with point.code.loop(0, point.index(axis.extent)) as position:
            here = point.at(axis, position).bind(self.loop.bindings[stage])
            before = total.get()
            if scan.factor is not None:
                factor = here.value(scan.factor)
                before = point.code.select(point.code.compare("eq", factor, 0), 0, before * factor)
            total.set(fold(before, here.value(scan.value)))
            finish_stage(here, stage, total.get())

    def _sort(self, point: Point, sort: Sort, scratch: Size) -> None:
        code, stage, binding = point.code, self.loop.first, self.loop.bindings[self.loop.first]
        written, read = self.inner.axes[0], self.inner.axes[-1]
        count, work = (
            point.index(read.extent),
            code.offset(point.sweep.private, point.index(scratch)),
        )
        dtype = sort.value.dtype.widened
        sorter = sorters.sorter(self.target, sort, work, count, point.index(written.extent))

        def write(at: Point) -> list[Value]:
            element = sorter.element_of(at.bind(binding).value(sort.value))
            access.write(at, sorter.elements, read.position, element.dtype, element)
            return []

        def finish(at: Point) -> list[Value]:
            found = access.read(at, sorter.results, written.position, sorter.result_dtype)
            finish_stage(at.bind(binding), stage, found.to(stage.tensor.dtype.widened))
            return []

        Loops(vectors_for(read, self.target.lanes(dtype), 1)).run(point, [read], write)
        code.call(sorter.function, work, count, *sorter.arguments)
        Loops(vectors_for(written, self.lanes, 1)).run(point, [written], finish)


def term_of(point: Point, stage: Stage, body: Reduce | Accumulate) -> Value:
    """A contraction that runs as a sum, such as a depthwise convolution, fuses its products."""
    code, value = point.code, body.value
    is_product = isinstance(value, Apply) and value.op.name == "mul"
    if is_product and stage.nodes[-1].op.kind is Kind.CONTRACT:
        assert isinstance(value, Apply)
        return Multiplied(*(code.splat(point.value(x), point.lanes) for x in value.operands))
    return code.splat(point.value(value), point.lanes)


def fold_of(stage: Stage) -> Fold:
    assert isinstance(stage.body, Reduce)
    return Fold(stage.body.combine.name, stage.body.identity, stage.tensor.dtype.widened)


def _accumulate(rows: Sequence[Point], stage: Stage, body: Accumulate) -> None:
    """The rows are neighbours in one chunk."""
    point, x, index = rows[0], stage.tensor, positions(stage.axes)
    starts_chunk = point.index(body.over[0].size % body.chunk).equals(0)
    total = point.code.select(starts_chunk, body.identity, access.load(point, x, index))
    fold = Fold(body.combine.name, body.identity, x.dtype)
    for row in rows:
        total = fold(total, term_of(row, stage, body))
    access.store(point, x, index, total)


def scatter_element(point: Point, stage: Stage, scatter: Scatter) -> None:
    x, index, value = stage.tensor, scatter.target.index, point.value(scatter.value)
    if scatter.combine:
        operands = [access.load(point, x, index), value]
        value = arithmetic.apply(scatter.combine.name, operands, x.dtype, x.dtype)
    access.store(point, x, index, value)


def _vector_last(axes: Sequence[Axis], vector: Axis | None) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis == vector)
