"""The way in for NumPy's functions other than ufuncs."""

import inspect
from functools import cache
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced, implementation_of, implements
from tensorweld.frontends.numpy.tracing.operands import call_on_known, store, tensor_of

_signature = cache(inspect.signature)


def _is_complex(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "c")
    return isinstance(value, complex | np.complexfloating)


@implements(Traced)
def apply_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
    implementation = implementation_of(function)
    if any(map(_is_complex, tree.leaves_of((args, kwargs)))):
        name, implementation = f"{name} of complex numbers", implementation_of(complex)(function)
    options = dict(kwargs)
    out = options.pop("out", None)
    if implementation is None:
        return call_on_known(name, function, args, kwargs)
    try:
        _signature(implementation).bind(*args, **options)
    except TypeError as error:
        return call_on_known(f"{name} with these arguments ({error})", function, args, kwargs)
    result = implementation(*args, **options)
    return result if out is None else store(out, tensor_of(result))
