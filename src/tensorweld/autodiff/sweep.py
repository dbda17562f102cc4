"""The reverse sweep through primitives."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorweld.autodiff import reach
from tensorweld.autodiff.reach import Mask
from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.ir.checks import collecting_checks
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ops import views
from tensorweld.ops.maps import cast, equal, not_equal, where
from tensorweld.ops.reductions import sum_to
from tensorweld.ops.shapes import broadcast_shapes


class Gradient(NamedTuple):
    value: Tensor
    reached: Mask = None
    is_zeroed: bool = True
    """If not, `value` may be NaN outside `reached`. So a chain of maps is zeroed only once."""

    @property
    def zeroed(self) -> Tensor:
        if self.reached is None or self.is_zeroed:
            return self.value
        return where(self.reached, self.value, 0)

    def plus(self, other: "Gradient") -> "Gradient":
        if self.reached is other.reached:
            is_zeroed = self.is_zeroed and other.is_zeroed
            return Gradient(self.value + other.value, self.reached, is_zeroed)
        return Gradient(self.zeroed + other.zeroed, reach.either(self.reached, other.reached))


class Sweep:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.active = set(inputs)
        self.grads: dict[Tensor, Gradient] = {}
        self.pending: list[Node] = []

    def schedule(self, nodes: Iterable[Node]) -> None:
        """Queue those of the nodes, given in order, that depend on the inputs."""
        for node in nodes:
            if not self.active.isdisjoint(node.inputs):
                self.active.update(x for x in node.outputs if x.dtype.is_inexact)
                self.pending.append(node)

    def gradient_of(self, x: Tensor) -> Tensor:
        return self.grads[x].zeroed if x in self.grads else views.full(x.shape, 0, x.dtype)

    def accumulate(self, x: Tensor, grad: Gradient | None) -> None:
        if grad is None or x not in self.active:
            return
        with collecting_checks():  # The broadcast makes the same checks, and keeps them.
            shape = broadcast_shapes(grad.value.shape, x.shape)
        value, reached = views.broadcast_to(grad.value, shape), reach.narrowed(grad.reached, shape)
        grad = Gradient(value, reached, grad.is_zeroed)
        if shape != x.shape:
            grad = Gradient(sum_to(grad.zeroed, x.shape), reach.narrowed(reached, x.shape))
        grad = grad._replace(value=cast(grad.value, x.dtype))
        self.grads[x] = self.grads[x].plus(grad) if x in self.grads else grad

    def run(self) -> None:
        while self.pending:
            node = self.pending.pop()
            if any(x in self.grads for x in node.outputs):
                with stamping(node.origin):
                    if node.op.kind is Kind.REGION and not node.op.vjp:
                        self._open(node)
                    else:
                        self.pull_back(node)

    def _open(self, node: Node) -> None:
        """Go on through a copy of the region's body."""
        inner = node.attrs["body"].inline(*node.inputs)
        self.schedule(nodes_behind(inner, stop=node.inputs))
        for copy, output in zip(inner, node.outputs, strict=True):
            self.accumulate(copy, self.grads.get(output))

    def pull_back(self, node: Node) -> None:
        subject = node.op.name + (f" at {node.origin}" if node.origin else "")
        if not node.op.vjp:
            raise UnsupportedError(
                f"{subject} has no derivative. Stop the gradient before it reaches this op, "
                "or wrap the op in a custom op that has one."
            )
        reached = [self.grads[x].reached if x in self.grads else None for x in node.outputs]
        masks = reach.operand_masks(node, reached)
        if node.op.kind is Kind.MAP:
            given, is_zeroed = [self.grads[node.output].value], self.grads[node.output].is_zeroed
        else:
            given, is_zeroed = list(map(self.gradient_of, node.outputs)), True
        operands = node.inputs
        if reach.multiplies_across(node):
            operands = tuple(map(_without_unreached, operands, masks))
        grad, result = (tuple(given), node.outputs) if len(given) > 1 else (given[0], node.output)
        grads = node.op.vjp(grad, result, *operands, **node.attrs)
        if len(grads) != len(node.inputs) or not all(isinstance(x, Tensor | None) for x in grads):
            raise ModelError(
                f"The derivative of {subject} must give a gradient or None for each of its "
                f"{len(node.inputs)} operands, but gave {list(grads)}."
            )
        for x, part, mask in zip(node.inputs, grads, masks, strict=True):
            if part is None or x not in self.active:
                continue
            try:
                if node.op.kind is Kind.REGION:
                    like = {node.outputs[0].shape: reached[0], x.shape: mask}
                    self.accumulate(x, _from_custom_rule(part, like.get(part.shape)))
                else:
                    self.accumulate(x, Gradient(part, mask, is_zeroed and reach.only_moves(node)))
            except ModelError as error:
                raise ModelError(
                    f"The derivative of {subject} gave {part!r} for {x!r}: {error}."
                ) from None


def _without_unreached(x: Tensor, mask: Mask) -> Tensor:
    mask = reach.narrowed(mask, x.shape)
    if mask is None or mask.size == 1:  # If none of it is reached, the other masks say so too.
        return x
    if x.value is not None and np.isfinite(x.value).all():
        return x
    return where(mask, x, 0)


def _from_custom_rule(part: Tensor, mask: Mask) -> Gradient:
    """A rule may give a gradient to elements that its op never reads. Only NaN is taken away."""
    if mask is None:
        return Gradient(part)
    return Gradient(part, mask | (equal(part, part) & not_equal(part, 0)), is_zeroed=False)
