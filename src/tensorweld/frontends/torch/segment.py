"""A compiled stretch of a graph, called with torch's tensors."""

import math
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from tensorweld.frontends.overlap import groups_among
from tensorweld.frontends.torch import devices, recording
from tensorweld.frontends.torch.border import Entry, Exit, Reader, Writer
from tensorweld.frontends.torch.settings import Settings
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant
from tensorweld.pipeline import compile_graph
from tensorweld.plan.executable import Executable
from tensorweld.plan.variants import Variants

# For each of torch's workers. Starting one again takes about 0.1 ms, which a shorter call would
# not win back.
_SECONDS_WORTH_A_REST = 2.5e-4
# Weights that have been replaced this often are not really frozen.
_MOST_REFREEZES = 8
_MOST_FROZEN_COPIES = 4096


class _Border(NamedTuple):
    """All that depends only on a call's sizes."""

    readers: list[Reader]
    carriers: list[Array]
    writers: list[Writer]


class Segment:
    """A graph whose inputs are tensors, size carriers, scalars and perhaps a seed, in order."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.options, self.device = replace(settings.options, device=device.type), device
        self.executables: Variants[Executable] = Variants(_MOST_FROZEN_COPIES)
        self.refreezes = 0
        self.seconds = 0.0
        threads = torch.get_num_threads() if device.type == "cpu" else math.inf
        self.seconds_worth_a_rest = _SECONDS_WORTH_A_REST * threads
        self.border = lru_cache(maxsize=256)(self._border)

    def define(
        self,
        graph: Graph,
        entries: Sequence[Entry],
        exits: Sequence[Exit],
        *,
        signs: Mapping[str, int],
        scalars: Sequence[DType],
        frozen: Sequence[int],
        overwritten: Sequence[int],
    ) -> None:
        """The graph's last outputs are the new values of the tensors that are `overwritten`."""
        self.graph = graph
        self.entries = entries
        self.exits = exits
        self.signs = signs
        self.scalars = scalars
        self.frozen = frozen
        self.overwritten = dict.fromkeys(overwritten)
        self.live = sorted(set(range(len(entries))) - set(frozen))
        self.is_random = len(graph.inputs) > len(entries) + len(signs) + len(scalars)

    def run(self, tensors: Sequence[torch.Tensor], numbers: tuple[int, ...]) -> list[torch.Tensor]:
        readers, carriers, writers = self.border(numbers[: len(self.signs)])
        frozen = self.frozen if self.refreezes < _MOST_REFREEZES else ()
        # Modules of one class share their compiled code, but not their weights.
        key = tuple([id(tensors[n]) for n in frozen])
        executable = self.executables.obtain(
            key, lambda: self._compile(key, frozen, tensors, readers)
        )
        live = self.live if frozen else range(len(tensors))
        arrays = [readers[n](tensors[n]) for n in live]
        copies = {n: tensors[n].clone() for n in self._entangled(arrays, live)}
        for n, copy in copies.items():
            arrays[live.index(n)] = readers[n](copy)
        arrays += carriers
        for value, dtype in zip(numbers[len(self.signs) :], self.scalars, strict=True):
            arrays.append(np.array(value, dtype.numpy))
        if self.is_random:
            arrays.append(devices.draw_seed())
        if self.seconds > self.seconds_worth_a_rest:
            devices.rest_torch_threads()
        start = time.perf_counter()
        results = executable.run_on_device(arrays)
        self.seconds = time.perf_counter() - start
        recording.record_segment(executable, arrays)
        for n, copy in copies.items():
            tensors[n].data.copy_(copy)  # AOTAutograd has already counted the change.
        return [write(result) for write, result in zip(writers, results, strict=True)]

    def _entangled(self, arrays: Sequence[Array], live: Sequence[int]) -> list[int]:
        """The overwritten tensors that share memory with others, in a way that torch missed."""
        if not self.overwritten:
            return []
        written = {position for position, n in enumerate(live) if n in self.overwritten}
        shared = {live[n] for group in groups_among(arrays, written) for n in group.members}
        return [n for n in self.overwritten if n in shared]

    def _border(self, numbers: tuple[int, ...]) -> _Border:
        pairs = zip(self.signs.items(), numbers, strict=True)
        symbols = {name: max(sign * number, 0) for (name, sign), number in pairs}
        return _Border(
            [entry.reader(symbols) for entry in self.entries],
            [np.empty((size, 0), np.uint8) for size in symbols.values()],
            [exit.writer(symbols) for exit in self.exits],
        )

    def _compile(
        self,
        key: tuple[int, ...],
        frozen: Sequence[int],
        tensors: Sequence[torch.Tensor],
        readers: Sequence[Reader],
    ) -> Executable:
        values = {n: devices.copy_of(readers[n](tensors[n])) for n in frozen}
        for n in frozen:
            weakref.finalize(tensors[n], _forget, weakref.ref(self), key)
        graph = _freeze(self.graph, values)
        overwrites = tuple(graph.inputs.index(self.graph.inputs[n]) for n in self.overwritten)
        with devices.selecting(self.device):
            return compile_graph(graph, self.options, overwrites=overwrites)


def _forget(reference: "weakref.ref[Segment]", key: tuple[int, ...]) -> None:
    """Drop frozen weights with their tensors, whose ids may then be used again."""
    if (segment := reference()) and segment.executables.discard(key):
        segment.refreezes += 1


def _freeze(graph: Graph, values: Mapping[int, Array]) -> Graph:
    """The graph with constants for the inputs at these positions."""
    if not values:
        return graph
    operands = [
        constant(values[n], name=x.name) if n in values else x for n, x in enumerate(graph.inputs)
    ]
    inputs = [x for x in operands if x.value is None]
    new = graph.replay(operands)
    outputs, sources = ([new.get(x, x) for x in xs] for xs in (graph.outputs, graph.size_sources))
    return Graph(inputs, outputs, checks=graph.checks, size_sources=sources, typical=graph.typical)
