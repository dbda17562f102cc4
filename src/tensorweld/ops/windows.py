"""Sliding windows over a tensor's last axes, and the sum that puts them back together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import ARITHMETIC, Array
from tensorweld.ir.element import Expr, Index, Literal, Load, Reduce, axes_over, guard, positions
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import Poly, Shape, Size, ceil_div, maximum, minimum
from tensorweld.ops import maps, views
from tensorweld.ops.shapes import common_dtype, require_valid_shape

Steps: TypeAlias = int | Sequence[int]
Pads: TypeAlias = Size | Sequence[Size | tuple[Size, Size]]
"""One width for every side, or for each axis a width or a `(before, after)` pair."""


def per_axis(values: Any, rank: int, what: str) -> tuple[Any, ...]:
    """One value for each spatial axis, from that many or from one for all."""
    given = tuple(values) if isinstance(values, list | tuple | range) else (values,)
    if len(given) not in (1, rank):
        raise ModelError(f"{what} {given} must have one entry for each of the {rank} spatial axes")
    return given if len(given) == rank else given * rank


def _whole(number: Any, what: str) -> int:
    if not isinstance(number, Integral):
        raise ModelError(f"{what} must be given in integers, not as {number!r}")
    return int(number)


def steps_per_axis(steps: Steps, rank: int, what: str) -> tuple[int, ...]:
    given = tuple(_whole(step, what) for step in per_axis(steps, rank, what))
    if any(step < 1 for step in given):
        raise ModelError(f"{what} {given} must be 1 or more")
    return given


def pad_pairs(pads: Pads, rank: int) -> tuple[tuple[Size, Size], ...]:
    def size(width: Any) -> Size:
        return width if isinstance(width, Poly) else _whole(width, "the padding")

    given: tuple[Any, ...] = per_axis(pads, rank, "the padding")
    pairs = [pad if isinstance(pad, list | tuple) else (pad, pad) for pad in given]
    if any(len(pair) != 2 for pair in pairs):
        raise ModelError(f"the padding {given} must hold widths or (before, after) pairs")
    return tuple((size(before), size(after)) for before, after in pairs)


def span(taps: Size, dilation: int) -> Size:
    """How many elements a window reaches over."""
    return (taps - 1) * dilation + 1


def same_pads(
    sizes: Shape, kernel: Shape, strides: Steps = 1, dilations: Steps = 1, odd_first: bool = False
) -> list[tuple[Size, Size]]:
    """The padding that gives ceil(size / stride) windows. An odd element goes last by default."""
    strides = steps_per_axis(strides, len(sizes), "the strides")
    dilations = steps_per_axis(dilations, len(sizes), "the dilations")
    pairs = []
    for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        total = maximum((ceil_div(size, stride) - 1) * stride + span(taps, dilation) - size, 0)
        half = total // 2
        pairs.append((total - half, half) if odd_first else (half, total - half))
    return pairs


@dataclass(frozen=True)
class Sliding:
    """On each axis, tap `k` of window `i` lies at `i * stride + k * dilation - before`."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    counts: Shape

    @staticmethod
    def over(
        sizes: Shape,
        kernel: Size | Sequence[Size],
        strides: Steps = 1,
        pads: Pads = 0,
        dilations: Steps = 1,
        ceil_mode: bool = False,
    ) -> Sliding:
        """The windows that fit the padded sizes. `ceil_mode` adds one that starts inside."""
        rank = len(sizes)
        taps: Shape = per_axis(kernel, rank, "the kernel")
        if any(isinstance(size, int) and size < 1 for size in taps):
            raise ModelError(f"the kernel {taps} must be 1 or more on each axis")
        strides = steps_per_axis(strides, rank, "the strides")
        dilations = steps_per_axis(dilations, rank, "the dilations")
        pairs = pad_pairs(pads, rank)
        counts = []
        for axis, (before, after) in enumerate(pairs):
            stride = strides[axis]
            room = sizes[axis] + before + after - span(taps[axis], dilations[axis])
            count = room // stride + 1
            if ceil_mode:
                starts_inside = ceil_div(sizes[axis] + before, stride)
                count = minimum(ceil_div(room, stride) + 1, starts_inside)
            counts.append(count)
        return Sliding(taps, strides, dilations, tuple(pair[0] for pair in pairs), tuple(counts))

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(vars(self))

    def along(self, axis: int) -> Sliding:
        return Sliding(**{name: (values[axis],) for name, values in self.attrs.items()})

    def shifted(self, before: Sequence[Size]) -> Sliding:
        return replace(self, before=tuple(before))

    def require_fits(self, sizes: Shape) -> None:
        if len(sizes) != self.rank:
            raise ModelError(f"the kernel {self.kernel} needs {self.rank} spatial axes")
        require_valid_shape(self.kernel)
        for count in self.counts:
            require_at_most(1, count, f"the kernel {self.kernel} must fit the padded input {sizes}")

    def place(self, windows: Index, taps: Index) -> Index:
        axes = zip(windows, taps, self.strides, self.dilations, self.before, strict=True)
        return tuple(i * stride + k * dilation - before for i, k, stride, dilation, before in axes)

    def load(self, x: Tensor, leading: Index, windows: Index, taps: Index, fill: float) -> Expr:
        """One tap of one window of `x`, which is `fill` in the padding."""
        place = self.place(windows, taps)
        sizes = x.shape[len(leading) :]
        margins = [m for i, size in zip(place, sizes, strict=True) for m in (i, size - 1 - i)]
        return guard(margins, Load(x, (*leading, *place)), Literal(fill, x.dtype))

    def places(self) -> tuple[Array, ...]:
        """`place` for every window and tap, as arrays that broadcast to `counts + kernel`."""
        shape: Any = self.counts + self.kernel
        grid: Any = np.indices(shape, sparse=True)
        return self.place(grid[: self.rank], grid[self.rank :])  # type: ignore[return-value]

    def of_array(self, x: Array, fill: float) -> Array:
        # One element of padding at each end stands for all of it.
        lead = x.ndim - self.rank
        padded = np.pad(x, [(0, 0)] * lead + [(1, 1)] * self.rank, constant_values=fill)
        pairs = zip(self.places(), x.shape[lead:], strict=True)
        return padded[(..., *(np.clip(place, -1, size) + 1 for place, size in pairs))]


