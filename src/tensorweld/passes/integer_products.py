"""Products of dequantised bytes, as integer products that are scaled afterwards.

A QDQ model spells a quantised layer as DequantizeLinear on both operands of a float product. Where
no scale varies along the sum, the scales move out of it, and the sum is exact in int32. This runs
before constant folding, which would turn the weights into floats.
"""

from typing import NamedTuple

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import PRIMITIVES, Node, Tensor
from tensorweld.ir.size import Shape, Size, product
from tensorweld.ops import maps, views
from tensorweld.ops.conv import convolution
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.packed import dequantize_blocks, unpack
from tensorweld.ops.quantization import dequantize
from tensorweld.passes.runner import graph_pass

# The longest sum of products of centred bytes that cannot overflow int32.
_LONGEST_SUM = (2**31 - 1) // 255**2
_CAST, _MATMUL, _RESHAPE, _TRANSPOSE, _SLICE = (
    PRIMITIVES[name] for name in ("cast", "matmul", "reshape", "transpose", "slice")
)


class _Scaled(NamedTuple):
    """A float tensor as int16 `steps` within ±255, times a `scale` of the same rank."""

    steps: Tensor
    scale: Tensor


def _cast_from(x: Tensor) -> Tensor | None:
    return x.node.inputs[0] if x.node and x.op is _CAST else None


def _is_centred_byte(x: Tensor) -> bool:
    terms = x.node.inputs if x.node and x.op is maps.sub else (x,)
    sources = {None if (source := _cast_from(term)) is None else source.dtype for term in terms}
    return x.dtype is DType.INT16 and sources in ({DType.INT8}, {DType.UINT8})


def _reshaped_scale(scale: Tensor, before: Shape, after: Shape) -> Tensor | None:
    """The scale after a reshape of the data, if the one axis that it varies along is kept apart."""
    varying = [axis for axis, size in enumerate(scale.shape) if size != 1]
    if not varying:
        return views.reshape(scale, (1,) * len(after))
    counts = [product(after[:axis]) for axis in range(len(after) + 1)]
    outer, through = product(before[: varying[0]]), product(before[: varying[0] + 1])
    if len(varying) > 1 or outer not in counts or through not in counts:
        return None
    kept = range(counts.index(outer), counts.index(through))
    return views.reshape(scale, [size if axis in kept else 1 for axis, size in enumerate(after)])


def _through_view(view: Node, source: _Scaled) -> _Scaled | None:
    scale: Tensor | None
    if view.op is _TRANSPOSE:
        scale = views.transpose(source.scale, view.attrs["order"])
    elif view.op is _RESHAPE:
        scale = _reshaped_scale(source.scale, source.steps.shape, view.output.shape)
    else:
        scale = source.scale if source.scale.size == 1 else None
    return None if scale is None else _Scaled(view.op(source.steps, **view.attrs), scale)


def _spelled_out(node: Node) -> Tensor:
    """Packed weights as maps, unless their scales or zero points are for blocks."""
    (codes, scales, zeros), attrs = node.inputs, node.attrs
    if zeros.dtype.is_float or (attrs["block"] > 1 and scales.size * zeros.size != 1):
        return node.output
    return dequantize(unpack(codes, attrs["bits"], attrs["length"]), maps.widen(scales), zeros)


def _as_scaled(x: Tensor) -> _Scaled | None:
    path = []
    while x.node and x.op in (_RESHAPE, _TRANSPOSE, _SLICE):
        path.append(x.node)
        [x] = x.node.inputs
    if x.node and x.op is dequantize_blocks:
        x = _spelled_out(x.node)
    if not x.node or x.op is not maps.mul:
        return None
    steps, scale = _cast_from(x.node.inputs[0]), x.node.inputs[1]
    if steps is None or steps.shape != x.shape or not _is_centred_byte(steps):
        return None
    found: _Scaled | None = _Scaled(
        steps, views.reshape(scale, (1,) * (x.rank - scale.rank) + scale.shape)
    )
    for view in reversed(path):
        found = found and _through_view(view, found)
    return found


def _sums_exactly(depth: Size) -> bool:
    return isinstance(depth, int) and 0 < depth <= _LONGEST_SUM


def _integer_product(node: Node) -> Tensor | None:
    if node.op not in (_MATMUL, convolution) or node.output.dtype is not DType.FLOAT32:
        return None
    left, right = map(_as_scaled, node.inputs)
    if not left or not right:
        return None
    if node.op is _MATMUL:
        along_sum = (left.scale.shape[-1], right.scale.shape[-2])
        if along_sum != (1, 1) or not _sums_exactly(left.steps.shape[-1]):
            return None
        sums = widening_matmul(left.steps, right.steps)
        return maps.cast(sums, DType.FLOAT32) * (left.scale * right.scale)
    # A weight is [*output channels, input channels, *kernel], and the sum is over the last two.
    first_summed = right.steps.rank - len(node.attrs["kernel"]) - 1
    along_sum = (left.scale.size, product(right.scale.shape[first_summed:]))
    if along_sum != (1, 1) or not _sums_exactly(product(right.steps.shape[first_summed:])):
        return None
    sums = convolution(left.steps, right.steps, **{**node.attrs, "dtype": DType.INT32})
    return maps.cast(sums, DType.FLOAT32) * (left.scale * views.squeeze(right.scale, first_summed))


@graph_pass
def integer_products(graph: Graph) -> Graph:
    quantised = any(node.outputs[0].dtype is DType.INT16 for node in graph.nodes if node.outputs)
    return graph.rewrite(_integer_product) if quantised else graph
