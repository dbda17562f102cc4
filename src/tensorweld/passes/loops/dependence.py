"""Whether each of a loop's reads and writes can be done for all trips before the next is.

It can unless some access in one trip touches what an access before it in the body touches in a
later trip, and one of the two writes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Symbol
from tensorweld.passes.loops.accumulation import Accumulation, accumulation
from tensorweld.passes.loops.facts import Facts, Part
from tensorweld.passes.loops.forwarding import made_by

CARRIED = "each trip needs a value from the trip before"
_OVERLAP = "a trip may read or write what another writes"
_MOST_ACCESSES = 96


class Sequential(Exception):
    """Says why a loop's trips must run one after another."""


class Write(NamedTuple):
    node: Node
    joins: Accumulation | None
    """If it only adds to what is there, in a part that several trips share."""


@dataclass(frozen=True)
class _Access:
    part: Part
    writes: bool
    kind: str = ""
    """Accesses that accumulate in the same way may be reordered."""


def writes_between(before: Tensor, after: Tensor) -> list[Node] | None:
    writes = []
    while write := made_by(after, "place", "scatter"):
        writes.append(write)
        after = write.inputs[0]
    return writes[::-1] if after is before else None


def ordered_writes(
    body: Graph, before: Tensor, writes: list[Node], counter: Symbol, facts: Facts
) -> list[Write]:
    """The writes to one array, once it is shown that each can be done for all trips at once."""
    earlier = Symbol(f"before {counter.name}")
    facts = facts.counting(earlier, counter.size)

    def collide(first: Part, second: Part) -> bool:
        return not facts.apart(first, second.at({counter: earlier.size}))

    accesses: list[_Access] = []
    result = []
    version, kept = before, [*body.outputs, *body.size_sources]
    for write in [*writes, None]:
        readers = [x for x in body.readers[version] if x is not write or version in x.inputs[1:]]
        joins = _joins(body, write, readers) if write else None
        absorbed = joins[0] if joins else None
        reads = [x for x in readers if x is not absorbed]
        accesses += [_Access(_part_read(x, version), False) for x in reads]
        if kept.count(version) > (write is None):
            accesses.append(_Access(Part.whole(version), False))
        if write is None:
            break
        version = write.output
        if write.op.name == "scatter":  # It takes its own updates in order.
            how = write.attrs["combine"]
            accesses.append(_Access(Part.whole(version), True, how if how == "add" else ""))
            result.append(Write(write, None))
            continue
        part = Part.of(write)
        accesses.append(_Access(part, True, joins[1].kind if joins else ""))
        is_shared = collide(part, part)
        if is_shared and not joins:
            raise Sequential(_OVERLAP)
        result.append(Write(write, joins[1] if joins and is_shared else None))
    if len(accesses) > _MOST_ACCESSES:
        raise Sequential("its body reads and writes one array in too many places")
    for position, first in enumerate(accesses):
        for second in accesses[position + 1 :]:
            commute = first.kind and first.kind == second.kind
            if (first.writes or second.writes) and not commute and collide(first.part, second.part):
                raise Sequential(_OVERLAP)
    return result


def _part_read(node: Node, version: Tensor) -> Part:
    return Part.of(node) if node.op.name == "slice" else Part.whole(version)


def _joins(body: Graph, write: Node, readers: list[Node]) -> tuple[Node, Accumulation] | None:
    """The read whose value a write only accumulates to, and how."""
    if write.op.name == "place":
        for read in readers:
            if read.op.name == "slice" and Part.of(read) == Part.of(write):
                found = accumulation(body, read.output, write.inputs[1], write)
                return (read, found) if found else None
    return None
