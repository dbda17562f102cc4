"""The reverse sweep of a body, where reading or writing part of an array must cost only that part.

A gradient and its mask are updated where they are, rather than added to as whole arrays.
"""

from collections.abc import Callable
from typing import TypeAlias

from tensorweld.autodiff import reach
from tensorweld.autodiff.sweep import Gradient, Sweep
from tensorweld.ir.node import Node, Tensor
from tensorweld.ops import indexing, views

_Update: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Joins its second operand to the right elements of its first: a gradient, or else a mask."""

WHOLE_VIEWS = ("reshape", "transpose")


class InPlaceSweep(Sweep):
    is_body = False

    def pull_back(self, node: Node) -> None:
        name = node.op.name if self.is_body else ""
        if name in ("slice", "gather") and self._holder(node.inputs[0]) is not None:
            self._read(node)
        elif name == "place" or (name == "scatter" and _replaces_one_place(node)):
            self._write(node)
        else:
            super().pull_back(node)

    def _holder(self, x: Tensor) -> Tensor | None:
        """The nearest tensor that has a gradient so far, of `x` and those that it is a view of."""
        while x not in self.grads:
            if not x.node or x.node.op.name not in ("slice", *WHOLE_VIEWS):
                return None
            x = x.node.inputs[0]
        return x

    def _read(self, node: Node) -> None:
        grad, x, update = self.grads[node.output], node.inputs[0], _joining(node)
        holder = self._holder(x)
        while x is not holder:
            view = x.node
            assert view
            x, update = view.inputs[0], _behind(view, update)
        total = self.grads[x]
        value = update(total.zeroed, grad.zeroed)
        if total.reached is None:
            self.grads[x] = Gradient(value)
        else:
            marks = reach.spread(grad.reached, node.output.shape)
            self.grads[x] = Gradient(value, update(reach.spread(total.reached, x.shape), marks))

    def _write(self, node: Node) -> None:
        """What it wrote takes its part of the gradient, which is then cleared."""
        (base, part, *indices), grad, attrs = node.inputs, self.grads[node.output], node.attrs

        def parted(whole: Tensor) -> tuple[Tensor, Tensor]:
            if node.op.name == "place":
                taken = views.strided_slice(whole, shape=part.shape, **attrs)
            else:
                sources, clamp = attrs["sources"], attrs["clamp"]
                taken = indexing.gather(whole, indices, sources, part.shape, clamp)
            return taken, node.op(whole, views.full(part.shape, 0, whole.dtype), *indices, **attrs)

        taken, left = parted(grad.zeroed)
        marks, left_marks = parted(reach.spread(grad.reached, base.shape))
        self.accumulate(part, Gradient(taken, None if grad.reached is None else marks))
        self.accumulate(base, Gradient(left, left_marks))


def _replaces_one_place(node: Node) -> bool:
    updates, *indices = node.inputs[1:]
    followed = all(n == 1 or a in node.attrs["sources"] for a, n in enumerate(updates.shape))
    return node.attrs["combine"] == "replace" and followed and all(x.size == 1 for x in indices)


def _joining(read: Node) -> _Update:
    def into_slice(total: Tensor, part: Tensor) -> Tensor:
        at = {name: read.attrs[name] for name in ("starts", "steps")}
        write = total.node
        if write and write.op.name == "place" and write.attrs == at:
            base, cleared = write.inputs
            filler = reach.unbroadcast(cleared)
            if cleared.shape == part.shape and filler.scalar == 0:
                return views.place(base, part, **at)
        old = views.strided_slice(total, shape=part.shape, **at)
        return views.place(total, old + part if part.dtype.is_inexact else old | part, **at)

    def into_places(total: Tensor, part: Tensor) -> Tensor:
        how: indexing.Combine = "add" if part.dtype.is_inexact else "maximum"
        sources, clamp = read.attrs["sources"], read.attrs["clamp"]
        return indexing.scatter(total, part, read.inputs[1:], sources, how, clamp)

    return into_slice if read.op.name == "slice" else into_places


def _behind(view: Node, update: _Update) -> _Update:
    """The same update, of the tensor that a view shows. Passes make one write of it."""

    def through(total: Tensor, part: Tensor) -> Tensor:
        seen = update(view.op(total, **view.attrs), part)
        if view.op.name == "slice":
            return views.place(total, seen, view.attrs["starts"], view.attrs["steps"])
        if view.op.name == "transpose":
            return views.transpose(seen, views.inverse_order(view.attrs["order"]))
        return views.reshape(seen, total.shape)

    return through
