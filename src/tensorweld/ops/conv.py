"""Convolution, its transpose and its derivatives. Shapes are `[batch, channels, *spatial]`.

The primitive takes its operands in one of three forms:

    dense      x [n, c, ...]     weight [o, c, ...]      gives [n, o, ...]
    depthwise  x [n, g, ...]     weight [g * o, 1, ...]  gives [n, g * o, ...]
    grouped    x [n, g, c, ...]  weight [g, o, c, ...]   gives [n, g, o, ...]

The group has an axis of its own so that all of a contraction's columns read the same input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import Contract, Index, Load, Reduce, axes_over, positions
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import Shape, Size, ceil_div, product, provably_at_most
from tensorweld.ops import maps, views
from tensorweld.ops.matmul import product_dtype, sum_of_products
from tensorweld.ops.regions import block
from tensorweld.ops.shapes import replace_at
from tensorweld.ops.windows import (
    Pads,
    Sliding,
    Steps,
    overlap_add,
    pad_pairs,
    per_axis,
    span,
    steps_per_axis,
    window,
)


def _conv_type(
    x: Tensor, weight: Tensor, *, groups: int, dtype: DType | None, **attrs: Any
) -> TensorType:
    sliding = Sliding(**attrs)
    dtype = product_dtype(x, weight, dtype)
    lead = x.rank - sliding.rank
    if lead not in (2, 3) or weight.rank != x.rank:
        raise ModelError("the input and the weight need two axes before their spatial ones")
    wanted = weight.shape[lead - 1] * (groups if lead == 2 else 1)
    require_equal(x.shape[lead - 1], wanted, "the input must have the weight's channel count")
    for size, taps in zip(weight.shape[lead:], sliding.kernel, strict=True):
        require_equal(size, taps, "the weight must have the kernel's shape")
    if lead == 3:
        for size in (x.shape[1], weight.shape[0]):
            require_equal(size, groups, "each group needs an input and a weight")
    elif groups > 1:
        require_equal(weight.shape[1], 1, "a depthwise weight has one input channel")
        require_equal(weight.shape[0] % groups, 0, "the groups must divide the output channels")
    sliding.require_fits(x.shape[lead:])
    return TensorType(dtype, (x.shape[0], *weight.shape[: lead - 1], *sliding.counts))


def _conv_array(x: Array, weight: Array, *, groups: int, dtype: DType | None, **attrs: Any) -> Any:
    sliding = Sliding(**attrs)
    batch, lead = len(x), x.ndim - sliding.rank
    # A product of int16 is exact in float64, which NumPy multiplies far faster than integers.
    x, weight = (
        a.astype(np.float64) if dtype is DType.INT32 else maps.widen_array(a) for a in (x, weight)
    )
    outputs = weight.shape[: lead - 1]
    channels = weight.shape[lead - 1]
    windows: Any = sliding.of_array(x, 0)
    depth, count = channels * product(sliding.kernel), product(sliding.counts)
    windows = windows.reshape(batch, groups, channels, count, product(sliding.kernel))
    columns = windows.swapaxes(-1, -2).reshape(batch, groups, depth, count)
    rows: Any = weight
    result = rows.reshape(groups, product(outputs) // groups, depth) @ columns
    result = result.reshape(batch, *outputs, *sliding.counts)
    return result.astype(np.int64) if dtype is DType.INT32 else result


def _conv_element(
    index: Index, x: Tensor, weight: Tensor, *, groups: int, dtype: DType | None, **attrs: Any
) -> Contract | Reduce:
    sliding = Sliding(**attrs)
    column = x.rank - sliding.rank - 1
    depthwise = groups > 1 and column == 1
    over = axes_over((*sliding.kernel, weight.shape[column]), "r")
    *taps, channel = positions(over)
    source = index[1] // (weight.shape[0] // groups) if depthwise else channel
    left = sliding.load(x, (*index[:column], source), index[column + 1 :], tuple(taps), 0)
    right = Load(weight, (*index[1 : column + 1], channel, *taps))
    if not depthwise and weight.shape[column - 1] != 1:
        return Contract(over, left, right, column)
    # No two output channels share their input, so this is an ordinary sum.
    return sum_of_products(over[:-1] if depthwise else over, left, right, dtype)


def _conv_vjp(
    grad: Tensor, out: Tensor, x: Tensor, weight: Tensor, *, groups: int, dtype: None, **attrs: Any
) -> tuple[Tensor, Tensor]:
    sliding = Sliding(**attrs)
    shapes = x.shape, weight.shape
    if x.rank - sliding.rank == 3:
        x, grad, weight = _merge_axis(x, 1), _merge_axis(grad, 1), _merge_axis(weight, 0)
    return (
        views.reshape(_spread(grad, weight, sliding, groups, x.shape[2:]), shapes[0]),
        views.reshape(_correlate(x, grad, sliding, groups), shapes[1]),
    )


convolution = primitive(
    Op("conv", Kind.CONTRACT, _conv_type, _conv_array, _conv_element, _conv_vjp, cost=1)
)


def _split_axis(x: Tensor, axis: int, groups: int) -> Tensor:
    return views.reshape(x, replace_at(x.shape, axis, groups, x.shape[axis] // groups))


def _merge_axis(x: Tensor, axis: int) -> Tensor:
    merged = x.shape[axis] * x.shape[axis + 1]
    return views.reshape(x, (*x.shape[:axis], merged, *x.shape[axis + 2 :]))


def _convolve(
    x: Tensor, weight: Tensor, sliding: Sliding, groups: int, dtype: DType | None = None
) -> Tensor:
    """The primitive, in whichever form suits `groups`."""
    attrs = {"groups": groups, "dtype": dtype, **sliding.attrs}
    if groups == 1 or weight.shape[1] == 1:
        return convolution(x, weight, **attrs)
    result = convolution(_split_axis(x, 1, groups), _split_axis(weight, 0, groups), **attrs)
    return _merge_axis(result, 1)


def _correlate(x: Tensor, grad: Tensor, sliding: Sliding, groups: int) -> Tensor:
    """The weight's gradient: a convolution with the batch as channels and `grad` as the kernel."""
    swapped = Sliding(
        sliding.counts, sliding.dilations, sliding.strides, sliding.before, sliding.kernel
    )
    attrs = {"groups": groups, "dtype": None, **swapped.attrs}
    if groups == 1:
        result = convolution(views.move_axis(x, 0, 1), views.move_axis(grad, 0, 1), **attrs)
        return views.move_axis(result, 0, 1)
    x = views.transpose(_split_axis(x, 1, groups), (2, 1, 0, *range(3, x.rank + 1)))
    grad = views.move_axis(_split_axis(grad, 1, groups), 0, 2)
    return _merge_axis(views.move_axis(convolution(x, grad, **attrs), 0, 2), 0)


