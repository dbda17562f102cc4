"""Groups of stages that share their rows, and whether two of them may become one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorweld.ir.element import Load
from tensorweld.ir.size import Size, product
from tensorweld.kernel.stage import Dim, Stage

Selection: TypeAlias = list[tuple[int, ...]]
"""New dims, each as the old dims that it merges. An old dim that is left out becomes inner."""


@dataclass(eq=False)
class Group:
    """A kernel in the making."""

    position: int
    region: int | None
    rows: dict[Stage, tuple[Dim, ...]]
    dims: tuple[Size, ...]
    points: int
    """Of its largest stage, typically."""
    elements: int
    """Of its largest result, typically."""
    product: Stage | None
    """One of its contractions. They all change their right side along the same dims."""
    only_maps: bool
    is_partial: bool
    """It is the first half of a long reduction."""
    is_lazy: bool
    """It is a product that computes only the rows that are needed."""
    accumulates: bool
    """Its rows add to totals, so they stay as they are and run in order."""
    sealed: bool = False
    is_anchored: bool = False
    """It reads memory that the next kernel overwrites, so it cannot run later."""
    outside_readers: set[Stage] = field(default_factory=set)

    def selected_dims(self, selection: Selection) -> tuple[Size, ...]:
        return tuple(product(self.dims[dim] for dim in merged) for merged in selection)

    def selected_rows(self, stage: Stage, selection: Selection) -> tuple[Dim, ...]:
        old = self.rows[stage]
        return tuple(tuple(axis for dim in merged for axis in old[dim]) for merged in selection)

    def keeps_all(self, selection: Selection) -> bool:
        return sum(map(len, selection)) == len(self.dims)

    def select(self, selection: Selection) -> None:
        if selection != [(dim,) for dim in range(len(self.dims))]:
            self.rows = {stage: self.selected_rows(stage, selection) for stage in self.rows}
            self.dims = self.selected_dims(selection)

    def batch_dims(self, selection: Selection) -> tuple[bool, ...] | None:
        """Along which new dims its products change their right side.

        None if they would lose rows that share one, which is where a product's speed comes from.
        """
        assert self.product
        changing, rows = self.product.batch_axes, self.selected_rows(self.product, selection)
        batch = tuple(not changing.isdisjoint(dim) for dim in rows)
        sharing = {axis for dim, flag in zip(rows, batch, strict=True) if not flag for axis in dim}
        return batch if sharing == set(self.product.independent_axes) - changing else None


class Match(NamedTuple):
    """The rows that two groups can share: the same new dims, as each would select them."""

    first: Selection
    second: Selection


def match_rows(
    producer: Group, consumer: Group, reader: Stage, links: Sequence[tuple[Stage, Load]]
) -> Match:
    """The dims in which `reader` loads the producer's stages only at its own position."""
    own = consumer.rows[reader]
    pairs: list[tuple[tuple[int, ...], Dim]] = []
    start = 0
    while start < len(producer.dims):
        # A reshape may have merged several of the producer's dims into one of the reader's axes.
        for stop in range(start + 1, len(producer.dims) + 1):
            run = tuple(range(start, stop))
            found = {_reading_axes(producer, stage, load, run) for stage, load in links}
            if len(found) == 1 and (axes := found.pop()):
                pairs.append((run, axes))
                start = stop - 1
                break
        start += 1

    match, taken = Match([], []), set[int]()
    while pairs:
        for count in range(1, len(pairs) + 1):
            axes = tuple(axis for _, part in pairs[:count] for axis in part)
            dims = tuple({n: None for axis in axes for n, dim in enumerate(own) if axis in dim})
            if axes == tuple(axis for n in dims for axis in own[n]) and taken.isdisjoint(dims):
                match.first.append(tuple(dim for run, _ in pairs[:count] for dim in run))
                match.second.append(dims)
                taken.update(dims)
                del pairs[: count - 1]
                break
        del pairs[0]
    return match


def match_siblings(first: Group, second: Group) -> Match | None:
    """Rows for two groups that do not depend on each other, if neither has to give any up."""
    if first.dims == second.dims:
        same = [(dim,) for dim in range(len(first.dims))]
        return Match(list(same), list(same))
    if first.dims and second.dims and product(first.dims) == product(second.dims):
        whole = [[tuple(range(len(group.dims)))] for group in (first, second)]
        return Match(*whole) if 1 in (len(first.dims), len(second.dims)) else None
    return None


def _reading_axes(group: Group, stage: Stage, load: Load, run: tuple[int, ...]) -> Dim | None:
    [dim] = group.selected_rows(stage, [run])
    return stage.axes_read_along(dim, load)
