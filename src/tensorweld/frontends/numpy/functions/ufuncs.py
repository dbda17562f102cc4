"""Calls of ufuncs and their methods. NumPy itself picks the dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions import complex_ufuncs, composites
from tensorweld.frontends.numpy.functions.applying import apply_function
from tensorweld.frontends.numpy.functions.indexing import as_key, select
from tensorweld.frontends.numpy.functions.raising import required
from tensorweld.frontends.numpy.functions.ufunc_rules import Rule, power, rule_for
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implementation_of, implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    call_on_known,
    dtype_of,
    element_type,
    fit,
    fresh,
    promote,
    store,
    tensor_of,
)
from tensorweld.frontends.numpy.tracing.scalars import Number, compute, plain
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_dynamic, is_weak
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import complex_math, reductions
from tensorweld.ops.maps import cast, where

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_METHODS: dict[str, dict[np.ufunc, Any]] = {
    "reduce": {
        np.add: np.sum,
        np.multiply: np.prod,
        np.maximum: np.max,
        np.minimum: np.min,
        np.logaddexp: composites.log_total,
        np.logical_or: np.any,
        np.logical_and: np.all,
    },
    "accumulate": {np.add: np.cumsum, np.multiply: np.cumprod},
    "at": {np.add: "add", np.multiply: "mul", np.maximum: "maximum", np.minimum: "minimum"},
}


def _special_exponent(exponent: Any) -> Any:
    return (
        exponent if exponent in (2, 0.5, -1) or (type(exponent) is int and exponent < 0) else None
    )


def _loop_dtypes(ufunc: np.ufunc, inputs: Sequence[Any], outs: Any, **options: Any) -> list[DType]:
    given = [x.__class__ if is_weak(x) else element_type(dtype_of(x)).numpy for x in inputs]
    if all(isinstance(kind, type) for kind in given):
        given = [np.dtype(kind) for kind in given]
    if (dtype := options.pop("dtype", None)) is not None:
        options["signature"] = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    targets = [None if out is None else dtype_of(out) for out in outs]
    try:
        resolved = ufunc.resolve_dtypes((*given, *targets), **options)
    except TypeError as error:
        raise invalid(f"NumPy refuses these dtypes. {error}", kind=type(error)) from None
    dtypes = list(map(element_type, resolved))
    if ufunc in _COMPARISONS and dtypes[0].is_integer:
        # A Python int is compared by its value, even if the array's dtype cannot hold it.
        for place, x in enumerate(inputs):
            if x.__class__ is int and is_dynamic(x) and dtypes[place] is not DType.UINT64:
                dtypes[:2] = DType.INT64, DType.INT64
            elif (
                x.__class__ is int
                and not is_dynamic(x)
                and not dtypes[place].lowest <= x <= dtypes[place].highest
            ):
                other = dtypes[1 - place]
                dtypes[1 - place] = other if other is DType.UINT64 else DType.INT64
                dtypes[place] = DType.INT64 if x < 2**63 else DType.UINT64
    return dtypes


def _natural(exponent: Tensor, mask: Any) -> Tensor:
    """NumPy refuses a negative power of an integer, unless `where=` skips it."""
    message = "integers cannot be raised to negative powers. Convert them to floats"
    if exponent.value is not None and (exponent.value >= 0).all():
        return exponent
    if mask is not True:
        exponent = where(tensor_of(mask, DType.BOOL), exponent, 0)
    elif exponent.value is not None:
        raise invalid(f"{message}.")
    return required(exponent, exponent >= 0, message)


def _call(ufunc: np.ufunc, rule: Rule, inputs: Sequence[Any], **options: Any) -> Any:
    outs, mask = options.pop("out", (None,) * ufunc.nout), options.pop("where", True)
    if unknown := [name for name in options if name not in ("dtype", "casting")]:
        raise unsupported(hints.missing(f"{ufunc.__name__} with {unknown[0]}="))
    if mask is not True and any(out is None for out in outs):
        raise unsupported("where= without out= leaves elements unset. Write np.where(mask, a, b).")
    dtypes = _loop_dtypes(ufunc, inputs, outs, **options)
    if any(dtype.is_complex for dtype in dtypes):
        rule = complex_ufuncs.rule_for(ufunc)
    if rule in (power, complex_math.power) and type(inputs[1]) is Number and not inputs[1].varies:
        special = compute(_special_exponent, inputs[1]).pinned()
        inputs = inputs if special is None else (inputs[0], special)
    operands = list(map(tensor_of, inputs, dtypes))
    if rule is power and dtypes[1].is_integer and dtypes[1].is_signed:
        operands[1] = _natural(operands[1], mask)
    results = rule(*operands)
    results = [results] if isinstance(results, Tensor) else results
    like = () if ufunc.signature else inputs
    finished = [
        fresh(cast(x, dtype), *like) if out is None else store(out, cast(x, dtype), mask)
        for x, dtype, out in zip(results, dtypes[ufunc.nin :], outs, strict=True)
    ]
    return finished[0] if ufunc.nout == 1 else tuple(finished)


def _at(ufunc: np.ufunc, target: Any, key: Any, values: Any) -> None:
    if type(target) is not Tracer:
        raise unsupported(hints.untraced_target())
    old = target.tensor
    common = promote(target, values)
    if common.is_complex and (ufunc is not np.add or not old.dtype.is_complex):
        raise unsupported(hints.missing(f"{ufunc.__name__}.at of complex numbers"))
    if common.is_float and not old.dtype.is_float:
        raise unsupported(f"{ufunc.__name__}.at needs values of the target's kind. Use astype.")
    selection = select(old.shape, as_key(key))
    updates = fit(tensor_of(values, old.dtype), selection.shape)
    target.assign(selection.write(old, updates, _METHODS["at"][ufunc]))


def _running_extreme(ufunc: np.ufunc, x: Any, axis: Any = 0) -> Any:
    running = reductions.cummax if ufunc is np.maximum else reductions.cummin
    return fresh(running(tensor_of(x), plain(axis)), x)


@implements(np.ufunc)
def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    rule = rule_for(ufunc)
    if rule and method == "outer":
        left, right = inputs
        inputs, method = (np.reshape(left, np.shape(left) + (1,) * np.ndim(right)), right), ""
    if rule and method in ("__call__", ""):
        return _call(ufunc, rule, inputs, **options)
    if method == "at" and ufunc is np.subtract:
        ufunc, inputs = np.add, (*inputs[:2], np.negative(inputs[2]))
    is_real = method.endswith(("accumulate", "reduceat")) and dtype_of(inputs[0]).kind != "c"
    is_extreme = ufunc in (np.maximum, np.minimum)
    if method == "accumulate" and is_real and is_extreme and set(options) <= {"axis"}:
        return _running_extreme(ufunc, *inputs, **options)
    if method == "reduceat" and is_real and ufunc in _METHODS["reduce"] and "out" not in options:
        return implementation_of(np.ufunc.reduceat)(ufunc, *inputs, **options)
    if ufunc not in _METHODS.get(method, {}):
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call_on_known(f"the ufunc {name}", getattr(ufunc, method), inputs, options)
    if method == "at":
        return _at(ufunc, *inputs)
    [out] = options.pop("out", [None])
    return apply_function(_METHODS[method][ufunc], inputs, {"axis": 0, **options, "out": out})
