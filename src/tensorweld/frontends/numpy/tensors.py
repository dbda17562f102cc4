"""From a function over the graph's tensors to one over arrays."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line
from tensorweld.frontends.numpy.tracing.location import invalid
from tensorweld.frontends.numpy.tracing.operands import dtype_of, promote, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number, plain
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_weak
from tensorweld.ir.dtype import DType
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

    return JitFunction(on_arrays, Options())


def _common_dtype(operands: list[Any], integers: bool) -> DType:
    """NumPy's promotion, except that a Python float would turn bfloat16 into float64."""
    arrays = [x for x in operands if not is_weak(x)]
    if arrays and (dtype := promote(*arrays)).is_float:
        return dtype
    return promote(*operands) if integers else promote(*operands, 0.0)


def promoting_function(
    function: Callable[..., Any], integers: bool = False, apart: Collection[str] = ()
) -> JitFunction:
    """As `array_function`, but the operands promote to one dtype, as a ufunc's do.

    The operands are the parameters annotated as tensors, except those named in `apart`. Numbers
    given for them are read at each call. Unless it takes `integers`, those become float64.
    """
    signature = inspect.signature(function)
    takes_tensor = [k for k, p in signature.parameters.items() if "Tensor" in str(p.annotation)]
    needed = [k for k in takes_tensor if "None" not in str(signature.parameters[k].annotation)]

    @wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise TypeError(f"{function.__name__}({names}): {error}") from None
        if absent := [name for name in needed if given.get(name, 0) is None]:
            raise invalid(f"{function.__name__} takes an array for {absent[0]}, not None.")
        operands = [name for name in takes_tensor if given.get(name) is not None]
        with at_user_line():
            dtype = _common_dtype([given[k] for k in operands if k not in apart], integers)
            for name, value in given.items():
                if name not in operands:
                    given[name] = tree.map_leaves(plain, value)
                elif name in apart and dtype_of(value).kind in "biu":
                    given[name] = tensor_of(value)
                else:
                    given[name] = tensor_of(value, dtype)
            return from_tensors(function(**given))

    on_arrays.__module__ = "tensorweld.nn"
    return JitFunction(on_arrays, Options())
