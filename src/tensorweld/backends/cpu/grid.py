"""How a kernel is cut into tasks, once its sizes and the thread count are known.

No cut changes a result's bits: every element is computed by the same instructions either way.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorweld.backends.cpu.target import CACHE_LINE
from tensorweld.fusion import cost
from tensorweld.ir.size import Size

ALL_COLUMNS = 1 << 62
_MOST_TASK_WORK = 1 << 25
"""Ctrl-C is noticed only between tasks."""
_WIDTHS_TRIED = 4


class Launch(NamedTuple):
    """A parallel loop over `groups` x row tiles x column chunks, ending in a barrier.

    A task runs `sweep_count` sweeps from `first_sweep` on. Its rows are a tile of one group's
    `period` rows, counted across groups. If `shared`, all tasks get one tile buffer for all rows
    (origin 0), whose contents last until the kernel's next launch. Otherwise each thread has one
    for the task's rows (origin at its first row, capacity `tile_rows`).
    """

    first_sweep: int
    sweep_count: int
    groups: int
    period: int
    tile_rows: int
    columns: int
    column_chunk: int
    threads: int
    shared: int
    private_bytes: int
    tile_bytes: int

    @property
    def own_bytes(self) -> int:
        """A thread's tile buffer, unless that is shared, and then its private part."""
        return self.private_bytes + (0 if self.shared else self.tile_bytes)


class SweepShape(NamedTuple):
    work_per_row: Size
    """In vector instructions, times 8."""
    row_step: Size
    """Tiles should be a multiple of this."""
    private_bytes: Size
    private_bytes_per_row: Size = 0
    columns: Size = 1
    column_step: int = 0
    """Only a product's columns can be shared out, in multiples of this."""
    packs_right: bool = False
    """A product's right side is not constant, so each task packs what it needs."""


class Bands(NamedTuple):
    """A call runs either a chain or its kernels, by how many tasks the chain could have."""

    tasks: Size
    passed_bytes: Size
    is_chain: int = 0


class Grid(NamedTuple):
    groups: Size
    period: Size
    tile_bytes_per_row: Size
    sweeps: tuple[SweepShape, ...]
    bands: tuple[Bands, ...] = ()
    """One, for a chain and for each of its kernels."""


def sizes_of(grid: Sequence[Any]) -> list[Any]:
    *rows, sweeps, bands = grid
    return [*rows, *itertools.chain(*sweeps, *bands)]


