"""Convolution, pooling and resampling, forwards and backwards."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorweld.autodiff import gradients, watch
from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import conv, pooling, reductions, repeating, views
from tensorweld.ops.image import resample, sampling
from tensorweld.ops.maps import widen
from tensorweld.ops.windows import per_axis

Ints: TypeAlias = Sequence[int]


def _pull_back(function: Callable[..., Tensor], grad: Tensor, *operands: Tensor) -> list[Tensor]:
    watched = [watch(widen(x)) for x in operands]
    return gradients([function(*watched)], [widen(grad)], watched)


def _require_fixed(*steps: Any) -> None:
    refuse_unless(all(isinstance(step, int) for step in steps), "a stride or group that varies")


@lowers("convolution")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    strides, pads, dilations, transposed, extra, groups = rest
    _require_fixed(*strides, *dilations, groups)
    operands = widen(x), widen(weight), None if bias is None else widen(bias)
    if transposed:
        return conv.conv_transpose(*operands, strides, pads, dilations, groups, extra)
    return conv.conv(*operands, strides, pads, dilations, groups)


@lowers("convolution_backward")
def _convolution_backward(
    call: Call, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    _, strides, pads, dilations, transposed, _, groups, _ = rest
    _require_fixed(*strides, *dilations, groups)
    grad, x, weight = map(widen, (grad, x, weight))
    geometry = strides, pads, dilations, groups
    if transposed:
        whole = conv.conv(grad, weight, None, *geometry)
        x_grad = views.strided_slice(whole, [0] * x.rank, [1] * x.rank, x.shape)
    else:
        x_grad = conv.conv_input_gradient(grad, weight, x.shape[2:], *geometry)
    result, source = (x, grad) if transposed else (grad, x)
    return (
        x_grad,
        conv.conv_weight_gradient(result, source, weight.shape[2:], *geometry),
        reductions.sum(grad, (0, *range(2, grad.rank))),
    )


def _pooling_rules(rank: int) -> None:
    def window_of(
        kernel: Ints, strides: Ints = (), pads: Any = 0, dilations: Any = 1, ceil: bool = False
    ) -> tuple[Any, ...]:
        return per_axis(kernel, rank, "the kernel"), strides or None, pads, dilations, ceil

    def average(
        x: Tensor,
        kernel: Ints,
        strides: Ints = (),
        pads: Any = 0,
        ceil: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        refuse_unless(x.dtype.is_float, "an average of integers")
        sizes, steps, *_ = window_of(kernel, strides)
        return pooling.average_pool(x, sizes, steps, pads, 1, ceil, count_padding, divisor)

    @lowers(f"max_pool{rank}d_with_indices")
    def maximum(call: Call, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
        return pooling.max_pool_with_indices(x, *window_of(*window))

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def maximum_backward(call: Call, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
        *window, indices = rest
        return pooling.max_pool_gradient(grad, indices, x.shape[-rank:], *window_of(*window))

    @lowers(f"avg_pool{rank}d_backward")
    def average_backward(call: Call, grad: Tensor, x: Tensor, *window: Any) -> Tensor:
        return _pull_back(lambda x: average(x, *window), grad, x)[0]

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_backward(call: Call, grad: Tensor, x: Tensor) -> Tensor:
        counts = grad.shape[-rank:]
        return _pull_back(lambda x: pooling.adaptive_average_pool(x, counts), grad, x)[0]

    @lowers(f"adaptive_max_pool{rank}d_backward")
    def adaptive_maximum_backward(call: Call, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return pooling.max_unpool(grad, indices, x.shape[-rank:], "add")

    lowers(f"avg_pool{rank}d")(lambda call, *args: average(*args))
    lowers(f"_adaptive_avg_pool{rank}d")(lambda call, *args: pooling.adaptive_average_pool(*args))
    lowers(f"adaptive_max_pool{rank}d")(lambda call, *args: pooling.adaptive_max_pool(*args))


_pooling_rules(2)
_pooling_rules(3)


def _smooth_resize_rules(name: str, mode: str) -> None:
    """torch rewrites every other kind of resizing into indexing before a back end sees it."""

    def resize(x: Tensor, sizes: Shape, align_corners: bool, *scales: float | None) -> Tensor:
        refuse_unless(x.dtype.is_float, "antialiasing of integers")
        given = (*scales, None, None)[:2]
        return resample.interpolate(x, sizes, mode, align_corners, given, antialias=True)

    @lowers(f"{name}_backward")
    def backward(call: Call, grad: Tensor, sizes: Shape, shape: Shape, *rest: Any) -> Tensor:
        zeros = views.full(call.shape, 0, grad.dtype)
        return _pull_back(lambda x: resize(x, sizes, *rest), grad, zeros)[0]

    lowers(f"{name}.default")(lambda call, *args: resize(*args))


_smooth_resize_rules("_upsample_bilinear2d_aa", "linear")
_smooth_resize_rules("_upsample_bicubic2d_aa", "cubic")


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(call: Call, grad: Tensor, x: Tensor, widths: Shape) -> Tensor:
    def pad(x: Tensor) -> Tensor:
        for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
            x = repeating.pad_from_inside(x, -back, before, after, "edge")
        return x

    return _pull_back(pad, grad, x)[0]


@lowers("grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    call: Call, x: Tensor, grid: Tensor, mode: int, border: int, align_corners: bool
) -> Tensor:
    modes = ("linear", "nearest", "cubic")
    borders = ("constant", "edge", "reflect" if align_corners else "symmetric")
    return sampling.grid_sample(x, grid, modes[mode], borders[border], align_corners)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample_backward(
    call: Call, grad: Tensor, x: Tensor, grid: Tensor, *rest: Any
) -> list[Tensor]:
    return _pull_back(lambda x, grid: _grid_sample(call, x, grid, *rest[:3]), grad, x, grid)
