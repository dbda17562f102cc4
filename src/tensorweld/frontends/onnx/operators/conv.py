"""Convolution and pooling."""

from typing import Any

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_equal
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape, Size, maximum, product
from tensorweld.ops import conv, maps, pooling, reductions, views, windows
from tensorweld.ops.windows import Sliding, span


def spatial_sizes(x: Tensor) -> Shape:
    if x.rank < 3:
        raise ModelError(f"its input must be [batch, channels, *spatial], not {x.type}")
    return x.shape[2:]


def _listed(node: OnnxNode, name: str, count: int, default: int) -> tuple[int, ...]:
    values: tuple[int, ...] = node.attr(name, None) or (default,) * count
    if len(values) != count:
        raise ModelError(f"its {name} {values} must have {count} entries")
    return values


def _auto_pad(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def window_options(node: OnnxNode, sizes: Shape, kernel: Shape) -> dict[str, Any]:
    """The keywords `strides`, `pads` and `dilations`, from the attributes that windows share."""
    rank = len(sizes)
    if len(kernel) != rank:
        raise ModelError(f"its kernel {kernel} does not suit an input with {rank} spatial axes")
    strides, dilations = (_listed(node, name, rank, 1) for name in ("strides", "dilations"))
    auto_pad = _auto_pad(node)
    widths = (0,) * 2 * rank if auto_pad == "VALID" else _listed(node, "pads", 2 * rank, 0)
    if min(widths) < 0:
        raise ModelError(f"its pads {widths} must not be negative")
    pads: list[tuple[Size, Size]] = list(zip(widths[:rank], widths[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        pads = windows.same_pads(sizes, kernel, strides, dilations, auto_pad == "SAME_LOWER")
    return {"strides": strides, "pads": pads, "dilations": dilations}


def conv_options(node: OnnxNode, x: Tensor, weight: Tensor) -> dict[str, Any]:
    """`window_options`, and `groups`."""
    kernel = weight.shape[2:]
    options = window_options(node, spatial_sizes(x), kernel)
    stated = node.attr("kernel_shape", None) or kernel
    if len(stated) != len(kernel):
        raise ModelError(f"its kernel_shape {stated} is not that of the weight {weight.type}")
    for size, actual in zip(stated, kernel, strict=True):
        require_equal(size, actual, "kernel_shape must be the weight's")
    return {**options, "groups": node.attr("group", 1)}


@operator("Conv")
def _conv(node: OnnxNode) -> Tensor:
    x, weight = node.input(0), node.input(1)
    return conv.conv(x, weight, node.optional(2), **conv_options(node, x, weight))


@operator("ConvTranspose")
def _conv_transpose(node: OnnxNode) -> Tensor:
    x, weight = node.input(0), node.input(1)
    options = conv_options(node, x, weight)
    strides, rank = options["strides"], x.rank - 2
    extra: list[Size] = list(_listed(node, "output_padding", rank, 0))
    wanted = node.attr("output_shape", ())[-rank:]
    if not wanted and _auto_pad(node).startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if len(wanted) not in (0, rank):
        raise ModelError(f"its output_shape {wanted} must have {rank} entries")
    for axis, size in enumerate(wanted):
        reach = span(weight.shape[2 + axis], options["dilations"][axis])
        spare = span(x.shape[2 + axis], strides[axis]) + reach - 1 + extra[axis] - size
        # A result longer than the kernel reaches grows at its end.
        total = maximum(spare, 0)
        extra[axis] += total - spare
        pair = (total // 2, total - total // 2)
        options["pads"][axis] = pair if _auto_pad(node) == "SAME_UPPER" else pair[::-1]
    return conv.conv_transpose(x, weight, node.optional(2), output_padding=extra, **options)


def _pool_options(node: OnnxNode) -> dict[str, Any]:
    kernel = node.attr("kernel_shape")
    options = window_options(node, spatial_sizes(node.input(0)), kernel)
    return {"kernel": kernel, "ceil_mode": bool(node.attr("ceil_mode", 0)), **options}


@operator("MaxPool")
def _max_pool(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    if not node.has_output(1):
        return [pooling.max_pool(x, **_pool_options(node))]
    best, offsets = pooling.max_pool_with_indices(x, **_pool_options(node))
    sizes = x.shape[2:]
    if node.attr("storage_order", 0):  # Column-major within each plane.
        rest, offsets = offsets, views.full((), 0, offsets.dtype)
        for size in reversed(sizes):
            offsets, rest = offsets * size + maps.fmod(rest, size), maps.quotient(rest, size)
    planes = views.numbered((*x.shape[:2], *[1] * len(sizes)))
    return [best, planes * product(sizes) + offsets]


@operator("AveragePool")
def _average_pool(node: OnnxNode) -> Tensor:
    count_padding = bool(node.attr("count_include_pad", 0))
    x, options = node.input(0), _pool_options(node)
    result = pooling.average_pool(x, count_padding=count_padding, **options)
    # ONNX's reference counts the taps that ceil_mode puts past the padding, and ONNX Runtime does
    # not. Exports from torch mean the latter, but are never dilated; the rest cannot be told.
    if count_padding and max(options["dilations"]) > 1:
        whole_windows = Sliding.over(x.shape[2:], **{**options, "ceil_mode": False}).counts
        if result.shape[2:] != whole_windows:
            raise UnsupportedError("count_include_pad with dilated windows that pass the padding")
    return result


@operator("LpPool")
def _lp_pool(node: OnnxNode) -> Tensor:
    return pooling.lp_pool(node.input(0), node.attr("p", 2), **_pool_options(node))


@operator("GlobalAveragePool")
def _global_average_pool(node: OnnxNode) -> Tensor:
    return pooling.global_average_pool(node.input(0))


@operator("GlobalMaxPool")
def _global_max_pool(node: OnnxNode) -> Tensor:
    return pooling.global_max_pool(node.input(0))


@operator("GlobalLpPool")
def _global_lp_pool(node: OnnxNode) -> Tensor:
    x = node.input(0)
    return pooling.lp_pool(x, node.attr("p", 2), spatial_sizes(x), 1)


@operator("MaxUnpool")
def _max_unpool(node: OnnxNode) -> Tensor:
    x, kernel = node.input(0), node.attr("kernel_shape")
    options = window_options(node, spatial_sizes(x), kernel)
    axes = zip(x.shape[2:], kernel, options["strides"], options["pads"], strict=True)
    sizes = [(count - 1) * stride + taps - sum(pair) for count, taps, stride, pair in axes]
    shape = node.sizes(2) if node.has_input(2) else (*x.shape[:2], *sizes)
    # The indices count through the whole result, not through each plane.
    flat, indices = (views.reshape(y, [y.size]) for y in (x, node.input(1)))
    return views.reshape(pooling.max_unpool(flat, indices, [product(shape)]), shape)


@operator("Col2Im")
def _col2im(node: OnnxNode) -> Tensor:
    columns, sizes, kernel = node.input(0), node.sizes(1), node.ints(2)
    if columns.rank != 3 or not sizes:
        raise ModelError(f"its input must be [batch, channels * taps, blocks], not {columns.type}")
    sliding = Sliding.over(sizes, kernel, **window_options(node, sizes, kernel))
    lead = (columns.shape[0], columns.shape[1] // product(kernel))
    blocks = views.reshape(columns, (*lead, product(kernel), columns.shape[2]))
    blocks = views.reshape(views.matrix_transpose(blocks), (*lead, *sliding.counts, *kernel))
    return windows.overlap_add(blocks, sliding, sizes)


@operator("LRN")
def _local_response_norm(node: OnnxNode) -> Tensor:
    x, size = views.move_axis(node.input(0), 1, -1), node.attr("size")
    neighbours = Sliding.over(x.shape[-1:], size, pads=[((size - 1) // 2, size // 2)])
    energy = reductions.sum(windows.window(x * x, neighbours), -1)
    base = node.attr("bias", 1.0) + node.attr("alpha", 1e-4) / size * energy
    beta = node.attr("beta", 0.75)
    power = maps.sqrt(base) * maps.sqrt(maps.sqrt(base)) if beta == 0.75 else base**beta
    return views.move_axis(x / power, -1, 1)
