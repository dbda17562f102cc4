"""Gradients of a graph's tensors."""

from collections.abc import Sequence

from tensorweld.autodiff.control import ControlSweep
from tensorweld.autodiff.sweep import Gradient
from tensorweld.errors import InputError
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import PRIMITIVES, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ops import views
from tensorweld.ops.regions import FusionPolicy, lowering_blocks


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
        if not x.dtype.is_inexact:
            raise InputError(f"Only floats have gradients, not {x.type}. Cast it to a float first.")
    sweep = ControlSweep(inputs)
    sweep.schedule(nodes_behind(outputs, stop=inputs))
    with lowering_blocks(FusionPolicy.for_autodiff()), stamping(made_by="autodiff"):
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if cotangent is not None:
                sweep.accumulate(output, Gradient(views.broadcast_to(cotangent, output.shape)))
        sweep.run()
        return [sweep.gradient_of(x) for x in inputs]
