"""A guess at which values are largely zeros, for choices that affect only speed."""

from tensorweld.ir.node import Kind, Tensor

_FARTHEST = 12
_KEEP_ZEROS = {"cast", "copy", "max", "minimum", "mul", "stop_gradient"}


def is_often_zero(x: Tensor) -> bool:
    """Does it come from a ReLU, or another choice of zero, by steps that keep zeros?"""
    nodes = {x.node}
    for _ in range(_FARTHEST):
        passed: list[Tensor] = []
        for node in filter(None, nodes):
            if node.op.name in ("maximum", "where") and any(
                y.scalar == 0 for y in node.inputs[-2:]
            ):
                return True
            if node.op.kind is Kind.VIEW or node.op.name in _KEEP_ZEROS:
                passed += node.inputs
        nodes = {y.node for y in passed}
    return False
