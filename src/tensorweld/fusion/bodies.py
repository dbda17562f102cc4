"""The subgraphs of a loop or a branch, fused so that they update their state where it lies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorweld.fusion.cost import SMALLEST_UPDATED, CostModel
from tensorweld.fusion.updates import first_version
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ops import control

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition

Fuser: TypeAlias = "Callable[[Graph, Sequence[int], bool], Partition]"
"""Takes the inputs to overwrite, and whether to insist on that."""


class Body(NamedTuple):
    source: Graph
    fused: Partition
    results: tuple[int | None, ...]
    """Where each output of `source` lies: a position among the inputs and then the outputs that
    overwrite none. None stands for a loop's condition that is always true."""


def fuse_bodies(
    node: Node, homes: Mapping[int, int], model: CostModel, fuse: Fuser
) -> tuple[Body, ...]:
    """`homes` gives, for some results, the position of the operand whose memory they take."""
    is_loop, typical = node.op is control.loop, model.typical.symbols
    if is_loop:
        places = _places_of_state(node.attrs["body"], node.attrs["carried"], model)
    else:
        places = {result: operand - 1 for result, operand in homes.items()}
    return tuple(
        Body(graph, *_fuse_body(graph.tuned_for(typical), places, is_loop, fuse))
        for graph in control.subgraphs(node)
    )


def _places_of_state(body: Graph, carried: int, model: CostModel) -> dict[int, int]:
    """For the next state, the input to put it in. The trip's number and the flag come first."""
    state = {x: n for n, x in enumerate(body.inputs[: 1 + carried]) if n}
    following = {n: body.outputs[n] for n in state.values()}
    kept = [(n, x) for n, x in following.items() if x in state]
    updated = [(n, first_version(x)) for n, x in following.items()]
    large = [(n, x) for x, n in state.items() if model.typical(x.size) >= SMALLEST_UPDATED]
    places: dict[int, int] = {}
    for n, old in [*kept, *updated, *large]:
        is_free = old in state and n not in places and state[old] not in places.values()
        if is_free and old.type == following[n].type:
            places[n] = state[old]
    return places


def _fuse_body(
    graph: Graph, places: Mapping[int, int], is_loop: bool, fuse: Fuser
) -> tuple[Partition, tuple[int | None, ...]]:
    """A loop swaps the buffers of what cannot be computed in its place. An arm must copy it."""
    results: dict[int, int | None] = {
        n: place for n, place in places.items() if graph.outputs[n] is graph.inputs[place]
    }
    if is_loop and graph.outputs[0].scalar:
        results[0] = None
    order = sorted(set(range(len(graph.outputs))) - set(results), key=lambda n: (n in places, n))
    computed = Graph(
        graph.inputs,
        {graph.output_names[n]: graph.outputs[n] for n in order},
        checks=graph.checks,
        size_sources=graph.size_sources,
        typical=graph.typical,
    )
    fused = fuse(computed, [places[n] for n in order if n in places], not is_loop)
    buffers: dict[Tensor, int] = {x: n for n, x in enumerate(graph.inputs)}
    for n, x in zip(order, fused.graph.outputs, strict=True):
        results[n] = buffers.setdefault(fused.buffer_of(x), len(buffers))
    return fused, tuple(results[n] for n in range(len(graph.outputs)))
