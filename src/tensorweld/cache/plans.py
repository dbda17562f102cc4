"""Plans in the disk cache, named after the graph that the passes gave.

An entry holds no weights: it says how to pack the graph's own.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorweld.cache import store
from tensorweld.errors import TensorweldError
from tensorweld.formats.container import Reader, Writer
from tensorweld.formats.graph_format import Encoder
from tensorweld.formats.plan_format import PACKAGE, PlanDecoder, PlanEncoder
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.pages import pieces
from tensorweld.plan.backend import Backend


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield (
                entry.path,
                entry.stat().st_size,
                max(entry.stat().st_ctime_ns, entry.stat().st_mtime_ns),
            )
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path)


@cache
def _installation() -> str:
    """Reading the source would take as long as a small function's compilation."""
    return hashlib.sha256(repr(sorted(_stamps(str(PACKAGE)))).encode()).hexdigest()


def circumstances(backend: Backend) -> tuple[object, ...]:
    """What a plan depends on, besides its program and options."""
    with np.errstate(under="ignore"):  # This thread may flush denormals, or round another way.
        arithmetic = np.array([1e-39, 1, -1], np.float32) / np.float32(3)
    return _installation(), backend.identity, np.__version__, arithmetic.tobytes()


class _Catalogue(Writer):
    """Numbers the arrays of a graph, and digests them in place of writing them."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.arrays: dict[int, tuple[int, Array]] = {}

    def add_array(self, array: Array) -> int:
        if id(array) not in self.arrays:
            self.arrays[id(array)] = len(self.arrays), array
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            self.digest.update(repr(order).encode())
            for _, piece in pieces(np.atleast_1d(array.transpose(order))):
                self.digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
        return self.arrays[id(array)][0]


def catalogued(graph: Graph) -> tuple[bytes, list[Array]]:
    """A digest of the graph, and its arrays. Raises for a graph that cannot be written down."""
    catalogue = _Catalogue()
    # The format spells out users' own ops, which fusion treats differently.
    text = Encoder(catalogue).graph(graph), [node.op.name for node in graph.nodes]
    catalogue.digest.update(repr(text).encode())
    return catalogue.digest.digest(), [array for _, array in catalogue.arrays.values()]


class PlanEntry:
    """Holds a plan, or a record with one in it. `known` arrays are only referred to."""

    def __init__(self, key: object, known: Sequence[Array]) -> None:
        self._entry, self._known = store.Entry(store.PLANS, key), known

    @staticmethod
    def of(graph: Graph, backend: Backend, *options: object) -> PlanEntry | None:
        if backend.identity and store.capacity():
            with contextlib.suppress(TensorweldError):
                digest, arrays = catalogued(graph)
                return PlanEntry((digest, options, circumstances(backend)), arrays)
        return None

    def read(self) -> Any:
        if (contents := self._entry.read()) is None:
            return None
        return PlanDecoder(reader := Reader(contents), self._known).value(reader.document("plan"))

    def write(self, record: object) -> None:
        writer = Writer(file := io.BytesIO())
        writer.add_document("plan", PlanEncoder(writer, self._known).value(record))
        writer.finish()
        self._entry.write(file.getvalue())
