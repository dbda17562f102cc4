"""Layer, group and batch normalisation, forwards and backwards."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorweld.frontends.torch.aten.registry import Call, lowers
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Shape, product
from tensorweld.ops import maps, nn, reductions, views
from tensorweld.ops.maps import widen
from tensorweld.ops.math import rsqrt

Axes: TypeAlias = tuple[int, ...]
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor]


class _Sets(NamedTuple):
    """The elements of `x` along `axes` are normalised together."""

    x: Tensor
    axes: Axes
    gamma_shape: Shape


def _like(parameter: Tensor, x: Tensor, shape: Shape) -> Tensor:
    return views.reshape(maps.cast(parameter, x.dtype), shape)


def _normalize(
    sets: _Sets, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the mean, the inverse deviation and the variance."""
    x, axes, shape = sets
    mean, centred, variance = nn.moments(x, axes)
    inverse = rsqrt(variance + eps)
    result = centred * inverse
    if gamma is not None:
        result = result * _like(gamma, x, shape)
    if beta is not None:
        result = result + _like(beta, x, shape)
    return result, mean, inverse, variance


def _gradients(
    sets: _Sets,
    grad: Tensor,
    statistics: tuple[Tensor, Tensor],
    gamma: Tensor | None,
    given: bool = False,
) -> Gradients:
    """For x, gamma and beta. Statistics that were `given` do not depend on x."""
    x, axes, shape = sets
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    mean, inverse = (_like(statistic, x, reduced) for statistic in statistics)
    grad = _like(grad, x, x.shape)
    normal = (x - mean) * inverse
    inner = grad if gamma is None else grad * _like(gamma, x, shape)
    if not given:
        along = reductions.mean(inner * normal, axes, keepdims=True)
        inner = inner - reductions.mean(inner, axes, keepdims=True) - normal * along
    return inner * inverse, reductions.sum_to(grad * normal, shape), reductions.sum_to(grad, shape)


def _by_row(x: Tensor, shape: Shape) -> _Sets:
    first = x.rank - len(shape)
    return _Sets(widen(x), tuple(range(first, x.rank)), x.shape[first:])


def _by_group(x: Tensor, groups: int) -> _Sets:
    batch, channels, *spatial = x.shape
    split = (groups, channels // groups)
    grouped = views.reshape(widen(x), (batch, *split, *spatial))
    return _Sets(grouped, tuple(range(2, x.rank + 1)), (*split, *[1] * len(spatial)))


def _by_channel(x: Tensor) -> _Sets:
    return _Sets(widen(x), (0, *range(2, x.rank)), (x.shape[1], *[1] * (x.rank - 2)))


@lowers("native_layer_norm")
def _layer_norm(
    call: Call, x: Tensor, shape: Shape, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> Sequence[Tensor]:
    return _normalize(_by_row(x, shape), gamma, beta, eps)[:3]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(call: Call, grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
    shape, mean, inverse, gamma, *_ = rest
    return _gradients(_by_row(x, shape), grad, (mean, inverse), gamma)


@lowers("native_group_norm")
def _group_norm(call: Call, x: Tensor, *rest: Any) -> Sequence[Tensor]:
    gamma, beta, *_, groups, eps = rest
    return _normalize(_by_group(x, groups), gamma, beta, eps)[:3]


@lowers("native_group_norm_backward")
def _group_norm_backward(call: Call, grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
    mean, inverse, gamma, *_, groups, _ = rest
    return _gradients(_by_group(x, groups), grad, (mean, inverse), gamma)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_given(call: Call, x: Tensor, *rest: Any) -> list[Tensor]:
    gamma, beta, mean, variance, *_, eps = rest
    saved = [views.full(type.shape, 0, type.dtype) for type in call.types[1:3] if type]
    return [nn.batch_norm(x, mean, variance, gamma, beta, eps), *saved]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(call: Call, x: Tensor, *rest: Any) -> Sequence[Tensor]:
    gamma, beta, *_, eps = rest
    return _normalize(_by_channel(x), gamma, beta, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm_updating(call: Call, x: Tensor, *rest: Any) -> Sequence[Tensor]:
    gamma, beta, old_mean, old_variance, training, momentum, eps = rest
    if not training:
        return [*_batch_norm_given(call, x, *rest), old_mean, old_variance]
    result, mean, inverse, variance = _normalize(_by_channel(x), gamma, beta, eps)
    count = product((x.shape[0], *x.shape[2:]))
    unbiased = variance * (as_tensor(count, variance.dtype) / (count - 1))

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return maps.add(_like(old, new, new.shape) * (1 - momentum), new * momentum)

    return result, mean, inverse, updated(old_mean, mean), updated(old_variance, unbiased)


@lowers("native_batch_norm_backward")
def _batch_norm_backward(call: Call, grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
    gamma, given_mean, given_variance, mean, inverse, training, eps, _ = rest
    if not training:
        mean, inverse = given_mean, rsqrt(widen(given_variance) + eps)
    return _gradients(_by_channel(x), grad, (mean, inverse), gamma, given=not training)