def cut(grid: Sequence[Any], threads: int) -> list[Launch]:
    """`grid` has the fields of a `Grid`, with a number for each size."""
    groups, period, row_bytes, sweeps, bands = grid
    most_tasks = cost.TASKS_PER_THREAD
    for tasks, passed_bytes, is_chain in bands:
        pays = tasks >= 2 * threads and passed_bytes > threads * cost.CPU.cache_bytes
        if pays != is_chain:
            return []
        most_tasks = min(most_tasks, tasks // threads) if is_chain else most_tasks
    cutter = _Cutter(
        groups, period, row_bytes, list(map(_Sweep._make, sweeps)), threads, most_tasks
    )
    return cutter.cut() if groups * period else []


class _Sweep(NamedTuple):
    work_per_row: int
    row_step: int
    private_bytes: int
    private_bytes_per_row: int
    columns: int
    column_step: int
    packs_right: int


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(count: int, step: int) -> int:
    return _ceil_div(count, step) * step


class _Cutter(NamedTuple):
    groups: int
    period: int
    row_bytes: int
    sweeps: list[_Sweep]
    threads: int
    most_tasks: int
    """For each thread."""

    def cut(self) -> list[Launch]:
        """Each thread takes whole tiles through all sweeps, unless the rows are too few."""
        everything = range(len(self.sweeps))
        threads = self.useful_threads(everything)
        if not any(sweep.column_step for sweep in self.sweeps):
            return [self.by_rows(everything, shared=False)]
        fewest, most = self.product_rows(everything)
        tiles = self.tiles_of(self.rows_for_a_thread())
        if tiles >= max(self.useful_threads(range(n, n + 1)) for n in everything):
            threads = min(threads, tiles)  # No sweep alone has work for more.
        if tiles < threads or self.packs_wide_sides(threads) or self.streams_unevenly(threads):
            return [self.by_columns(n) for n in everything]
        most = min(max(cost.TILE_BYTES // max(self.row_bytes, 1), fewest * 3 // 2), most)
        # Spare tiles let a quick thread help a slow one, but each streams the weights again.
        tasks = min(cost.TILES_PER_THREAD, max(self.tiles_of(fewest) // threads, 1)) * threads
        rows = self.even_rows(most, tasks * (threads > 1), threads)
        return [self.launch(everything, rows, threads, False)]

    def tiles_of(self, rows: int) -> int:
        return self.groups * max(self.period // rows, 1)

    def rows_for_a_thread(self) -> int:
        """With fewer, it is better to share out columns, and pass every result between cores."""
        weights = sum(sweep.work_per_row for sweep in self.sweeps)
        if any(sweep.packs_right for sweep in self.sweeps):
            is_shallow = weights <= cost.SHALLOW_WORK * self.row_bytes
            return cost.OWN_ROWS[1] if is_shallow else cost.PACKING_ROWS[0]
        return cost.OWN_ROWS[weights > cost.CACHED_WEIGHTS]

    def packs_wide_sides(self, threads: int) -> bool:
        """Then threads that share out the columns each pack only their own."""
        if self.groups >= threads or self.row_bytes:
            return False
        products = [sweep for sweep in self.sweeps if sweep.column_step]
        return all(
            x.packs_right and x.columns >= cost.COLUMNS_PER_THREAD * threads for x in products
        )

    def streams_unevenly(self, threads: int) -> bool:
        """Are there a few groups of a few rows, whose long right sides threads can share evenly?"""
        products = [sweep for sweep in self.sweeps if sweep.column_step]
        is_uneven = self.groups % threads and self.groups < cost.TASKS_PER_THREAD * threads
        is_long = all(x.packs_right and x.columns > x.column_step for x in products)
        return bool(is_uneven) and self.period <= cost.STREAMING_ROWS and is_long

    def product_rows(self, sweeps: range) -> tuple[int, int]:
        packs = any(self.sweeps[n].packs_right for n in sweeps)
        return cost.PACKING_ROWS if packs else cost.PRODUCT_ROWS

    def useful_threads(self, sweeps: range) -> int:
        return min(self.threads, self.shares(sweeps))

    def shares(self, sweeps: range) -> int:
        def rows(x: _Sweep) -> int:
            fetching = cost.STREAMING_ROWS if x.packs_right else cost.FETCHING_ROWS
            return max(self.period, fetching if x.packs_right or x.column_step else 1)

        chosen = (self.sweeps[n] for n in sweeps)
        work = self.groups * sum(x.work_per_row * rows(x) for x in chosen) // 8
        return max(work // cost.WORK_PER_THREAD, 1)

    def tasks(self, sweeps: range, most_per_thread: int) -> int:
        """Spare tasks even out the threads, but tiny ones cost more to hand over than to do."""
        threads = self.useful_threads(sweeps)
        return threads * min(most_per_thread, self.shares(sweeps) // threads)

    def even_rows(self, most: int, tasks: int, threads: int) -> int:
        """Rows for at least `tasks` tiles of nearly one size, which `threads` can share evenly."""
        tiles = max(_ceil_div(self.period, most), _ceil_div(tasks, self.groups))
        if self.groups < threads and tiles > 1:
            tiles = _round_up(tiles, threads)
        step = max(sweep.row_step for sweep in self.sweeps if sweep.column_step)
        rows = _ceil_div(self.period, tiles)
        # With few tiles, rounding up would leave the thread that has the last one waiting.
        is_few = tiles <= cost.TILES_PER_THREAD * threads and rows >= 4 * step
        return rows if is_few else _round_up(rows, step)

    def by_rows(self, sweeps: range, shared: bool) -> Launch:
        threads = self.useful_threads(sweeps)
        tasks = self.tasks(sweeps, self.most_tasks) if threads > 1 else 1
        rows = _ceil_div(self.period, _ceil_div(tasks, self.groups))
        work_per_row = sum(self.sweeps[n].work_per_row for n in sweeps)
        rows = min(rows, max(8 * _MOST_TASK_WORK // max(work_per_row, 1), 1))
        if self.row_bytes and not shared:
            rows = min(rows, max(cost.TILE_BYTES // 4 // self.row_bytes, 1))
        step = max(self.sweeps[n].row_step for n in sweeps)
        return self.launch(sweeps, _round_up(rows, step), threads, shared)

    def by_columns(self, position: int) -> Launch:
        sweep, alone = self.sweeps[position], range(position, position + 1)
        if not sweep.column_step:
            return self.by_rows(alone, shared=True)
        threads, steps = self.useful_threads(alone), _ceil_div(sweep.columns, sweep.column_step)
        # Each task evaluates a computed left side for itself, so then there should be few.
        packs_left = sweep.private_bytes_per_row > 1024
        tasks = self.tasks(alone, 2 if packs_left else cost.TASKS_PER_THREAD)

        def longest_chain(task: tuple[int, int]) -> int:
            rows, chunk = task
            count = self.groups * _ceil_div(self.period, rows) * _ceil_div(sweep.columns, chunk)
            right = cost.STREAMING_ROWS if sweep.packs_right else cost.FETCHING_ROWS
            left = cost.PACKING_COLUMNS if packs_left else cost.FETCHING_ROWS
            return _ceil_div(count, threads) * (rows + right) * (chunk + left)

        def shapes() -> Iterator[tuple[int, int]]:
            """From the tallest tasks down. More threads want more of them, and squarer ones."""
            most, fewest = self.product_rows(alone)[1] * 3 // 2, _ceil_div(2 * threads, steps or 1)
            for halvings in range(max((threads - 1).bit_length(), 1)):
                rows = self.even_rows(most, fewest * (threads > 1) << halvings, 1)
                chunks = _ceil_div(tasks, self.groups * _ceil_div(self.period, rows))
                widest = max(_ceil_div(steps, chunks), 1)
                for width in range(widest, (widest - 1) // 2, -1)[:_WIDTHS_TRIED]:
                    yield rows, width * sweep.column_step

        rows, chunk = min(shapes(), key=longest_chain)
        launch = self.launch(alone, rows, threads, shared=True)
        return launch._replace(columns=max(sweep.columns, 1), column_chunk=chunk)

    def launch(self, sweeps: range, rows: int, threads: int, shared: bool) -> Launch:
        rows = min(rows, self.period)
        chosen = [self.sweeps[n] for n in sweeps]
        private = max(sweep.private_bytes + rows * sweep.private_bytes_per_row for sweep in chosen)
        tile = self.row_bytes * (self.groups * self.period if shared else rows)
        return Launch(
            sweeps.start,
            len(sweeps),
            self.groups,
            self.period,
            rows,
            ALL_COLUMNS,
            ALL_COLUMNS,
            threads,
            int(shared),
            _round_up(private, CACHE_LINE),
            _round_up(tile, CACHE_LINE),
        )
