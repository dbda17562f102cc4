"""`ufunc.reduceat`, as the loop over segments that defines it."""

from typing import Any

import numpy as np

from tensorweld.frontends.numpy.control.sequences import sequence
from tensorweld.frontends.numpy.control.statements import Loop, run_for
from tensorweld.frontends.numpy.functions.raising import require
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.operands import call_on_known, tracer_of


@implements(np.ufunc.reduceat)
def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None) -> Any:
    starts = tracer_of(indices)
    if starts.ndim != 1 or starts.dtype.kind not in "iu":
        return call_on_known("this reduceat", ufunc.reduceat, (array, indices, axis, dtype), {})
    dtype = ufunc.reduceat(np.ones(1, tracer_of(array).dtype), [0], dtype=dtype).dtype
    x, starts = np.moveaxis(tracer_of(array), axis, 0).astype(dtype), starts.astype(np.int64)
    require((starts >= 0) & (starts < x.shape[0]), "an index is out of range", IndexError)
    following = np.concatenate([starts, np.full_like(starts, x.shape[0], shape=1)])[1:]
    ends = np.maximum(following, starts + 1)
    result = np.zeros_like(x, shape=(starts.shape[0], *x.shape[1:]))

    def segment(item: Any) -> None:
        result[item] = ufunc.reduce(x[starts[item] : ends[item]], axis=0)

    run_for(sequence(range)(starts.shape[0]), segment, Loop({}, None, nests=True))
    return np.moveaxis(result, 0, axis).copy()