def _window_type(x: Tensor, *, fill: float, **attrs: Any) -> TensorType:
    sliding = Sliding(**attrs)
    sliding.require_fits(x.shape[-sliding.rank :])
    return TensorType(x.dtype, (*x.shape[: -sliding.rank], *sliding.counts, *sliding.kernel))


def _window_element(index: Index, x: Tensor, *, fill: float, **attrs: Any) -> Expr:
    sliding = Sliding(**attrs)
    lead = x.rank - sliding.rank
    return sliding.load(x, index[:lead], index[lead : x.rank], index[x.rank :], fill)


def _window_vjp(
    grad: Tensor, out: Tensor, x: Tensor, *, fill: float, **attrs: Any
) -> tuple[Tensor]:
    sliding = Sliding(**attrs)
    return (overlap_add(grad, sliding, x.shape[-sliding.rank :]),)


_window = primitive(
    Op(
        "window",
        Kind.VIEW,
        _window_type,
        lambda x, fill, **attrs: Sliding(**attrs).of_array(x, fill),
        _window_element,
        _window_vjp,
    )
)


def _overlap_add_type(x: Tensor, *, sizes: Shape, **attrs: Any) -> TensorType:
    sliding = Sliding(**attrs)
    sliding.require_fits(require_valid_shape(sizes))
    lead = x.rank - 2 * sliding.rank
    if lead < 0:
        raise ModelError("it needs an axis of windows and an axis of taps for each spatial axis")
    for size, wanted in zip(x.shape[lead:], sliding.counts + sliding.kernel, strict=True):
        require_equal(size, wanted, "the windows must cover the result")
    return TensorType(common_dtype([x], ARITHMETIC), (*x.shape[:lead], *sizes))


def _overlap_add_array(x: Array, *, sizes: tuple[int, ...], **attrs: Any) -> Any:
    sliding = Sliding(**attrs)
    x = maps.widen_array(x)
    padded = np.zeros((*x.shape[: -2 * sliding.rank], *(size + 2 for size in sizes)), x.dtype)
    pairs = zip(sliding.places(), sizes, strict=True)
    index: Any = (..., *(np.clip(place, -1, size) + 1 for place, size in pairs))
    np.add.at(padded, index, x)
    inner: Any = (..., *[slice(1, -1)] * sliding.rank)
    return padded[inner]


def _overlap_add_element(index: Index, x: Tensor, *, sizes: Shape, **attrs: Any) -> Reduce:
    """Each element sums the windows that cover it, so that no two threads write to one place."""
    sliding = Sliding(**attrs)
    lead = len(index) - sliding.rank
    steps = list(zip(sliding.kernel, sliding.strides, sliding.dilations, strict=True))
    over = axes_over([ceil_div(k, s) if d == 1 else k for k, s, d in steps], "r")
    windows: list[Size] = []
    taps: list[Size] = []
    margins: list[Size] = []
    for axis, turn in enumerate(positions(over)):
        kernel, stride, dilation = steps[axis]
        place = index[lead + axis] + sliding.before[axis]
        if dilation == 1:
            window, tap = place // stride - turn, place % stride + turn * stride
            margins.append(kernel - 1 - tap)
        else:
            window, tap = (place - turn * dilation) // stride, turn
            margins.append(-((place - turn * dilation) % stride))
        margins += [window, sliding.counts[axis] - 1 - window]
        windows.append(0 if sliding.counts[axis] == 1 else window)
        taps.append(0 if kernel == 1 else tap)
    value = guard(margins, Load(x, (*index[:lead], *windows, *taps)), Literal(0, x.dtype))
    return Reduce(maps.add, 0, over, value)


_overlap_add = primitive(
    Op(
        "overlap_add",
        Kind.REDUCE,
        _overlap_add_type,
        _overlap_add_array,
        _overlap_add_element,
        lambda grad, out, x, sizes, **attrs: (window(grad, Sliding(**attrs)),),
        cost=1,
    )
)


def window(x: Tensor, sliding: Sliding, fill: float = 0) -> Tensor:
    """`[..., *sizes]` as `[..., *counts, *kernel]`, with `fill` in the padding."""
    return _window(x, fill=fill, **sliding.attrs)


def along(x: Tensor, axis: int, length: Size, step: int = 1) -> Tensor:
    """Windows over one axis, which counts from the front. Their taps are a new last axis."""
    sliding = Sliding.over((x.shape[axis],), length, step)
    return views.move_axis(window(views.move_axis(x, axis, -1), sliding), -2, axis)


def overlap_add(windows: Tensor, sliding: Sliding, sizes: Sequence[Size]) -> Tensor:
    """The transpose of `window`: `[..., *counts, *kernel]` summed into `[..., *sizes]`."""
    return _overlap_add(windows, sizes=tuple(sizes), **sliding.attrs)