def _is_finite(weight: Tensor) -> bool | None:
    """None if that is not known until the call."""
    if not weight.dtype.is_float:
        return True
    nodes = nodes_behind([weight])
    sources = [x for x in (weight, *(x for node in nodes for x in node.inputs)) if not x.node]
    if any(x.value is None for x in sources) or any(node.op.kind is Kind.HOST for node in nodes):
        return None
    try:
        return bool(np.isfinite(interpret(Graph([], [weight]), [])[0]).all())
    except KeyError:  # It depends on a size.
        return None


def _stamp(x: Tensor, weight: Tensor, sliding: Sliding, groups: int, sizes: Shape) -> Tensor:
    """As `_spread`, but each input adds its products to the result, so no weight meets padding."""
    (batch, _, *counts), outputs = x.shape, weight.shape[1]
    channels, taps = weight.shape[0] // groups, product(sliding.kernel)
    left = views.reshape(maps.widen(x), (batch, groups, channels, product(counts)))
    right = views.move_axis(maps.widen(weight), 1, -1)
    left, right = (
        views.move_axis(left, 2, 3),
        views.reshape(right, (groups, channels, taps * outputs)),
    )
    terms = left * right if channels == 1 else left @ right
    terms = views.reshape(terms, (batch, groups, *counts, *sliding.kernel, outputs))
    total = overlap_add(
        views.move_axis(terms, -1, 2), replace(sliding, counts=tuple(counts)), sizes
    )
    return maps.cast(_merge_axis(total, 1), x.dtype)


