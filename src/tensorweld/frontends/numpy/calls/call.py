"""A call taken apart: the leaves that can change freely, and a key for all the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorweld.concurrency import cached_property
from tensorweld.errors import InputError
from tensorweld.frontends import dlpack
from tensorweld.frontends.numpy.captures.survey import Root, Survey
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.operands import PLAIN_ARRAYS, TRACEABLE
from tensorweld.frontends.numpy.tracing.trace import escaped
from tensorweld.ir.dtype import Array

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Callee:
    """A function, and what has been learnt of what it reads: see `Survey`."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: Sequence[str],
        attributes: set[str],
        restless: set[str],
        takes_foreign: bool = False,
    ) -> None:
        self.takes_foreign, self.can_break = takes_foreign, False
        self.function = function
        self.static = frozenset(static)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.home = (getattr(function, "__module__", None) or "").partition(".")[0]
        self.attributes, self.restless = attributes, restless
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # A ufunc, or another function written in C.
            parameters = inspect.signature(lambda *args, **kwargs: None).parameters
        self.positional = [name for name, p in parameters.items() if p.kind in _POSITIONAL]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if (unknown := sorted(self.static - set(parameters))) and not takes_any:
            raise InputError(
                f"static names {unknown[0]!r}, but the parameters of {self.name} are "
                f"{', '.join(parameters)}."
            )

    def names(self, count: int) -> list[str]:
        """The names of `count` positional arguments."""
        return self.positional[:count] + [f"arg{n}" for n in range(len(self.positional), count)]

    @property
    def origin(self) -> str | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def memory_order(array: Array) -> tuple[int, ...] | None:
    """The order of axes in which a transposed array is C-contiguous, if there is one."""
    if array.flags.c_contiguous:
        return None
    order = tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return order if array.transpose(order).flags.c_contiguous else ()


def kind_of(leaf: Any) -> object:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.ndim, memory_order(leaf)
    return type(leaf)


def is_variable(value: Any) -> bool:
    kind = type(value)
    if kind in PLAIN_ARRAYS or issubclass(kind, np.number):
        return value.dtype.name in TRACEABLE
    return kind in (float, int, complex)


def twins_among(leaves: Sequence[Any]) -> tuple[int, ...]:
    """For each array, the first position that holds the very same one."""
    first: dict[int, int] = {}
    return tuple(n if np.isscalar(x) else first.setdefault(id(x), n) for n, x in enumerate(leaves))


class Call:
    def __init__(self, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.callee, self.args, self.kwargs = callee, args, kwargs
        self.names = [*callee.names(len(args)), *kwargs]
        self.items: list[Any] = []
        self.variable: list[bool] = []
        """For each item, whether it is a leaf. The others are surveyed, like captured values."""
        self.structures: list[tree.Structure] = []
        self.roots = [Root(callee.name, callee.function)]
        for name, value in zip(self.names, (*args, *kwargs.values()), strict=True):
            self._add(name, value)
        self.survey = Survey(
            self.roots, callee.home, callee.attributes, callee.restless, callee.can_break
        )
        own = [item for item, variable in zip(self.items, self.variable, strict=True) if variable]
        self.argument_count = len(own)
        self.given = self.leaves = own + self.survey.leaves
        """`leaves` has a NumPy array standing in for each of `given` that is on a device."""
        if callee.takes_foreign:
            self.given = [dlpack.described(x) if dlpack.is_foreign(x) else x for x in self.given]
            self.leaves = [dlpack.stand_in(x) if dlpack.is_foreign(x) else x for x in self.given]
        self.kinds = tuple(map(kind_of, self.leaves))
        self.twins = twins_among(self.given) if self.survey.compares_identity else ()
        self.shapes = tuple([getattr(leaf, "shape", ()) for leaf in self.leaves])

    def _add(self, name: str, value: Any) -> None:
        if name in self.callee.static or (self.callee.can_break and tree.is_huge(value)):
            self.structures.append(None)
            self.items.append(value)
            self.variable.append(False)
            self.roots.append(
                Root(
                    f"the static argument {name}" if name in self.callee.static else name,
                    value,
                    True,
                )
            )
            return
        items: list[Any] = []
        self.structures.append(tree.flatten(value, items))
        self.items += items
        for item in items:
            foreign = self.callee.takes_foreign and dlpack.is_foreign(item)
            self.variable.append(foreign or is_variable(item))
            if not self.variable[-1]:
                if issubclass(type(item), Traced):
                    raise escaped()
                self.roots.append(Root(name, item))

    @property
    def form(self) -> object:
        """All that two calls must share, besides their surveys' keys, to share a graph."""
        containers = tuple(self.structures), tuple(self.kwargs), tuple(self.variable)
        return containers, self.kinds, self.twins

    @cached_property
    def labels(self) -> list[str]:
        pairs = zip(self.structures, self.names, strict=True)
        spelled = [path for structure, name in pairs for path in tree.paths(structure, name)]
        own = [path for path, variable in zip(spelled, self.variable, strict=True) if variable]
        return own + self.survey.labels

    def rebuilt(self, leaves: Iterator[Any], other: Callable[[Any], Any]) -> list[Any]:
        """Every argument, positional ones first, with stand-ins for its leaves."""
        pairs = zip(self.items, self.variable, strict=True)
        items = iter([next(leaves) if variable else other(item) for item, variable in pairs])
        return [tree.unflatten(structure, items) for structure in self.structures]
