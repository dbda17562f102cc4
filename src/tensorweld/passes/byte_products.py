"""Products of centred bytes as products of bytes by int8, for processors that sum four at once.

With x = steps - zero and constant weights = narrow + centres, the sum of x weights is
sum(steps narrow) + centres sum(steps) - zero sum(weights). int32 wraps, so that is exact wherever
the original sum is.
"""

from functools import partial

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ir.size import Size, maximum, provably_at_most
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.conv import convolution
from tensorweld.passes.runner import Pass, graph_pass

_BYTES = DType.INT8, DType.UINT8


def _bytes_behind(x: Tensor) -> Tensor | None:
    if x.node and x.node.op.name == "cast" and x.node.inputs[0].dtype in _BYTES:
        return x.node.inputs[0]
    return None


def _in_bytes(x: Tensor, dtype: DType) -> tuple[Tensor, Tensor] | None:
    """int16 steps as bytes of this type, less an int32 zero point."""
    path = []
    while x.node and x.node.op.name in ("reshape", "transpose"):
        path.append(x.node)
        [x] = x.node.inputs
    wide, zero = x.node.inputs if x.node and x.op is maps.sub else (x, constant(np.int16(0)))
    steps = _bytes_behind(wide)
    if steps is None or steps.shape != x.shape or zero.size != 1:
        return None
    shift = int(dtype.lowest - steps.dtype.lowest)
    steps = maps.cast(wide + shift, dtype) if shift else steps
    for view in reversed(path):
        steps = view.op(steps, **view.attrs)
    if zero.value is not None:
        return steps, constant(np.int32(zero.value.item() + shift))
    return steps, maps.cast(views.reshape(zero, ()), DType.INT32) + shift


def _is_zero(x: Tensor) -> bool:
    return x.value is not None and not x.value.any()


def _padding(conv: Node) -> list[tuple[Size, Size]]:
    """What the windows reach before and after each axis of the image."""
    axes = (conv.attrs[name] for name in ("kernel", "strides", "dilations", "before", "counts"))
    return [
        (before, maximum((count - 1) * stride + (taps - 1) * dilation + 1 - before - size, 0))
        for taps, stride, dilation, before, count, size in zip(
            *axes, conv.inputs[0].shape[2:], strict=True
        )
    ]


def _of_bytes(dtype: DType, node: Node) -> Tensor | None:
    is_conv = node.op is convolution
    if not (is_conv or node.op.name == "matmul") or node.attrs.get("dtype") is not DType.INT32:
        return None
    weights, left = node.inputs[1].value, _in_bytes(node.inputs[0], dtype)
    if weights is None or not weights.size or left is None:
        return None
    steps, zero = left
    if is_conv and (node.attrs["groups"] != 1 or weights.ndim != len(node.attrs["kernel"]) + 2):
        return None
    summed = tuple(range(1, weights.ndim)) if is_conv else (-2,)
    low, high = (extreme(weights, summed, keepdims=True) for extreme in (np.min, np.max))
    if (high.astype(np.int32) - low).max() > 255:
        return None
    # The smallest shift that fits each column into int8.
    centres = np.minimum(low.astype(np.int32) + 128, 0) + np.maximum(high.astype(np.int32) - 127, 0)
    totals = weights.sum(summed, np.int32, keepdims=True)
    attrs = node.attrs
    if is_conv:
        if centres.any():  # They would need a sum over each window.
            return None
        widths = _padding(node)
        if not _is_zero(zero) and not all(provably_at_most(n, 0) for pair in widths for n in pair):
            # Padding has to hold the zero point, and then windows are packed. That is worth it
            # where int16 has no instruction either, as on the processors that want signed bytes.
            if not dtype.is_signed:
                return None
            steps = views.pad(steps, [(0, 0), (0, 0), *widths], maps.cast(zero, dtype))
            attrs = {**attrs, "before": (0,) * len(widths)}
        totals = totals.swapaxes(0, 1)
    narrow = constant(
        (weights - centres.astype(np.int16)).astype(np.int8), name=node.inputs[1].name
    )
    sums = node.op(steps, narrow, **attrs)
    if centres.any():
        row_sums = reductions.sum(maps.cast(steps, DType.INT32), -1)
        sums = sums + views.reshape(row_sums, (*steps.shape[:-1], 1)) * constant(centres)
    return sums if _is_zero(zero) else sums - zero * constant(totals)


def byte_products(dtype: DType) -> Pass:
    """`dtype` is that of the left side."""

    @graph_pass
    def byte_products(graph: Graph) -> Graph:
        quantised = any(node.attrs.get("dtype") is DType.INT32 for node in graph.nodes)
        return graph.rewrite(partial(_of_bytes, dtype)) if quantised else graph

    return byte_products