def _spread(x: Tensor, weight: Tensor, sliding: Sliding, groups: int, sizes: Shape) -> Tensor:
    """The transpose of a convolution by `weight` over an input of `sizes`.

    Along an axis of stride `s`, every `s`th output is a convolution of stride 1 by every `s`th
    tap. So no product is spent on the zeros between inputs that the textbook form has.
    """
    if _is_finite(weight) is False:
        return _stamp(x, weight, sliding, groups, sizes)
    rank = sliding.rank
    for axis, (stride, dilation) in enumerate(zip(sliding.strides, sliding.dilations, strict=True)):
        if stride > 1 and (dilation > 1 or not isinstance(sliding.kernel[axis], int)):
            wide = views.full(
                replace_at(x.shape, 2 + axis, span(x.shape[2 + axis], stride)), 0, x.dtype
            )
            steps = [stride if other == 2 + axis else 1 for other in range(x.rank)]
            x = views.place(wide, x, (0,) * x.rank, steps)
            sliding = replace(
                sliding, strides=(*sliding.strides[:axis], 1, *sliding.strides[axis + 1 :])
            )
    first = [
        before // stride for before, stride in zip(sliding.before, sliding.strides, strict=True)
    ]
    counts = [
        ceil_div(sliding.before[axis] + sizes[axis], sliding.strides[axis]) - first[axis]
        for axis in range(rank)
    ]
    weight = views.move_axis(_split_axis(weight, 0, groups), 2, 1)
    phases = _phases(x, _merge_axis(weight, 0), sliding, groups, tuple(first), tuple(counts), ())
    order = [0, 1, *(place for axis in range(rank) for place in (2 + rank + axis, 2 + axis))]
    lengths = [count * stride for count, stride in zip(counts, sliding.strides, strict=True)]
    woven = views.reshape(views.transpose(phases, order), (*phases.shape[:2], *lengths))
    starts = [
        before % stride for before, stride in zip(sliding.before, sliding.strides, strict=True)
    ]
    return views.strided_slice(woven, (0, 0, *starts), (1,) * x.rank, (*woven.shape[:2], *sizes))


