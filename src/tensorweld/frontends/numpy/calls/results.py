"""From what a traced function returned to the graph's outputs, and how to rebuild it at a call."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.captures.purity import Tripwire
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.operands import PLAIN_ARRAYS, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.node import Tensor

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, Enum)


class Result(NamedTuple):
    """Where one leaf of the function's result comes from."""

    source: Literal["array", "scalar", "number", "slot", "constant"]
    where: Any


class BadResult(Exception):
    """A call could not make this again. `args` are why, and which of a dict's keys has it."""


class Results:
    """`given` has, by its slot, each stand-in that comes back as the caller's own array.

    With `existing`, the ids of the caller's containers, every object has to keep its identity and
    its views, as a piece's variables must.
    """

    def __init__(
        self, returned: Any, given: Mapping[int, Tracer], existing: Collection[int] | None
    ) -> None:
        self._given, self._existing = {id(x): slot for slot, x in given.items()}, existing
        self._callers = {id(x.root) for x in given.values()}
        self._callers |= {id(deputy) for deputy, _ in active_trace().deputies.values()}
        self.arrays: list[Tensor] = []
        self._places: dict[int, int] = {}
        leaves: list[Any] = []
        self.structure = tree.flatten(returned, leaves, records=True)
        arrays = {id(x): x for x in leaves if type(x) is Tracer and not x.is_scalar}
        self._memories = Counter(id(x.root) for x in arrays.values())
        self._containers: set[int] = set()
        parts = returned.items() if type(returned) is dict else [(None, returned)]
        for name, part in parts:
            if reason := next(self._faults(part), None):
                raise BadResult(reason, name)
        self.leaves = list(map(self._result, leaves))

    def _faults(self, value: Any) -> Iterator[str]:
        if issubclass(type(value), Tripwire):
            yield object.__getattribute__(value, "_reason")
        elif tree.flatten(value, [], records=True) is not None:
            is_old = id(value) in (*(self._existing or ()), *self._containers)
            if self._existing is not None and is_old and not isinstance(value, tuple):
                yield f"this gives a {type(value).__name__} a second name."
            self._containers.add(id(value))
            for item in tree.items_of(value):
                yield from self._faults(item)
        elif type(value) is Tracer:
            is_view = not value.is_scalar and id(value) not in self._given
            is_shared = is_view and (not value.is_temporary() or self._memories[id(value.root)] > 1)
            twins = value.root.twins if is_view else ()
            is_shared |= any(id(x) in self._memories or id(x) in self._callers for x in twins)
            if self._existing is not None and is_shared:
                yield "this makes a view that outlives a break."
        elif type(value) in PLAIN_ARRAYS:
            if self._existing is not None and (
                value.base is not None or id(value) in self._existing
            ):
                yield "this gives an array a second name."
        elif not (type(value) is Number or isinstance(value, (*_IMMUTABLE, type, range))):
            yield f"kernels cannot make a {type(value).__name__}."

    def _result(self, leaf: Any) -> Result:
        if id(leaf) in self._given:
            return Result("slot", self._given[id(leaf)])
        if type(leaf) is Number and not leaf.varies:
            return Result("slot", leaf.slot)
        if type(leaf) not in (Tracer, Number, *PLAIN_ARRAYS):
            return Result(
                "constant", getattr(leaf, "real", leaf) if isinstance(leaf, type) else leaf
            )
        if self._existing is None or id(leaf) not in self._places:
            self._places[id(leaf)] = len(self.arrays)
            self.arrays.append(tensor_of(leaf))
        is_array, is_numpys = isinstance(leaf, np.ndarray), isinstance(leaf, np.generic)
        source: Any = "array" if is_array else "scalar" if is_numpys else "number"
        return Result(source, self._places[id(leaf)])
