"""Extends tensorweld from outside, with an op, its fragment, a pattern and a pass.

Install it with `pip install ./examples/plugin`, and tensorweld finds the fragment by itself.
"""

import numpy as np

import tensorweld as tw
from tensorweld import build


def _softsign_derivative(grad, result, x):
    return grad * (1 - np.abs(result)) ** 2


@tw.custom_op(derivative=_softsign_derivative)
def softsign(x):
    return x / (1 + np.abs(x))


# Named in pyproject.toml. Without it, softsign is a kernel of its own.
FRAGMENT = build.Fragment("softsign", tw.FusionRole.REGION_COMPUTE)

tw.register_pattern("softsign", lambda x: x / (1 + np.abs(x)))


@build.graph_pass
def multiply_by_reciprocals(graph):
    """Turn x / c into x * (1 / c). That can change the last bit, so tensorweld does not."""

    def rule(node):
        if node.op.name != "div":
            return None
        dividend, divisor = node.inputs
        if divisor.value is None or not divisor.value.all():
            return None
        return dividend * build.constant(1 / divisor.value, divisor.dtype)

    return graph.rewrite(rule)
