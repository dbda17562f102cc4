"""The cost model: a machine as a few figures, and the tests of what pays that every choice uses.

The figures never depend on the thread count, so neither do the kernels. A warm start imports this.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.kernel.typical import Typical

STRIP = 64
"""Rows that lie side by side in memory are walked this many at a time."""
GATHER_COST, MASKED_COST = 12, 6
"""Of a load whose lanes lie apart, and of one under a mask, in simple operations."""
MOST_PACKING_COST = 8
"""The operations that are worth repeating each time a product's right side is packed."""
TABLE_READS = 64
"""The reads of each element that repay laying a small view out in full."""
SMALLER = 4
"""A loop this many times smaller than its reader is better run ahead of it than inside it."""
SMALLEST_UPDATED, SMALL_SHARE = 1 << 12, 8
"""The elements of a tensor, and how many times its part, that repay a loop for the part alone."""
LARGEST_NESTED_TRIP, LARGEST_NESTED_PRODUCT = 1 << 15, 1 << 18
"""The points of an operation, and of a product of matrices, past which a nest is too plain."""
_FEWEST_ACCUMULATED, _MOST_ACCUMULATED = 16, 256
"""With fewer rows their totals add too much traffic, and with more too much rounding error."""
_PASSED_CACHES, _MOST_REPEATED = 4, 0.03
"""A tensor passes in bands if it would fill the cache so often, and a task repeats so little."""


