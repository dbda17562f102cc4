"""The reverse sweep."""

from collections.abc import Iterable, Sequence

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.ir.checks import collecting_checks
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import PRIMITIVES, Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ops import views
from tensorweld.ops.maps import cast
from tensorweld.ops.reductions import sum_to
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tensorweld.ops.shapes import broadcast_shapes


def watch(x: Tensor) -> Tensor:
    """A copy of `x` to differentiate by, so that other uses of `x` count as constants."""
    return PRIMITIVES["reshape"](x, shape=x.shape)


def gradients(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The gradient for each of `inputs`, given one for each of `outputs`, where None is zero.

    Inputs may be any float tensors, and the sweep does not look behind them.
    """
    for x in inputs:
        if not x.dtype.is_float:
            raise InputError(f"Only floats have gradients, not {x.type}. Cast it to a float first.")
    sweep = _Sweep(inputs)
    sweep.schedule(nodes_behind(outputs, stop=inputs))
    with lowering_blocks(FusionPolicy.for_autodiff()), stamping(made_by="autodiff"):
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if cotangent is not None:
                sweep.accumulate(output, views.broadcast_to(cotangent, output.shape))
        sweep.run()
        return [sweep.gradient_of(x) for x in inputs]


class _Sweep:
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.active = set(inputs)
        self.grads: dict[Tensor, Tensor] = {}
        self.pending: list[Node] = []

    def schedule(self, nodes: Iterable[Node]) -> None:
        """Queue those of the nodes, given in order, that depend on the inputs."""
        for node in nodes:
            if not self.active.isdisjoint(node.inputs):
                self.active.update(x for x in node.outputs if x.dtype.is_float)
                self.pending.append(node)

    def gradient_of(self, x: Tensor) -> Tensor:
        return self.grads[x] if x in self.grads else views.full(x.shape, 0, x.dtype)

    def accumulate(self, x: Tensor, grad: Tensor | None) -> None:
        if grad is None or x not in self.active:
            return
        with collecting_checks():  # The broadcast makes the same checks, and keeps them.
            shape = broadcast_shapes(grad.shape, x.shape)
        grad = views.broadcast_to(grad, shape)
        grad = cast(sum_to(grad, x.shape), x.dtype)
        self.grads[x] = self.grads[x] + grad if x in self.grads else grad

    def run(self) -> None:
        while self.pending:
            node = self.pending.pop()
            if any(x in self.grads for x in node.outputs):
                with stamping(node.origin):
                    if node.op.kind is Kind.REGION and not node.op.vjp:
                        self._open(node)
                    else:
                        self._pull_back(node)

    def _open(self, node: Node) -> None:
        """Go on through a copy of the region's body."""
        inner = node.attrs["body"].inline(*node.inputs)
        self.schedule(nodes_behind(inner, stop=node.inputs))
        for copy, output in zip(inner, node.outputs, strict=True):
            self.accumulate(copy, self.grads.get(output))

    def _pull_back(self, node: Node) -> None:
        subject = node.op.name + (f" at {node.origin}" if node.origin else "")
        if not node.op.vjp:
            raise UnsupportedError(
                f"{subject} has no derivative. Stop the gradient before it reaches this op, "
                "or wrap the op in a custom op that has one."
            )
        given = tuple(map(self.gradient_of, node.outputs))
        grad, result = (given, node.outputs) if len(given) > 1 else (given[0], node.output)
        grads = node.op.vjp(grad, result, *node.inputs, **node.attrs)
        if len(grads) != len(node.inputs) or not all(isinstance(x, Tensor | None) for x in grads):
            raise ModelError(
                f"The derivative of {subject} must give a gradient or None for each of its "
                f"{len(node.inputs)} operands, but gave {list(grads)}."
            )
        for x, part in zip(node.inputs, grads, strict=True):
            try:
                self.accumulate(x, part)
            except ModelError as error:
                raise ModelError(
                    f"The derivative of {subject} gave {part!r} for {x!r}: {error}."
                ) from None
