"""Arrays that a loop's variables are bound to anew at each trip.

The graph carries their contents, where Python passes the arrays themselves on. The two differ only
if something writes to an array that has a second name, and this module rules that out or mends it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorweld.frontends.numpy.control.bodies import Body, Leaf
from tensorweld.frontends.numpy.tracing.kinds import Kind
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import maps


class Carried(NamedTuple):
    first: Leaf | None
    held: Any
    """What the variable is bound to at the start of the traced trip."""
    last: Leaf
    is_written: bool


def _ids(leaf: Leaf | None) -> set[int]:
    return set(map(id, leaf.memories)) if leaf else set()


class Sharing:
    def __init__(self, arrays: Sequence[Carried], body: Body) -> None:
        self._arrays, self._body = arrays, body
        self._sources = [
            {m for m, other in enumerate(arrays) if id(other.held) in _ids(x.last)} for x in arrays
        ]
        """For each variable, those whose array it may have at the end of a trip."""
        written = {n for n, x in enumerate(arrays) if x.is_written}
        for _ in arrays:
            written |= {m for n in written for m in self._sources[n]}
            written |= {n for n, sources in enumerate(self._sources) if sources & written}
        self._written = sorted(written)
        self._swaps = all(
            any(arrays[n].last.value is arrays[m].held for m in written) for n in written
        )
        """Whether the arrays that are written to only change hands, as in `u, v = v, u`."""

    def can_copy(self) -> bool:
        arrays, outside = self._arrays, self._body.scope.borrowed.keys()
        if any((_ids(x.first) | _ids(x.last)) & self._body.written.keys() for x in arrays):
            return False
        for n in self._written:
            x, others = arrays[n], [*arrays[:n], *arrays[n + 1 :]]
            if (_ids(x.first) | _ids(x.last)) & outside or type(x.last.value) is not Tracer:
                return False
            if any(_ids(x.first) & _ids(y.first) or _ids(x.last) & _ids(y.last) for y in others):
                return False
            first = x.first.value if x.first else None
            if x.first and not (type(first) is Tracer and (self._swaps or first.is_temporary())):
                return False
        return True

    def tags(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """State that tells which of the first arrays each variable has."""
        tags = {n: Kind(DType.INT64).parameter() for n in self._written if self._swaps}
        return [(constant(n, DType.INT64), tags[n], tags[min(self._sources[n])]) for n in tags]

    def settle(self, finals: Sequence[Tracer], tags: Sequence[Tensor]) -> None:
        """Give the first arrays what the loop has written to them."""
        for n in self._written:
            if not (first := self._arrays[n].first):
                continue
            if not self._swaps:
                for memory in first.memories:
                    memory.spoil()
                continue
            contents = finals[n].tensor
            for m, tag in zip(self._written, tags, strict=False):
                if m != n and finals[m].tensor.type == contents.type:
                    contents = maps.where(maps.equal(tag, n), finals[m].tensor, contents)
            first.value.assign(contents)

    def aliases(
        self, finals: Sequence[Tracer], is_certain: Callable[[], bool]
    ) -> Iterator[list[Tracer]]:
        """For each variable, the other arrays that it may be bound to after the loop."""
        reach = []
        for n in range(len(self._arrays)):
            sources = set(self._sources[n]) if is_certain() else {n, *self._sources[n]}
            for _ in self._arrays:
                sources |= {m for source in sources for m in self._sources[source]}
            leaves = [self._arrays[m].last for m in {n, *sources}]
            firsts = [x for m in sources if (x := self._arrays[m].first)]
            reach.append(_ids(self._arrays[n].last) | {key for x in firsts for key in _ids(x)})
            are_apart = n in self._written
            alike = [finals[m] for m in range(n) if reach[m] & reach[n] and not are_apart]
            yield [x for leaf in (*leaves, *firsts) for x in leaf.memories] + alike
