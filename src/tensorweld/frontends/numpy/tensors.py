"""From a function over the graph's tensors to one over arrays."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tensorweld.frontends.numpy import tree
from tensorweld.frontends.numpy.dispatch import at_user_line
from tensorweld.frontends.numpy.jit import JitFunction
from tensorweld.frontends.numpy.operands import tensor_of
from tensorweld.frontends.numpy.scalars import Number, plain
from tensorweld.frontends.numpy.tracer import Tracer
from tensorweld.ir.node import Tensor
from tensorweld.options import Options


def from_tensors(result: Any) -> Any:
    def wrap(leaf: Any) -> Any:
        return Tracer(leaf, is_scalar=True) if isinstance(leaf, Tensor) else leaf

    return tree.map_leaves(wrap, result)


def array_function(function: Callable[..., Any]) -> JitFunction:
    """Make `function` usable on traced arrays, and on real ones, for which it is compiled.

    Each array among the arguments, however nested, arrives as a `Tensor`. Numbers and anything
    else arrive as they are, with a compilation for each value.
    """

    def convert(leaf: Any) -> Any:
        is_array = type(leaf) is not Number and isinstance(leaf, Tracer | np.ndarray)
        return tensor_of(leaf) if is_array else plain(leaf)

    @wraps(function)
    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        with at_user_line():
            args, kwargs = tree.map_leaves(convert, (args, kwargs))
            return from_tensors(function(*args, **kwargs))

    return JitFunction(on_arrays, Options(), ())
