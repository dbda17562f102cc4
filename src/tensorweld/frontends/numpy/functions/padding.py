"""`np.pad`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.gathering import cycled
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import fresh, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import to_size
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ops import repeating, views
from tensorweld.ops.shapes import normalize_axis


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    x = tensor_of(array)
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis(axis, x.rank): width for axis, width in pad_width.items()}
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(x.rank)]
    for axis, (widths, fills) in enumerate(
        zip(_pairs(pad_width, x.rank), _pairs(constant_values, x.rank), strict=True)
    ):
        before, after = map(to_size, widths)
        if not all(active_trace().at_most(0, width) for width in (before, after)):
            raise invalid("a pad width cannot be negative.")
        if (before, after) == (0, 0):
            continue
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            x = repeating.pad_from_inside(x, axis, before, after, mode)
            continue
        if mode != "constant":
            raise unsupported(hints.missing(f"np.pad with mode={mode!r}"))
        low, high = (tensor_of(fill, x.dtype) for fill in fills)
        sides = (
            [((before, after), low)]
            if fills[0] is fills[1]
            else [((before, 0), low), ((0, after), high)]
        )
        for side, fill in sides:
            x = views.pad(x, [side if other == axis else (0, 0) for other in range(x.rank)], fill)
    return fresh(x, array)


def _pairs(value: Any, rank: int) -> list[Sequence[Any]]:
    """A (before, after) for each axis, from any of the short forms that `np.pad` takes."""
    rows = list(value) if np.iterable(value) else [value]
    rows = rows if rows and np.iterable(rows[0]) else [rows]
    pairs = [cycled(list(row), 2) for row in cycled(rows, rank)]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise invalid(f"np.pad needs a (before, after) pair for each of {rank} axes.")
    return pairs
