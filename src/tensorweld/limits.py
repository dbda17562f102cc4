"""The limits that docs/limits.md states, and the errors for passing them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld.errors import InputError, UnsupportedError
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Tensor

MOST_THREADS = 256
MOST_NODES = 1_000_000
MOST_UNROLLED = 5_000
"""Of the array operations that one line of a jitted function records."""
MOST_SCALARS = 400
"""Of those that give a scalar, if Python can run the line instead."""
MOST_VALUES = 2_048
"""Of the items other than arrays in a collection that such a function traces."""
MOST_NESTING = 32
MOST_RANK = 48
MOST_CONSTANT_BYTES = 32 << 30
MOST_VALUE_BYTES = 64 << 40
"""Of a value that fusion may never store. It keeps offsets far from overflowing."""
MOST_FOLDED_BYTES = 256 << 20
"""Of a constant that folding makes larger than its operands. Beyond it, each call computes it."""


class OutOfMemory(InputError, MemoryError):
    """An allocation failed, though no stated limit was passed."""


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory(str(error) or "The process is out of memory.") from error


def check_graph(graph: Graph, depth: int = 0) -> None:
    """Refuse a graph that is past a limit, before anything is computed or allocated for it."""
    if depth > MOST_NESTING:
        raise UnsupportedError(f"Subgraphs nest deeper than the limit of {MOST_NESTING}.")
    if len(graph.nodes) > MOST_NODES:
        raise UnsupportedError(
            f"The graph has {len(graph.nodes):,} nodes, over the limit of {MOST_NODES:,}."
        )
    varying = set(graph.inputs)
    for x in graph.inputs:
        _check_value(x, f"The input {x.name!r}", MOST_VALUE_BYTES)
    for node in graph.nodes:
        if varies := node.op.kind is Kind.HOST or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        what = f"The {'value' if varies else 'constant'} at {node.origin!r}"
        for x in node.outputs:
            _check_value(x, what, MOST_VALUE_BYTES if varies else MOST_CONSTANT_BYTES)
        for value in node.attrs.values():
            if isinstance(value, Graph):
                check_graph(value, depth + 1)


def _check_value(x: Tensor, what: str, most_bytes: int) -> None:
    if x.rank > MOST_RANK:
        raise UnsupportedError(f"{what} has {x.rank} axes, over the limit of {MOST_RANK}.")
    nbytes = x.dtype.itemsize * math.prod([abs(n) or 1 for n in x.shape if isinstance(n, int)])
    if nbytes > most_bytes:
        raise UnsupportedError(
            f"{what} is {x.type}, or {in_gibibytes(nbytes)}, over the limit of "
            f"{in_gibibytes(most_bytes)}."
        )


def check_call_memory(nbytes: int, available: int) -> None:
    if nbytes > available:
        raise InputError(
            f"This call needs {in_gibibytes(nbytes)} for its outputs and intermediate values, over "
            f"the limit of {in_gibibytes(available)}, the memory that this process may use. "
            "Pass smaller inputs."
        )


def in_gibibytes(nbytes: int) -> str:
    return f"{min(nbytes, 1 << 200) / 2**30:,.1f} GiB"
