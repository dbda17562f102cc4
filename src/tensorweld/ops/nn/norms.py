"""Normalisation blocks. The statistics of 16-bit floats are taken in float32."""

from tensorweld.errors import ModelError
from tensorweld.ir.node import Operand, Tensor, as_tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.math import rsqrt, widened
from tensorweld.ops.reductions import Axes
from tensorweld.ops.regions import block
from tensorweld.ops.shapes import normalize_axes


def _along(parameter: Operand, x: Tensor, axes: tuple[int, ...]) -> Operand:
    """Line up a parameter that has one axis for each of `axes`. Others broadcast as they are."""
    if not isinstance(parameter, Tensor) or not axes or parameter.rank != len(axes):
        return parameter
    sizes = dict(zip(axes, parameter.shape, strict=True))
    return views.reshape(parameter, [sizes.get(axis, 1) for axis in range(axes[0], x.rank)])


def _scale_shift(
    x: Tensor, gamma: Operand | None, beta: Operand | None, axes: tuple[int, ...]
) -> Tensor:
    scaled = x if gamma is None else x * _along(gamma, x, axes)
    return scaled if beta is None else scaled + _along(beta, x, axes)


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x less the mean, and the variance, with the reduced axes kept."""
    mean = reductions.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, centred, reductions.mean(centred * centred, axes, keepdims=True)


def _standardize(x: Tensor, axes: tuple[int, ...], eps: Operand) -> Tensor:
    _, centred, variance = moments(x, axes)
    return centred * rsqrt(variance + eps)


@block
@widened
def layer_norm(
    x: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    eps: Operand = 1e-5,
    axis: Axes = -1,
) -> Tensor:
    """(x - mean)/sqrt(var + eps)·gamma + beta, over `axis`: one axis or several."""
    axes = normalize_axes(axis, x.rank)
    return _scale_shift(_standardize(x, axes, eps), gamma, beta, axes)


@block
@widened
def rms_norm(
    x: Tensor, gamma: Operand | None = None, eps: Operand = 1e-5, axis: Axes = -1
) -> Tensor:
    """x/sqrt(mean(x²) + eps)·gamma, over `axis`: one axis or several."""
    axes = normalize_axes(axis, x.rank)
    scale = rsqrt(reductions.mean(x * x, axes, keepdims=True) + eps)
    return _scale_shift(x * scale, gamma, None, axes)


@block
def residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    eps: Operand = 1e-5,
    axis: Axes = -1,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """layer_norm(x + residual), followed by the sum itself if `return_sum`."""
    total = x + residual
    result = layer_norm(total, gamma, beta, eps, axis)
    return (result, total) if return_sum else result


@block
def residual_rms_norm(
    x: Tensor,
    residual: Tensor,
    gamma: Operand | None = None,
    eps: Operand = 1e-5,
    axis: Axes = -1,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """rms_norm(x + residual), followed by the sum itself if `return_sum`."""
    total = x + residual
    result = rms_norm(total, gamma, eps, axis)
    return (result, total) if return_sum else result


@block
@widened
def batch_norm(
    x: Tensor,
    mean: Operand,
    var: Operand,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    eps: Operand = 1e-5,
    axis: int = 1,
) -> Tensor:
    """(x - mean)/sqrt(var + eps)·gamma + beta, with given statistics for the channels at `axis`."""
    axes = normalize_axes(axis, x.rank) if x.rank > 1 else ()
    scale = rsqrt(maps.add(_along(var, x, axes), as_tensor(eps, x.dtype)))
    with stamping(mark="batch_norm"):  # Folding constant statistics hides the formula.
        return _scale_shift((x - _along(mean, x, axes)) * scale, gamma, beta, axes)


@block
@widened
def group_norm(
    x: Tensor,
    groups: int,
    gamma: Operand | None = None,
    beta: Operand | None = None,
    eps: Operand = 1e-5,
) -> Tensor:
    """Normalise each group of channels of each sample. x is [batch, channels, ...]."""
    if x.rank < 2 or groups < 1:
        raise ModelError(f"group_norm cannot split {x.type} into {groups} groups of channels")
    batch, channels, *spatial = x.shape
    grouped = views.reshape(x, (batch, groups, channels // groups, *spatial))
    normal = _standardize(grouped, tuple(range(2, grouped.rank)), eps)
    return _scale_shift(views.reshape(normal, x.shape), gamma, beta, (1,))


@block
@widened
def instance_norm(
    x: Tensor, gamma: Operand | None = None, beta: Operand | None = None, eps: Operand = 1e-5
) -> Tensor:
    """Normalise each channel of each sample. x is [batch, channels, ...]."""
    if x.rank < 3:
        raise ModelError(f"instance_norm needs [batch, channels, ...], not {x.type}")
    return _scale_shift(_standardize(x, tuple(range(2, x.rank)), eps), gamma, beta, (1,))
