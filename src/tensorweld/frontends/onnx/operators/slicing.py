"""Operators that cut a tensor down or pad it out."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.demands import Demands, scalar_of
from tensorweld.frontends.onnx.known import Computed
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, ceil_div, maximum, minimum, provably_at_most
from tensorweld.ops import maps, math, repeating, views
from tensorweld.ops.shapes import normalize_axes, normalize_axis

_TO_THE_END = 2**31 - 1
"""What exporters write for an open bound, when they write 32-bit numbers."""


@operator("Slice")
def slice_(node: OnnxNode) -> Tensor:
    x, demands = node.input(0), node.scope.demands
    if node.opset < 10:
        starts, ends = node.attr("starts"), node.attr("ends")
    else:
        starts, ends = demands.elements(node.input(1)), demands.elements(node.input(2))
    axes = node.axes(3) or range(len(starts))
    steps = node.ints(4) if node.has_input(4) else [1] * len(starts)
    if (
        not len(starts) == len(ends) == len(normalize_axes(axes, x.rank)) == len(steps)
        or 0 in steps
    ):
        raise ModelError("each axis needs a start, an end and a step other than 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # ONNX clamps a backward slice's start to the first element, and its end to one before.
        low, high = (0, size) if step > 0 else (-1, size - 1)
        first = _bound(demands, start, size, 0, high)
        stop = _bound(demands, end, size, low, high)
        distance = stop - first if step > 0 else first - stop
        if not (_may_hope(start) and _may_hope(end) and demands.hope_nonnegative(distance)):
            distance = maximum(distance, 0)
        x = views.narrow(x, axis, first, ceil_div(distance, abs(step)), step)
    return x


def _may_hope(bound: Size | Computed) -> bool:
    """A fixed bound such as 512 or -4096 is there to clamp. Others seldom need it."""
    return not isinstance(bound, int) or not 1 < abs(bound) < _TO_THE_END


def _bound(demands: Demands, bound: Size | Computed, size: Size, low: int, high: Size) -> Size:
    """A start or an end, counted from the front and brought into range."""
    if isinstance(bound, Computed):
        given = scalar_of(bound)
        clamped = math.clip(maps.where(given < 0, given + size, given), low, high)
        return demands.measure([Computed(clamped + 1, 0)])[0] - 1
    if isinstance(bound, int) and abs(bound) >= _TO_THE_END:
        if abs(bound) >= 2**62 or demands.hope_nonnegative(abs(bound) - 1 - size):
            return high if bound > 0 else minimum(low, high)
    elif _may_hope(bound) and demands.assume_fit(bound, size):
        from_end = bound != 0 and provably_at_most(bound, 0)
        position = bound + size if from_end else bound
        margins = [position, -1 - bound] if from_end else [position]
        if not provably_at_most(high + 1, position) and all(map(demands.hope_nonnegative, margins)):
            require_at_most(position, high, f"that is more than the {size} there is room for")
            return position
    is_negative = minimum(maximum(-bound, 0), 1)
    return minimum(maximum(bound + is_negative * size, low), high)


@operator("Split")
def split(node: OnnxNode) -> list[Tensor]:
    x, count = node.input(0), node.output_count
    axis = normalize_axis(node.attr("axis", 0), x.rank)
    total = x.shape[axis]
    sizes = node.sizes(1) if node.has_input(1) else node.attr("split", ())
    if not sizes:
        part = ceil_div(total, count) if node.opset >= 18 else total // count
        last = total - part * (count - 1) if node.opset >= 18 else part
        sizes = (*[part] * (count - 1), last)
    if len(sizes) != count:
        raise ModelError(f"it has {count} outputs but {len(sizes)} sizes")
    require_equal(sum(sizes), total, "the parts of a split must add up to the whole")
    return views.split(x, sizes, axis)


@operator("Pad")
def pad(node: OnnxNode) -> Tensor:
    x = node.input(0)
    pads = node.attr("pads") if node.opset < 11 else node.sizes(1, signed=True)
    axes = node.ints(3) if node.has_input(3) else range(x.rank)
    if len(pads) != 2 * len(normalize_axes(axes, x.rank)):
        raise ModelError(f"it needs {2 * len(axes)} pads, not {len(pads)}")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for position, axis in enumerate(axes):
        widths[axis] = pads[position], pads[position + len(axes)]
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        return views.pad(x, widths, node.scalar(2) if node.has_input(2) else node.attr("value", 0))
    x = views.pad(x, [(minimum(before, 0), minimum(after, 0)) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        x = repeating.pad_from_inside(x, axis, maximum(before, 0), maximum(after, 0), mode)
    return x


@operator("Trilu")
def triangle(node: OnnxNode) -> Tensor:
    x = node.input(0)
    if x.rank < 2:
        raise ModelError("it needs two axes or more")
    diagonal = views.above_diagonal(*x.shape[-2:])
    offset = node.scalar(1) if node.has_input(1) else 0
    return maps.where(diagonal >= offset if node.attr("upper", 1) else diagonal <= offset, x, 0)
