"""The table from NumPy's functions to ours, and the protocols that lead into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from tensorweld.concurrency import ProcessLock
from tensorweld.errors import BadAxis, ModelError, UnsupportedError
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.location import invalid, is_tried, user_line
from tensorweld.frontends.numpy.tracing.trace import Trace, escaped
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Kind, next_serial
from tensorweld.ir.provenance import stamping
from tensorweld.limits import MOST_SCALARS, MOST_UNROLLED
from tensorweld.ops.checking import check

F = TypeVar("F", bound=Callable[..., Any])

_FAMILIES = (
    *("ufuncs", "reducing", "shaping", "selecting", "making", "gathering"),
    *("products", "padding", "sorting", "masks", "inlining", "numbers"),
    *("counting", "library", "complex_functions", ".control.segments"),
)
"""The modules that fill the table, the most used first. Each loads, with its imports, on demand."""
_table: dict[Any, Callable[..., Any]] = {}
_loading = ProcessLock()


def implements(*functions: Any) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        _table.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def implementation_of(function: Any) -> Any:
    """Our form of a function, or None."""
    with _loading():
        for family in _FAMILIES:
            if function in _table:
                break
            import_module(f".{family}", "tensorweld.frontends.numpy.functions")
    return _table.get(function)


@contextmanager
def at_user_line() -> Iterator[str]:
    """Stamp new nodes with the user's line, and blame that line for shapes that do not fit."""
    origin = user_line()
    try:
        with stamping(origin):
            yield origin
    except ModelError as error:
        kind = np.exceptions.AxisError if isinstance(error, BadAxis) else ValueError
        raise invalid(f"{error}.", origin, kind) from None


class Traced:
    """A value that stands in for an array or a number while a function is traced."""

    __slots__ = ("tracing",)
    tracing: Trace

    def require_active(self) -> Trace:
        if not self.tracing.running:
            raise escaped()
        return self.tracing

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.run(np.ufunc, ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.run(Traced, function, args, kwargs)

    def __tensorweld_inline__(self, graph: Graph, operands: Sequence[Any]) -> Any:
        """What a `Model` calls on a traced input, to have its graph applied in the trace."""
        return self.run(Graph, graph, operands)

    def run(self, key: Any, *args: Any) -> Any:
        trace = self.require_active()
        with at_user_line() as origin:
            trace.lines[origin] += 1
            if trace.lines[origin] > MOST_UNROLLED or trace.scalars[origin] > MOST_SCALARS:
                raise trace.refuse(hints.unrolled())
            if trace.catches and is_tried():
                return _unless_it_can_fail(trace, implementation_of(key), args)
            try:
                result = implementation_of(key)(*args)
            except UnsupportedError as refusal:
                trace.refusal = refusal
                raise
            if trace.can_break and getattr(result, "is_scalar", False):
                trace.scalars[origin] += 1
            return result


def _unless_it_can_fail(trace: Trace, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """A kernel's failure cannot reach the function's `except`, and ours must not mislead it."""
    since, sources = next_serial(), len(trace.size_sources)
    try:
        result = function(*args)
    except Exception as error:
        raise trace.refuse(hints.caught()) from error
    arrays = [x.tensor for x in tree.leaves_of((result, args)) if hasattr(type(x), "tensor")]
    nodes = (x for x in nodes_behind([*arrays, *trace.size_sources[sources:]]) if x.serial > since)
    if any(x.op.kind is Kind.HOST or x.op is check or x.attrs.get("clamp") is False for x in nodes):
        raise trace.refuse(hints.caught())
    return result
