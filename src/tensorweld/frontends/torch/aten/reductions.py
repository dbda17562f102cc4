"""Reductions, scans, sorting and softmax."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorweld.frontends.torch.aten.registry import Call, lowers, with_an_axis
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.ops import indexing, maps, nn, reductions, views
from tensorweld.ops import math as functions
from tensorweld.ops.maps import widen

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Dims:
    """To torch, an empty list means every axis."""
    return None if not x.rank or (isinstance(dims, Sequence) and not dims) else dims


def _accumulated(call: Call, x: Tensor) -> Tensor:
    dtype = DType.INT64 if call.dtype is DType.BOOL else call.dtype.widened
    return maps.cast(maps.cast(x, call.dtype), dtype)


def _reduction(names: str, reduce: Callable[..., Tensor]) -> None:
    @lowers(names)
    def rule(call: Call, x: Tensor, dims: Dims = None, keep: bool = False, **_: Any) -> Tensor:
        return reduce(_accumulated(call, x), _axes(x, dims), keep)


_reduction("sum", reductions.sum)
_reduction("mean", reductions.mean)
_reduction("prod", reductions.prod)
_reduction("amax max.default", reductions.max)
_reduction("amin min.default", reductions.min)
_reduction("logsumexp", functions.logsumexp)


def _logical(name: str, reduce: Callable[..., Tensor]) -> None:
    @lowers(name)
    def rule(call: Call, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
        return reduce(maps.cast(x, DType.BOOL), dims if x.rank else None, keep)


_logical("any", reductions.max)
_logical("all", reductions.min)


def _extreme(name: str, reduce: Callable[..., Tensor], find: Callable[..., Tensor]) -> None:
    @lowers(f"arg{name}")
    def position(call: Call, x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor:
        if axis is None:
            return find(views.reshape(x, [x.size]), 0)
        return find(with_an_axis(x), axis, keep)

    @lowers(f"{name}.dim")
    def both(call: Call, x: Tensor, axis: int, keep: bool = False) -> tuple[Tensor, Tensor]:
        return reduce(with_an_axis(x), axis, keep), position(call, x, axis, keep)


_extreme("max", reductions.max, reductions.argmax)
_extreme("min", reductions.min, reductions.argmin)


@lowers("var.correction")
def variance(
    call: Call, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    correction = 1 if correction is None else correction
    return functions.variance(widen(x), _axes(x, dims), keepdim, correction)


@lowers("std.correction")
def _deviation(call: Call, *args: Any, **kwargs: Any) -> Tensor:
    return maps.sqrt(variance(call, *args, **kwargs))


def _with_mean(name: str, spread: Callable[..., Tensor]) -> None:
    @lowers(name)
    def rule(call: Call, x: Tensor, dims: Dims = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return spread(call, x, dims, **kwargs), reductions.mean(x, _axes(x, dims), keepdims=True)


_with_mean("var_mean.correction", variance)
_with_mean("std_mean.correction", _deviation)


@lowers("cumsum")
def _cumsum(call: Call, x: Tensor, axis: int, **_: Any) -> Tensor:
    return reductions.cumsum(with_an_axis(_accumulated(call, x)), axis)


def _running_extreme(name: str, scan: Callable[[Tensor, int], Tensor]) -> None:
    @lowers(name)
    def rule(call: Call, x: Tensor, axis: int) -> list[Tensor]:
        x = with_an_axis(x)
        found = scan(x, axis := axis % x.rank)
        return [found, reductions.places_of_extremes(x, found, axis)]


_running_extreme("cummax", reductions.cummax)
_running_extreme("cummin", reductions.cummin)


@lowers("cumprod")
def _cumprod(call: Call, x: Tensor, axis: int, **_: Any) -> Tensor:
    return reductions.cumprod(with_an_axis(_accumulated(call, x)), axis)


@lowers("sort.default sort.stable")
def _sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    order = reductions.argsort(x, dim, descending)
    return indexing.take_along_axis(x, order, dim), order


@lowers("topk")
def _top(
    call: Call, x: Tensor, count: Size, axis: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Tensor, Tensor]:
    x = with_an_axis(x)
    order = views.narrow(reductions.argsort(x, axis, largest), axis, 0, count if call.shape else 1)
    return indexing.take_along_axis(x, order, axis), order


@lowers("_softmax")
def _softmax(call: Call, x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return nn.softmax(with_an_axis(widen(x)), axis)


@lowers("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, axis: int, dtype: Any = None) -> Tensor:
    return nn.softmax(with_an_axis(_accumulated(call, x)), axis, zero_masked_rows=True)


@lowers("_log_softmax")
def _log_softmax(call: Call, x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return nn.log_softmax(with_an_axis(widen(x)), axis)


@lowers("_softmax_backward_data")
def _softmax_backward(call: Call, grad: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    grad, y = with_an_axis(widen(grad)), with_an_axis(widen(y))
    return (grad - reductions.sum(grad * y, axis, keepdims=True)) * y


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, grad: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    grad, y = with_an_axis(widen(grad)), with_an_axis(widen(y))
    return grad - maps.exp(y) * reductions.sum(grad, axis, keepdims=True)
