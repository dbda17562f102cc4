"""The graph of kernels as SVG: one row for each, in order, with long edges in lanes beside them.

A plan is mostly a chain with skips, for which this reads better than a general layout.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.report.records import KernelReport

_LANE_WIDTH = 12
# Edges that find no lane free are left to the links in the text, which keeps the page linear.
_MOST_LANES = 24
_DOT_MARGIN = 14
# The height at which a kernel's dot stands in its row: level with its title.
_DOT_HEIGHT = 22


class Strand(NamedTuple):
    """The line from a kernel down to the last that reads its results."""

    lane: int
    first: int
    readers: frozenset[int]
    last: int


def readers_of(kernels: Sequence[KernelReport]) -> list[set[int]]:
    """For each kernel, the later kernels that read what it writes."""
    writers: dict[str, int] = {}
    readers: list[set[int]] = [set() for _ in kernels]
    for position, kernel in enumerate(kernels):
        for value in kernel.inputs:
            if value.name in writers:
                readers[writers[value.name]].add(position)
        writers.update((value.name, position) for value in kernel.outputs)
    return readers


def strands_by_row(kernels: Sequence[KernelReport]) -> list[list[Strand]]:
    """The strands that touch each row. Lane 0 joins neighbours, and others are reused once free."""
    rows: list[list[Strand]] = []
    passing: list[Strand] = []
    free = list(range(1, _MOST_LANES + 1))
    for position, readers in enumerate(readers_of(kernels)):
        passing = [strand for strand in passing if strand.last >= position]
        row = list(passing)
        if position + 1 in readers:
            row.append(Strand(0, position, frozenset([position + 1]), position + 1))
        if free and (distant := frozenset(readers - {position + 1})):
            row.append(Strand(heapq.heappop(free), position, distant, max(distant)))
        for strand in passing:
            if strand.last == position and strand.lane:
                heapq.heappush(free, strand.lane)
        rows.append(passing := row)
    return rows


def draw_rows(kernels: Sequence[KernelReport]) -> list[str]:
    """An SVG for each kernel. They stretch to their rows, so the lines join at any height."""
    rows = strands_by_row(kernels)
    lanes = max((strand.lane for row in rows for strand in row), default=0)
    centre = lanes * _LANE_WIDTH + _DOT_MARGIN
    return [
        f'<svg width="{centre + _DOT_MARGIN}" aria-hidden="true">'
        + "".join(
            shape
            for strand in row
            for shape in _shapes(strand, position, centre - strand.lane * _LANE_WIDTH, centre)
        )
        + f'<circle cx="{centre}" cy="{_DOT_HEIGHT}" r="5"/></svg>'
        for position, row in enumerate(rows)
    ]


def _shapes(strand: Strand, row: int, x: int, centre: int) -> Iterator[str]:
    def line(top: int, bottom: int | str) -> str:
        return f'<line class="l{strand.lane % 6}" x1="{x}" x2="{x}" y1="{top}" y2="{bottom}"/>'

    def curve(end: int) -> str:
        path = f"M{centre} {_DOT_HEIGHT}Q{x} {_DOT_HEIGHT} {x} {end}"
        return f'<path class="l{strand.lane % 6}" d="{path}"/>'

    if row == strand.first:
        yield curve(2 * _DOT_HEIGHT) + line(2 * _DOT_HEIGHT, "100%")
    elif row < strand.last:
        yield line(0, "100%")
    if row in strand.readers:
        yield curve(0)
