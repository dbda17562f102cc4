"""Strides at the border. Kernels take and give dense arrays, so strides become views in a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from tensorweld.frontends.torch.devices import to_array, to_tensor
from tensorweld.frontends.torch.sizes import Sizes
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, placeholder
from tensorweld.ir.size import Shape, Size, evaluate, evaluate_shape, maximum, product
from tensorweld.ops import views

Reader: TypeAlias = Callable[[torch.Tensor], Array]
Writer: TypeAlias = Callable[[Array], torch.Tensor]


class Layout(NamedTuple):
    """A tensor's strides, and its axes in the order of memory, outermost first."""

    shape: Shape
    strides: Shape
    order: tuple[int, ...]
    is_dense: bool

    @staticmethod
    def of(shape: Shape, strides: Shape, hint: Callable[[Size], int]) -> "Layout":
        # An axis with one element can go anywhere, so it stays where it is.
        real = [axis for axis, size in enumerate(shape) if size != 1 and 0 not in shape]
        ranked = iter(sorted(real, key=lambda axis: -hint(strides[axis])))
        order = tuple(next(ranked) if axis in real else axis for axis in range(len(shape)))
        dense = _dense_strides(shape, order)
        return Layout(shape, strides, order, all(hint(dense[a]) == hint(strides[a]) for a in real))

    @staticmethod
    def like(example: torch.Tensor, sizes: Sizes) -> "Layout":
        return Layout.of(sizes.shape(example.shape), sizes.shape(example.stride()), sizes.hint)

    @property
    def span(self) -> Size:
        """How many elements lie from the first to the last, both included."""
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def _dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(product(shape[axis] for axis in axes) for axes in inner)


def nested(layout: Layout, hint: Callable[[Size], int]) -> tuple[Layout, list[Size]] | None:
    """If each stride is a multiple of the next: a layout that is part of a dense tensor's, and the
    sizes of that. The layout is the given one, except at sizes that make its rows overlap.
    """
    axes = [axis for axis in layout.order if layout.shape[axis] != 1]
    extents: list[Size] = []
    strides, inner, count = list(layout.strides), cast(Size, 1), cast(Size, 1)
    for axis in reversed(axes):
        outer = layout.strides[axis]
        extent = outer // inner
        if extent * inner != outer or hint(extent) < hint(count):
            return None
        extents.insert(0, maximum(extent, count))
        strides[axis], inner, count = product(extents), outer, layout.shape[axis]
    return layout._replace(strides=tuple(strides)), [count, *extents]


def nested_view(flat: Tensor, layout: Layout, extents: Sequence[Size]) -> Tensor:
    """`as_strided` as a slice of a dense tensor, from what `nested` gives."""
    counts = [layout.shape[axis] for axis in layout.order if layout.shape[axis] != 1] + [1]
    # The slice reads none of the padding, which only makes the last row whole.
    padded = views.pad(flat, [(0, maximum(product(extents) - flat.size, 0))])
    whole = views.reshape(views.narrow(padded, 0, 0, product(extents)), extents)
    part = views.strided_slice(whole, [0] * whole.rank, [1] * whole.rank, counts)
    ordered = views.reshape(part, [layout.shape[axis] for axis in layout.order])
    return views.transpose(ordered, views.inverse_order(layout.order))


@dataclass(frozen=True)
class Entry:
    """How a tensor enters a graph: as the dense `input`, of which `value` is a view."""

    input: Tensor
    value: Tensor
    repeated: tuple[int, ...]
    """The axes of stride 0, of which only the first element is passed."""
    layout: Layout
    by_span: bool

    @staticmethod
    def of(name: str, example: torch.Tensor, sizes: Sizes) -> "Entry":
        dtype, shape = sizes.type_of(example)
        strides = sizes.shape(example.stride())
        repeated = tuple(a for a, n in enumerate(shape) if strides[a] == 0 and n not in (0, 1))
        stored = tuple(1 if axis in repeated else size for axis, size in enumerate(shape))
        layout = Layout.of(stored, strides, sizes.hint)
        if not layout.is_dense and (found := nested(layout, sizes.hint)):
            layout, extents = found
            flat = placeholder(name, dtype, [maximum(layout.span, 0)])
            view = nested_view(flat, layout, extents)
            return Entry(flat, views.broadcast_to(view, shape), repeated, layout, True)
        # If windows overlap, the runtime makes a dense copy.
        dense = placeholder(name, dtype, [stored[axis] for axis in layout.order])
        view = views.transpose(dense, views.inverse_order(layout.order))
        return Entry(dense, views.broadcast_to(view, shape), repeated, layout, False)

    def reader(self, symbols: Mapping[str, int]) -> Reader:
        order = self.layout.order
        if not (self.repeated or self.by_span) and order == tuple(sorted(order)):
            return to_array
        shape = evaluate_shape(self.layout.shape, symbols)
        strides = evaluate_shape(self.layout.strides, symbols)
        span = evaluate(self.input.size, symbols)

        def read(x: torch.Tensor) -> Any:
            if self.repeated:
                x = x.as_strided(shape, x.stride()) if x.numel() else x.new_empty(shape)
            if not self.by_span:
                return to_array(x.permute(order))
            if not x.numel():
                return to_array(x.new_empty(span))
            # Rows may overlap at these sizes, or an operator's result differ from its traced one.
            if x.stride() != strides:
                x = x.new_empty_strided(shape, strides).copy_(x)
            return to_array(x.as_strided((span,), (1,)))

        return read


@dataclass(frozen=True)
class Exit:
    """How a value leaves a graph: as the dense `output`, which is then given torch's strides."""

    output: Tensor
    layout: Layout

    @staticmethod
    def of(value: Tensor, example: torch.Tensor, sizes: Sizes) -> "Exit":
        layout = Layout.like(example, sizes)
        return Exit(before_reshapes(views.transpose(value, layout.order)), layout)

    def writer(self, symbols: Mapping[str, int]) -> Writer:
        dtype: DType = self.output.dtype
        shape = evaluate_shape(self.layout.shape, symbols)
        wanted = evaluate_shape(self.layout.strides, symbols)
        dense = evaluate_shape(_dense_strides(shape, self.layout.order), {})
        strides = tuple(
            free if size == 1 or 0 in shape else needed
            for size, free, needed in zip(shape, wanted, dense, strict=True)
        )

        def write(array: Array) -> torch.Tensor:
            # In place, since autograd forbids changes to a view that a compiled graph returns.
            return to_tensor(array, dtype).as_strided_(shape, strides)

        def write_with_gaps(array: Array) -> torch.Tensor:
            x = write(array)
            return x.new_empty_strided(shape, wanted).copy_(x)

        is_plain = evaluate_shape(self.output.shape, symbols) == shape and 0 not in shape
        if is_plain and wanted == _dense_strides(shape, range(len(shape))):
            return partial(to_tensor, dtype=dtype)
        return write if strides == wanted or 0 in wanted else write_with_gaps


def before_reshapes(x: Tensor) -> Tensor:
    while x.node and x.node.op.name == "reshape":
        x = x.node.inputs[0]
    return x