def _phases(
    x: Tensor,
    weight: Tensor,
    sliding: Sliding,
    groups: int,
    first: Shape,
    counts: Shape,
    chosen: tuple[tuple[Size, Size, Size], ...],
) -> Tensor:
    """Output `stride * (first + i) + phase` at `[n, o, *phase, *i]`.

    Phases with equally many taps are one convolution. `chosen` holds, for each axis so far, the
    first phase of such a run, its length and its taps.
    """
    axis = len(chosen)
    if axis < sliding.rank:
        stride = sliding.strides[axis]
        taps, longer = sliding.kernel[axis] // stride, sliding.kernel[axis] % stride
        runs = [(0, longer, taps + 1), (longer, stride - longer, taps)]
        parts = [
            _phases(x, weight, sliding, groups, first, counts, (*chosen, run))
            for run in runs
            if run[1] != 0
        ]
        return views.concat(parts, 2 + axis)
    starts, lengths, kernel = zip(*chosen, strict=True)
    shape = (x.shape[0], weight.shape[0], *lengths, *counts)
    if 0 in kernel:
        return views.full(shape, 0, x.dtype)
    # Windows over the weight pick each phase's taps; reversed, they make a correlation.
    picks = Sliding(kernel, (1,) * axis, sliding.strides, tuple(-s for s in starts), lengths)
    picked = window(weight, picks) if set(sliding.strides) != {1} else weight
    for tap_axis in range(-axis, 0):
        picked = views.flip(picked, tap_axis)
    # A phase's channels are neighbours among the outputs, and so stay neighbours in memory.
    (outputs, channels), phases = weight.shape[:2], product(lengths)
    picked = views.reshape(picked, (groups, outputs // groups, channels, phases, *kernel))
    picked = views.reshape(views.move_axis(picked, 3, 1), (outputs * phases, channels, *kernel))
    before = tuple(span(kernel[a], sliding.dilations[a]) - 1 - first[a] for a in range(axis))
    inner = Sliding(kernel, (1,) * axis, sliding.dilations, before, counts)
    split = (x.shape[0], groups, phases, outputs // groups, *counts)
    result = views.reshape(_convolve(x, picked, inner, groups), split)
    return views.reshape(views.move_axis(result, 2, 3), shape)


def _require_operands(x: Tensor, weight: Tensor, groups: int) -> None:
    if x.rank < 3 or weight.rank != x.rank:
        raise ModelError(
            f"a convolution takes [batch, channels, *spatial] and a weight of as many axes, "
            f"not {x.type} and {weight.type}"
        )
    if groups < 1 or (isinstance(weight.shape[0], int) and weight.shape[0] % groups):
        raise ModelError(f"the weight {weight.type} cannot be divided into {groups} groups")


def _require_channels(x: Tensor, weight: Tensor, channels: Size) -> None:
    if isinstance(channels, int) and isinstance(x.shape[1], int) and x.shape[1] != channels:
        raise ModelError(
            f"the input {x.type} has {x.shape[1]} channels, "
            f"but the weight {weight.type} takes {channels}"
        )


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """A vector with an entry for each channel of `like`, shaped to broadcast against it."""
    if isinstance(spare := values.size - like.shape[1], int) and spare:
        raise ModelError(
            f"the bias {values.type} needs an entry for each of {like.shape[1]} channels"
        )
    return views.reshape(values, (like.shape[1], *[1] * (like.rank - 2)))


@block
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
    dtype: DType | None = None,
) -> Tensor:
    """`weight` is `[out, in / groups, *kernel]`. With int16 operands, `dtype` may be int32."""
    _require_operands(x, weight, groups)
    _require_channels(x, weight, weight.shape[1] * groups)
    sliding = Sliding.over(x.shape[2:], weight.shape[2:], strides, pads, dilations)
    result = _convolve(x, weight, sliding, groups, dtype)
    return result if bias is None else result + per_channel(bias, result)


@block
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
    output_padding: Size | Sequence[Size] = 0,
) -> Tensor:
    """`weight` is `[in, out / groups, *kernel]`. `pads` are cut from the result's ends."""
    _require_operands(x, weight, groups)
    _require_channels(x, weight, weight.shape[0])
    rank = x.rank - 2
    strides = steps_per_axis(strides, rank, "the strides")
    dilations = steps_per_axis(dilations, rank, "the dilations")
    extra: Shape = per_axis(output_padding, rank, "the output padding")
    sizes = [
        span(x.shape[2 + a], strides[a]) + span(weight.shape[2 + a], dilations[a]) - 1
        + extra[a] - before - after
        for a, (before, after) in enumerate(pad_pairs(pads, rank))
    ]  # fmt: skip
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise ModelError(f"the padding {pads} leaves a result of sizes {tuple(sizes)}")
    sliding = Sliding.over(tuple(sizes), weight.shape[2:], strides, pads, dilations)
    steps = zip(sliding.kernel, dilations, strides, extra, strict=True)
    pads_input = not all(provably_at_most(span(k, d) + more, s) for k, d, s, more in steps)
    # A weight that is not finite would turn those zeros into NaN.
    method = _stamp if pads_input and not _is_finite(weight) else _spread
    result = method(x, weight, sliding, groups, tuple(sizes))
    return result if bias is None else result + per_channel(bias, result)


def conv_input_gradient(
    grad: Tensor,
    weight: Tensor,
    sizes: Sequence[Size],
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv` for an input whose spatial sizes are `sizes`."""
    sliding = Sliding.over(tuple(sizes), weight.shape[2:], strides, pads, dilations)
    return _spread(grad, weight, sliding, groups, tuple(sizes))


def conv_weight_gradient(
    grad: Tensor,
    x: Tensor,
    kernel: Sequence[Size],
    strides: Steps = 1,
    pads: Pads = 0,
    dilations: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv` for its weight. For `conv_transpose`, swap `grad` and `x`."""
    sliding = Sliding.over(x.shape[2:], kernel, strides, pads, dilations)
    return _correlate(x, grad, replace(sliding, counts=grad.shape[2:]), groups)
