"""The schedule for maps, reductions, scans, sorts and scatters: a row at a time.

Vectors run either along a loop within the row, or across neighbouring rows, whichever suits the
memory. A kernel of maps alone is the second case with nothing inside the row.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from tensorweld.backends.cpu.elements.loops import (
    Loops,
    Vectors,
    run_segments,
    unroll_for,
    vectors_for,
)
from tensorweld.backends.cpu.elements.nests import Role, bound, rim_of, shape_nest
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.elements.storage import (
    ORIGIN,
    ROW,
    Scratch,
    Storage,
    Sweep,
    SweepCode,
    round_up,
)
from tensorweld.backends.cpu.grid import SweepShape
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.backends.cpu.rows import compaction
from tensorweld.backends.cpu.rows.bundles import BUNDLED_ROWS, Bundle, run_in_bundles
from tensorweld.backends.cpu.rows.neighbours import Window, run_neighbours
from tensorweld.backends.cpu.rows.row_loops import (
    RowLoop,
    ShapedLoop,
    form_loops,
    lanes_for,
    stage_probes,
    walks_one_row,
)
from tensorweld.backends.cpu.rows.sorters import scratch_bytes
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.fusion.cost import (
    BYTES_AHEAD,
    CPU,
    MEMORY_BYTES_AHEAD,
    STREAMS_FOLLOWED,
    UNCACHED_BYTES,
)
from tensorweld.ir.element import (
    Accumulate,
    Axis,
    Expr,
    Load,
    Reduce,
    Sort,
    axes_over,
    extents,
    flatten,
    positions,
)
from tensorweld.ir.node import Kind, Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, maximum, product, split_linear, substitute
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import lookups_in

_LIGHT, _SHORTEST_SIDE = 40, 32
_MOST_BUNDLED_COST = 150
_CROWDED_BYTES = range(512, 3072)
"""Such rows share pages, where the processor follows only one stream from memory well."""


class RowSweep:
    def __init__(
        self,
        stages: Sequence[Stage],
        storage: Storage,
        target: Target,
        windows: Mapping[Stage, Window],
    ) -> None:
        self.stages, self.storage, self.target = stages, storage, target
        dims = storage.kernel.dims
        axes = axes_over(dims, "p")
        self.row: dict[Atom, Size] = {ROW: flatten(positions(axes), dims) - ORIGIN.size}
        self.loops = form_loops(stages, storage, positions(axes))
        local = {
            stage.tensor: Scratch(stage, storage.inner_axes(stage), 0)
            for stage in stages
            if not storage.keeps(stage.tensor)
        }
        trial = storage.with_scratch(local)
        probes = [
            [
                p
                for x, binding in loop.bindings.items()
                for p in bound(stage_probes(x, trial), binding, self.row)
            ]
            for loop in self.loops
        ]
        self.rows = shape_nest(
            [a for a in axes if a.extent != 1], [p for part in probes for p in part]
        )
        self.shaped = [
            ShapedLoop(loop, bound(part, *self.rows.bindings), storage, target)
            for loop, part in zip(self.loops, probes, strict=True)
        ]
        self.row_index = positions(axes)
        self.windows = {
            x.tensor: windows[x] for x in stages if x in windows and self._slides(windows[x])
        }
        self.neighbours = min((x.neighbours for x in self.windows.values()), default=1)
        self.across = None if self.windows else self._vectors_across_rows()
        self.in_squares = self._reads_across_lines()
        self.in_bundles = not self.across and self._multiplies_by_vectors()
        if self.in_bundles:
            self._prefetch_bundles()
        elif self.in_squares:
            lanes = lanes_for(stages, target)
            self.across = Vectors(self.rows.axes[-1], lanes, lanes)
        elif self.across:
            self._prefetch_strips()
            self._prefetch_from_memory()
        else:
            self._prefetch_for_idle_loops()

    def _slides(self, window: Window) -> bool:
        """Do the rows run along the window's pixels?"""
        pixel = self.storage.kernel.bind_rows(window.stage, self.row_index).get(window.pixel, 0)
        along = reduce(substitute, self.rows.bindings, pixel)
        is_private = not self.storage.keeps(window.stage.tensor)
        return is_private and [along] == [x.size for x in self.rows.axes[-1:]]

    def _reads_across_lines(self) -> bool:
        """Is this a whole kernel of light maps, with an operand that is transposed in memory?"""
        loop, typical = self.shaped[0], self.storage.layouts.typical
        alone = len(loop.loop.bindings) == len(self.storage.kernel.stages)
        alone &= not self.storage.traits.banded
        if not alone or loop.loop.inner or loop.loop.outer or not loop.loop.first.is_map:
            return False
        if len(self.rows.axes) < 2 or loop.loop.operations > _LIGHT:
            return False
        turned, last = self.rows.axes[-2:]
        if min(typical(turned.extent), typical(last.extent)) < _SHORTEST_SIDE:
            return False
        offsets = (x.size for x in loop.probes if x.role is Role.ADDRESS)
        return any(split_linear(x, turned)[0] == 1 and last in atoms_of(x) for x in offsets)

    def _multiplies_by_vectors(self) -> bool:
        """Are there products with vectors or totals of columns, in plain loops along long rows?"""
        stages = self.stages
        if not self.rows.axes or self.storage.kernel.has_products or self._private_scratch()[0]:
            return False
        if not all(isinstance(x.body, Expr | Reduce | Accumulate) for x in stages):
            return False
        if sum(x.cost for x in stages) > _MOST_BUNDLED_COST:
            return False
        for loop in self.shaped:
            axes = loop.inner.axes
            varies = any(isinstance(x, Axis) for axis in axes for x in atoms_of(axis.extent))
            if loop.loop.outer or varies or (axes and axes != (loop.best_axis,)):
                return False
        return any(
            self._gains_by_bundles(x, loop) for loop in self.shaped for x in loop.loop.bindings
        )

    def _gains_by_bundles(self, stage: Stage, loop: ShapedLoop) -> bool:
        row_bytes = loop.points * stage.tensor.dtype.itemsize
        if not isinstance(stage.body, Accumulate):
            return stage.nodes[-1].op.kind is Kind.CONTRACT and row_bytes >= _CROWDED_BYTES.stop
        is_far = loop.typical(stage.depth) * row_bytes >= UNCACHED_BYTES
        return not (is_far and int(row_bytes) in _CROWDED_BYTES)

    def _prefetch_bundles(self) -> None:
        """So that memory never idles, each loop along the rows fetches a part of the next ones.

        The first loop fetches the last part, just ahead of reading it.
        """
        loops, typical = [x for x in self.shaped if x.loop.inner], self.storage.layouts.typical
        along, *others = loops[0].loop.inner
        loops = [x for x in loops if x.loop.inner == (along,) and not others]
        for x, offset in self._far_accesses(loops[0].loop) if len(loops) > 1 else ():
            if typical(x.nbytes) < UNCACHED_BYTES or split_linear(offset, along)[0] != 1:
                continue
            for part, loop in enumerate([*loops[1:], loops[0]]):
                at = (along.size + part * along.extent) // len(loops)
                at += BUNDLED_ROWS * along.extent * (loop is not loops[0])
                loop.prefetches[x] = substitute(
                    offset, {along: at + BYTES_AHEAD // x.dtype.itemsize}
                )

    def _prefetch_for_idle_loops(self) -> None:
        """Let the busiest loop of a row fetch for the others, which would only wait on memory."""
        busiest = max(self.shaped, key=lambda loop: loop.points * loop.loop.operations)
        length, before = product(extents(busiest.loop.inner)), True
        for loop in self.loops:
            before &= loop is not busiest.loop
            if loop is not busiest.loop and not loop.outer and loop.inner == busiest.loop.inner:
                for x, offset in self._far_accesses(loop):
                    busiest.prefetches.setdefault(x, offset + length * before)

    def _prefetch_strips(self) -> None:
        """A loop down a strip of columns walks more streams than the processor can follow."""
        fetched: set[Tensor] = set()
        for loop in self.shaped:
            if loop.points > STREAMS_FOLLOWED:
                for x, offset in self._far_accesses(loop.loop):
                    if x not in fetched:
                        fetched.add(x)
                        loop.prefetches[x] = offset + BYTES_AHEAD // x.dtype.itemsize

    def _prefetch_from_memory(self) -> None:
        """Maps over arrays that no cache holds gain a tenth by asking before the processor does."""
        loop, typical = self.shaped[0], self.storage.layouts.typical
        if len(self.shaped) == 1 and not loop.loop.inner + loop.loop.outer:
            far = dict(self._far_accesses(loop.loop))
            if sum(typical(x.nbytes) for x in far) >= UNCACHED_BYTES:
                loop.prefetches = {
                    x: at + MEMORY_BYTES_AHEAD // x.dtype.itemsize for x, at in far.items()
                }

    def _far_accesses(self, loop: RowLoop) -> Iterator[tuple[Tensor, Size]]:
        """Where a loop reads and writes tensors that are too large to be in the cache."""
        storage = self.storage
        for stage, binding in loop.bindings.items():
            own = [Load(stage.tensor, positions(stage.axes))] * (not loop.holds(stage))
            for load in (*stage.loads, *own):
                x = load.tensor
                in_memory = x in storage.kernel.inputs or x in storage.kernel.stored
                large = storage.layouts.typical(x.nbytes) >= CPU.cache_bytes
                offset = storage.offset(x, load.index)
                # A scatter's loop does not run over the axes of its result.
                is_walked = all(a in binding for a in atoms_of(offset) if isinstance(a, Axis))
                if in_memory and large and is_walked and not lookups_in(load.index):
                    yield x, substitute(offset, binding)

    def _vectors_across_rows(self) -> Vectors | None:
        if not self.rows.axes or any(map(walks_one_row, self.stages)):
            return None
        axis = self.rows.axes[-1]
        within = sum(loop.cost_along(loop.best_axis) for loop in self.shaped)
        if sum(loop.cost_along(axis) for loop in self.shaped) >= within:
            return None
        operations = sum(
            loop.loop.operations
            * self.storage.layouts.typical(product(a.extent for a in loop.unrolled(axis)))
            for loop in self.shaped
        )
        gathers = any(loop.cost_along(axis) > loop.cost_along(None) / 3 for loop in self.shaped)
        unroll = 1 if gathers else unroll_for(operations)
        vectors = vectors_for(axis, lanes_for(self.stages, self.target), unroll)
        return vectors._replace(rim=rim_of(axis, [x for loop in self.shaped for x in loop.probes]))

    def _private_scratch(self) -> tuple[dict[Tensor, Scratch], Size]:
        """Room for the results that a later loop of the same row reads."""
        loop_of = {stage.tensor: loop for loop in self.loops for stage in loop.bindings}
        crossing = {
            x
            for stage in self.stages
            for x in stage.reads
            if loop_of.get(x) is not loop_of[stage.tensor]
        }
        scratch: dict[Tensor, Scratch] = {}
        used: Size = 0
        for stage in self.stages:
            x = stage.tensor
            if x in crossing and not self.storage.keeps(x) and not loop_of[x].holds(stage):
                lanes = self.across.wide if self.across else 1
                rows = self.neighbours if x in self.windows else 1
                scratch[x] = Scratch(stage, self.storage.inner_axes(stage), used, None, lanes, rows)
                used += round_up(scratch[x].elements * x.dtype.itemsize, CACHE_LINE)
        return scratch, used

    def emit(self) -> Sweep:
        scratch, used = self._private_scratch()
        sweep = SweepCode(self.target, self.storage.with_scratch(scratch))
        paddings = {}
        for window in self.windows.values():
            padding = sweep.code.offset(sweep.private, sweep.size(used))
            paddings[window._replace(neighbours=self.neighbours)] = padding
            used += round_up(window.padding_bytes, CACHE_LINE)

        def one_row(point: Point) -> list[Value]:
            for loop in self.shaped:
                if loop.loop.first.tensor not in self.windows:
                    loop.emit(point, used)
            return []

        def several_rows(point: Point, bundle: Bundle) -> None:
            for loop in self.shaped:
                loop.emit_bundle(point, bundle)

        def segment(point: Point, first: Value, end: Value) -> None:
            run_in_bundles(point, axes[-1], first, end, several_rows)

        start = Point(sweep, (self.row, *self.rows.bindings), {ORIGIN: sweep.origin})
        # Only a kernel without products cuts its tiles where this sweep asks.
        aligned = not (self.storage.kernel.has_products or self.storage.traits.banded)
        loops, axes = Loops(self.across), self.rows.axes
        step: Size = max(self.across.wide, 64) if self.across else 1
        for body in (x.body for x in self.stages if isinstance(x.body, Accumulate)):
            step = maximum(step, body.chunk)
        if self.windows:
            run_neighbours(start, axes, self.row_index, paddings, one_row)
        elif self.in_bundles:
            step = maximum(step, BUNDLED_ROWS)
            run_segments(start, axes, sweep.row, sweep.row_end, segment)
        elif self.in_squares:
            length, step = sweep.code.maximum(sweep.size(axes[-1].extent), 1), 16 * axes[-1].extent
            loops.run_squares(start, axes, (sweep.row // length, sweep.row_end // length), one_row)
        else:
            loops.run_range(start, axes, sweep.row, sweep.row_end, one_row, aligned)

        sorted_lengths = (
            (x.over or x.axes[x.body.axis :])[0].extent
            for x in self.stages
            if isinstance(x.body, Sort)
        )
        private = used + sum(map(scratch_bytes, sorted_lengths))
        private += sum(map(compaction.scratch_bytes, self.stages))
        work = sum(self.storage.kernel.points_per_row(x) * x.cost for x in self.stages)
        return sweep.finish("rows", SweepShape(work, step, private))
