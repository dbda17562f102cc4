"""Building graphs by hand, and the pieces that passes and fragments are written with.

The functions here take and give `Tensor`s. They broadcast as NumPy does, but never promote dtypes.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorweld.autodiff import gradients
from tensorweld.errors import InputError
from tensorweld.fusion.fragments import Fragment
from tensorweld.ir import node
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.verifier import verify
from tensorweld.ops import maps, nn
from tensorweld.ops.einsum import einsum
from tensorweld.ops.indexing import take
from tensorweld.ops.maps import (
    abs,
    cos,
    equal,
    erf,
    exp,
    expm1,
    floor,
    fma,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    sigmoid,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from tensorweld.ops.matmul import matmul
from tensorweld.ops.reductions import argmax, cumsum, max, mean, min, prod, sum
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tensorweld.ops.views import broadcast_to, concat, narrow, pad, reshape, stack, transpose
from tensorweld.passes.runner import graph_pass

# fmt: off
__all__ = [  # noqa: RUF022
    "Fragment", "Node", "Tensor", "constant", "gradients", "graph", "graph_pass", "input", "nn",
    "abs", "cast", "cos", "equal", "erf", "exp", "expm1", "floor", "fma", "log", "log1p", "maximum",
    "minimum", "not_equal", "sigmoid", "sin", "sqrt", "stop_gradient", "tanh", "where",
    "argmax", "cumsum", "max", "mean", "min", "prod", "sum", "einsum", "matmul",
    "broadcast_to", "concat", "narrow", "pad", "reshape", "stack", "take", "transpose",
]
# fmt: on


def input(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Tensor:
    """An input of a graph. A string in its shape names a size that each call may change."""
    sizes = [size if isinstance(size, str) else operator.index(size) for size in shape]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InputError(f"{name!r} has shape {shape}. Give a size that varies a name, as 'batch'.")
    return node.placeholder(name, dtype, sizes)


def constant(value: ArrayLike, dtype: DType | DTypeLike | None = None, name: str = "") -> Tensor:
    """A frozen copy of an array."""
    return node.constant(np.array(value), None if dtype is None else DType.of(dtype), name)


def cast(x: Tensor, dtype: DType | DTypeLike) -> Tensor:
    """Convert as `astype` does."""
    return maps.cast(x, DType.of(dtype))


def graph(
    function: Callable[..., Any], *inputs: Tensor, policy: FusionPolicy = FusionPolicy.FUSABLE
) -> Graph:
    """The graph of `function(*inputs)`, with its blocks lowered under `policy`.

    The function gives a tensor, a sequence of them, or a dict of them by output name.
    """
    if not all(isinstance(x, Tensor) for x in inputs):
        raise InputError("The inputs of a graph must come from tw.build.input.")
    if len({x.name for x in inputs}) != len(inputs):
        raise InputError(f"The inputs need different names, not {[x.name for x in inputs]}.")
    with lowering_blocks(policy), stamping(getattr(function, "__name__", "")):
        result = function(*inputs)
    outputs = result if isinstance(result, Mapping | Sequence) else [result]
    values = outputs.values() if isinstance(outputs, Mapping) else outputs
    if not all(isinstance(x, Tensor) for x in values):
        raise InputError(f"The function must return tensors, not {result!r}.")
    built = Graph(inputs, outputs)
    verify(built)
    return built


def __dir__() -> list[str]:
    return __all__