@dataclass(frozen=True)
class Machine:
    operations_per_second: float
    """Simple operations on single elements."""
    memory_bytes_per_second: float
    cache_bytes_per_second: float
    cache_bytes: int
    """What a tile can keep near the processor."""
    launch_seconds: float
    """The cost of one more loop and its barrier."""
    parallel_rows: int
    """The fewest rows that keep the processors busy."""
    serial_points: int
    """Work up to this many points is not worth sharing out."""
    row_chunk: int
    column_chunk: int
    product_chunk: int
    """The terms in one part of a long sum: along rows, down columns, in a product."""
    widest_tile: int | None = None
    """Where tiles live in registers, how many columns of a product one can hold."""
    skips_rows: bool = False
    """A product can leave out the rows that nothing reads."""
    reads_before_it_writes: bool = False
    """One thread loads and then stores an element, so a loop can replace what it reads."""
    steers: bool = False
    """Loops and branches run on it, and so can work in the memory of their operands."""

    accumulates: bool = False
    """One thread takes a tile's rows in order, so each row can add to the totals of the last."""
    runs_chains: bool = False
    """One thread can take a band of lines through several kernels."""

    def caches(self, elements: float) -> bool:
        """Whether so many elements, of a typical four bytes, stay near the processor."""
        return int(4 * elements) <= self.cache_bytes

    def chunk_down_columns(self, width: int, length: int) -> int | None:
        """The terms in each part of a sum, here and below, or None if it is better left whole."""
        chunk = max(self.column_chunk, self.row_chunk // width // 4)
        # Enough strips of columns that each stay in cache do as well, and can fuse with readers.
        in_strips = self.caches(2 * STRIP * length) and 2 * width >= STRIP * self.parallel_rows
        return None if length < 8 * chunk or in_strips else chunk

    def chunk_to_accumulate(self, width: int, length: int) -> int | None:
        """The rows that add to one row of totals, which stays in cache beside them."""
        if not self.accumulates or width < STRIP // 2 or not self.caches(4 * width):
            return None
        if length < _FEWEST_ACCUMULATED * self.parallel_rows:
            return None
        chunk = min(max(length // (2 * self.parallel_rows), _FEWEST_ACCUMULATED), _MOST_ACCUMULATED)
        return 1 << chunk.bit_length() - 1

    def chunk_along_rows(self, rows: int, length: int) -> int | None:
        return self.row_chunk if rows < self.parallel_rows and length > 2 * self.row_chunk else None

    def chunk_of_product(self, rows: int, columns: int, depth: int) -> int | None:
        chunk = max(self.product_chunk, 4 * min(rows, columns))
        return chunk if depth >= max(4 * chunk, 16 * max(rows, columns)) else None

    def band_rows(self, rows: int, row_bytes: int, seam: int) -> int | None:
        """For a stencil in place. Its seams cost two passes, so they must be few."""
        band = max(self.cache_bytes // 8 // max(row_bytes, 1), 16 * seam)
        fits = band * row_bytes <= 4 * self.cache_bytes
        is_large = rows * row_bytes > self.cache_bytes and rows >= self.parallel_rows * band
        return band if fits and is_large else None

    def passes_in_bands(self, nbytes: int) -> bool:
        return self.runs_chains and nbytes >= _PASSED_CACHES * self.cache_bytes

    def band_of_chain(
        self, images: int, lines: int, repeated: float, halo_bytes: float, line_bytes: float
    ) -> tuple[int, int] | None:
        """The lines in a step and the fewest in a task, which repeats the work of `repeated`."""
        step = int((self.cache_bytes // 4 - halo_bytes / 2) // max(line_bytes, 1))
        shortest = max(int(repeated / _MOST_REPEATED), 2 * step, 1)
        has_tasks = images * (lines // shortest) >= self.parallel_rows // 2
        return (step, shortest) if step > 0 and has_tasks else None

    def traffic_seconds(self, moved: float) -> float:
        cached = moved <= self.cache_bytes
        return moved / (self.cache_bytes_per_second if cached else self.memory_bytes_per_second)


CPU = Machine(
    operations_per_second=6e10,
    memory_bytes_per_second=2e10,
    cache_bytes_per_second=2e11,
    cache_bytes=1 << 20,
    launch_seconds=1e-6,
    parallel_rows=8,
    serial_points=1 << 16,
    row_chunk=1 << 13,
    column_chunk=32,
    product_chunk=768,
    skips_rows=True,
    reads_before_it_writes=True,
    steers=True,
    accumulates=True,
    runs_chains=True,
)

# How the CPU's threads share a kernel out, and what they fetch ahead.
TILE_BYTES, CACHED_WEIGHTS = CPU.cache_bytes * 3 // 8, CPU.cache_bytes * 4
WORK_PER_THREAD = 12_000
"""Vector instructions that repay waking one more thread."""
TASKS_PER_THREAD, TILES_PER_THREAD, COLUMNS_PER_THREAD = 8, 3, 256
PRODUCT_ROWS = 120, 192
"""The fewest rows that repay streaming a product's right side, and the most that still gain."""
PACKING_ROWS = 192, 576
"""The same, where each tile also has to pack the right side."""
SHALLOW_WORK = 96
"""With so little work for each byte of a tile, passing it between cores costs more than packing."""
STREAMING_ROWS = 8
"""Fetching a variable right side takes as long as multiplying so many rows by it."""
FETCHING_ROWS = 4
"""The same for packed weights, from the second-level cache."""
PACKING_COLUMNS = 32
"""Packing a left side takes as long as multiplying it by so many columns."""
OWN_ROWS = 24, 40
"""The fewest that repay a thread's streaming all weights itself: from the cache, from memory."""
STREAMS_FOLLOWED, BYTES_AHEAD = 16, 256
UNCACHED_BYTES, MEMORY_BYTES_AHEAD = 48 << 20, 1536

GPU = Machine(
    operations_per_second=2e13,
    memory_bytes_per_second=3e12,
    cache_bytes_per_second=5e12,
    cache_bytes=16 << 20,
    launch_seconds=2e-6,
    parallel_rows=64,
    serial_points=1 << 16,
    row_chunk=1 << 13,
    column_chunk=256,
    product_chunk=1024,
    widest_tile=256,
)


class CostModel(NamedTuple):
    machine: Machine
    typical: Typical

    def recomputing_pays(
        self,
        elements: int,
        itemsize: int,
        evaluations: float,
        cost: int,
        bytes_read: float,
        kept_whole: bool = False,
    ) -> bool:
        """Is computing a value wherever it is read cheaper than keeping it, a tile at a time?"""
        machine = self.machine
        each = cost / machine.operations_per_second
        each += bytes_read / max(elements, 1) / machine.cache_bytes_per_second
        keeping = (elements + evaluations) * itemsize / machine.cache_bytes_per_second
        keeping += kept_whole * machine.traffic_seconds(2 * elements * itemsize)
        return (evaluations - elements) * each <= keeping + machine.launch_seconds
