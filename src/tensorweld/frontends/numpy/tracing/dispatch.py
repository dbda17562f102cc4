"""The table from NumPy's functions to ours, and the protocols that lead into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from tensorweld.concurrency import ProcessLock
from tensorweld.errors import BadAxis, ModelError
from tensorweld.frontends.numpy.tracing.location import invalid, user_line
from tensorweld.frontends.numpy.tracing.trace import Trace, escaped
from tensorweld.ir.graph import Graph
from tensorweld.ir.provenance import stamping

F = TypeVar("F", bound=Callable[..., Any])

_FAMILIES = (
    *("ufuncs", "reducing", "shaping", "selecting", "making", "gathering"),
    *("products", "padding", "sorting", "masks", "inlining", "library", "complex_functions"),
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
            import_module(f"tensorweld.frontends.numpy.functions.{family}")
    return _table.get(function)


@contextmanager
def at_user_line() -> Iterator[None]:
    """Stamp new nodes with the user's line, and blame that line for shapes that do not fit."""
    origin = user_line()
    try:
        with stamping(origin):
            yield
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
        self.require_active()
        with at_user_line():
            return implementation_of(key)(*args)
