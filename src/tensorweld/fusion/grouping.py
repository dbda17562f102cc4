"""The second half of fusion: which stages share a kernel.

Each stage starts as a group of its own at the end of the order, and then tries to merge with the
groups that it reads. A merged group takes the place of one of the two, and only where nothing in
between depends on the one that moves, so no merge can close a cycle.
"""

import itertools
from collections import defaultdict

from tensorweld.fusion.cost import SMALLER, STRIP, CostModel
from tensorweld.fusion.groups import Group, Match, Selection, match_rows, match_siblings
from tensorweld.ir.element import Accumulate, Contract, Load, Scatter
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import product
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import HostStep, Stage
from tensorweld.kernel.traverse import loads_in, lookups_in

_UNFINISHED = "a write, a partial sum or a host step needs its loop to finish first"


def _rows_at_once(group: Group, kept: Selection) -> int:
    """Rows that lie side by side in memory must be walked a strip at a time."""
    side_by_side = any(len(group.dims) - 1 in merged for merged in kept)
    return STRIP if side_by_side and not group.product else 1


class Grouper:
    def __init__(self, model: CostModel, layouts: Layouts, fuse: bool) -> None:
        self.machine, self.typical = model.machine, model.typical
        self.layouts, self.fuse = layouts, fuse
        self.stage_of: dict[Tensor, Stage] = {}
        self.group_of: dict[Stage, Group] = {}
        self.hosts: list[tuple[int, HostStep]] = []
        self.reasons: dict[tuple[Tensor, Stage], str] = {}
        """Why a stage is not in the kernel of a tensor that it reads."""
        self._positions = itertools.count()
        self._last_reader: dict[Tensor, Stage] = {}
        self._readers: dict[Tensor, list[Stage]] = defaultdict(list)
        self._last_leaf: Stage | None = None

    def add_host(self, call: HostStep, reads: list[Tensor]) -> None:
        self.hosts.append((next(self._positions), call))
        for x in reads:
            if x in self.stage_of:
                self.group_of[self.stage_of[x]].sealed = True

    def anchor_readers(self, x: Tensor) -> None:
        for group in map(self.group_of.__getitem__, self._readers.pop(x, ())):
            group.sealed = group.is_anchored = True

    def add(self, stage: Stage, region: int | None, sealed: bool, is_leaf: bool) -> None:
        """A sealed stage is the last of its kernel. A leaf is an output that nothing reads."""
        group = self.start_group(stage, region)
        read = [self.stage_of[x] for x in stage.reads if x in self.stage_of]
        producers = sorted({self.group_of[x] for x in read}, key=lambda g: -g.position)
        for x in stage.reads:
            self._readers[x].append(stage)
        for producer in producers:
            producer.outside_readers.add(stage)
        self.stage_of[stage.tensor], self.group_of[stage] = stage, group
        earliest = max([-1, *(g.position for g in producers), *(n for n, _ in self.hosts[-1:])])
        for producer in producers:
            if reason := self.try_merge(producer, stage, earliest):
                mine = (x.tensor for x in read if self.group_of[x] is producer)
                self.reasons.update({(x, stage): reason for x in mine})
        if len(self.group_of[stage].rows) == 1:
            self.try_siblings(stage, earliest, is_leaf)
        self.group_of[stage].sealed |= sealed

    def start_group(self, stage: Stage, region: int | None) -> Group:
        axes = stage.independent_axes
        accumulates = isinstance(stage.body, Accumulate)
        if not isinstance(stage.body, Scatter | Accumulate):
            axes = self.layouts.in_memory_order(stage, axes)
        elif isinstance(stage.body, Scatter) and not lookups_in(index := stage.body.target.index):
            axes = self.layouts.in_reading_order([Load(stage.tensor, index)], axes)
        return Group(
            next(self._positions),
            region,
            rows={stage: tuple((axis,) for axis in axes)},
            dims=tuple(axis.extent for axis in axes),
            points=self.typical(stage.points),
            elements=self.typical(stage.tensor.size),
            product=stage if isinstance(stage.body, Contract) else None,
            only_maps=stage.is_map,
            is_partial=stage.tensor.node is None and not accumulates,
            accumulates=accumulates,
            is_lazy=stage.needed is not None,
            sealed=isinstance(stage.body, Scatter),
        )

    def try_merge(self, producer: Group, stage: Stage, earliest: int) -> str | None:
        """Merge a stage's group with one that it reads, or say why not."""
        consumer = self.group_of[stage]
        if reason := self.forbidden(producer, consumer):
            return reason
        loads = [(self.stage_of.get(load.tensor), load) for load in stage.loads]
        links = [(source, load) for source, load in loads if source and source in producer.rows]
        if any(isinstance(source.body, Accumulate) for source, _ in links):
            return _UNFINISHED
        right = loads_in(stage.body.right) if isinstance(stage.body, Contract) else []
        if any(load in right for _, load in links):
            return "it is the right side of a product, so every row needs all of it"
        if len(consumer.rows) == 1 and producer.position >= earliest:
            position = producer.position
        elif producer.outside_readers == {stage}:
            position = consumer.position
        else:
            return "another kernel must run in between, so fusing would close a cycle"
        match = match_rows(producer, consumer, stage, links)
        reason = self.unprofitable(producer, consumer, match)
        if reason := reason or self.outgrows_registers(producer, consumer, stage):
            return reason
        producer.outside_readers.remove(stage)
        self.merge(producer, consumer, match, position)
        return None

    def try_siblings(self, stage: Stage, earliest: int, is_leaf: bool) -> None:
        """Join a kernel that reads the same large input, or that ends in outputs of this shape."""
        group = self.group_of[stage]
        streamed = loads_in(stage.body.left) if isinstance(stage.body, Contract) else stage.loads
        rows = self.typical(product(group.dims))
        large = [x.tensor for x in streamed if self.typical(x.tensor.size) >= rows > 0]
        candidates = [self._last_reader.get(x) for x in large if x.value is None]
        if is_leaf and stage.is_map:
            candidates.append(self._last_leaf)
            self._last_leaf = stage
        self._last_reader.update(dict.fromkeys(large, stage))
        for sibling in (self.group_of[x] for x in candidates if x):
            if sibling.position <= earliest or self.forbidden(sibling, group, are_siblings=True):
                continue
            if bool(sibling.product) != bool(group.product):
                continue
            match = match_siblings(sibling, group)
            if match and not self.unprofitable(sibling, group, match):
                self.merge(sibling, group, match, sibling.position)
                return

    def forbidden(self, first: Group, second: Group, are_siblings: bool = False) -> str | None:
        if not self.fuse:
            return "fusion is turned off"
        if first.region != second.region:
            return "it crosses the border of a region"
        if first.is_lazy or second.is_lazy:
            return "a product that skips the rows that `where` does not take has a loop of its own"
        if (first.sealed or second.sealed) and not (
            are_siblings and first.is_partial and second.is_partial
        ):
            return _UNFINISHED
        if (first.accumulates and second.product) or (second.accumulates and first.product):
            return "a sum down columns cuts the rows into chunks that are not a product's tiles"
        return None

    def unprofitable(self, first: Group, second: Group, match: Match) -> str | None:
        sides = list(zip((first, second), match, strict=True))
        batches = {group.batch_dims(selection) for group, selection in sides if group.product}
        if None in batches:
            return "the reader needs rows from across a product's tiles"
        if len(batches) > 1:
            return "the two products are batched differently, so no tile suits both"
        narrowed = [group for group, selection in sides if not group.keeps_all(selection)]
        if any(group.accumulates for group in narrowed):
            return "a sum down columns takes its matrix a row at a time"
        points = max((group.points for group in narrowed), default=0)
        if points <= self.machine.serial_points or first.region:
            return None
        if second in narrowed and first.points * SMALLER <= second.elements and not first.product:
            return "it is far smaller than its reader, and is computed once ahead of it"
        if second in narrowed and second.is_partial:
            return "its reader is a long sum, which walks it in chunks of its own"
        rows = self.typical(product(first.selected_dims(match.first)))
        if rows < self.machine.parallel_rows:
            return f"the reader needs so much of it at once that only {rows} tile(s) would be left"
        elements = max(
            group.elements * _rows_at_once(group, kept)
            for group, kept in sides
            if group in narrowed
        )
        if not self.machine.caches(elements / rows):
            return "the part that the reader needs at once would not stay in cache"
        return None

    def outgrows_registers(self, producer: Group, consumer: Group, reader: Stage) -> str | None:
        """A product that no tile holds is computed again by each pass, so it must be shallow."""
        widest = self.machine.widest_tile
        if not widest or max(producer.points, consumer.points) <= self.machine.serial_points:
            return None

        def exceeds(group: Group) -> tuple[bool, bool]:
            if not group.product or not isinstance(body := group.product.body, Contract):
                return False, False
            columns = group.product.tensor.shape[body.column]
            return self.typical(columns) > widest, self.typical(group.product.depth) > widest

        def folds(group: Group) -> bool:
            return not group.only_maps and not group.product

        (wide, deep), (reader_wide, _) = exceeds(producer), exceeds(consumer)
        multiplies = isinstance(reader.body, Contract)
        if reader_wide and (multiplies or folds(producer)):
            return "each block of a wide product's columns would compute it again"
        if deep and (multiplies or (wide and folds(consumer))):
            return "the reader needs whole rows of a deep product, which no tile's registers hold"
        return None

    def merge(self, first: Group, second: Group, match: Match, position: int) -> None:
        first.select(match.first)
        second.select(match.second)
        kept, gone = (first, second) if len(first.rows) >= len(second.rows) else (second, first)
        kept.rows.update(gone.rows)
        self.group_of.update(dict.fromkeys(gone.rows, kept))
        kept.position = position
        kept.points = max(kept.points, gone.points)
        kept.elements = max(kept.elements, gone.elements)
        kept.product = kept.product or gone.product
        kept.only_maps &= gone.only_maps
        kept.accumulates |= gone.accumulates
        kept.outside_readers |= gone.outside_readers
