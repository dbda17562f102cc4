"""The reference interpreter: a graph's meaning, through each primitive's NumPy meaning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorweld.ir.checks import Check, SizeMismatch
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import Poly, Shape, Size, Symbol, as_atom, evaluate, evaluate_shape

S = TypeVar("S", bound=Size)
Runner: TypeAlias = Callable[[Graph, Sequence[Array], Mapping[str, int]], list[Array]]
NodeRunner: TypeAlias = Callable[[Node, Sequence[Array], dict[str, int]], list[Array]]


def interpret(
    graph: Graph,
    arrays: Sequence[Array],
    outer_sizes: Mapping[str, int] | None = None,
    apply: NodeRunner | None = None,
) -> list[Array]:
    """The outputs of `graph` for `arrays`, which are given in the order of its inputs.

    `apply` takes the place of `run_node`.
    """
    sizes = dict(outer_sizes or {})
    bind_sizes(graph.inputs, [array.shape for array in arrays], sizes)
    checks = enforce_known(graph.checks, sizes)
    values = dict(zip(graph.inputs, arrays, strict=True))
    reads_left = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])

    def take(x: Tensor) -> Array:
        if x.value is not None:
            return x.value
        reads_left[x] -= 1
        return values[x] if reads_left[x] else values.pop(x)

    for node in graph.nodes:
        results = (apply or run_node)(node, [take(x) for x in node.inputs], sizes)
        values.update(zip(node.outputs, results, strict=True))
        if node.op.kind is Kind.HOST:
            checks = enforce_known(checks, sizes)
    return [take(x) for x in graph.outputs]


def run_node(
    node: Node, arrays: Sequence[Array], sizes: dict[str, int], run_graph: Runner = interpret
) -> list[Array]:
    """Apply a node's NumPy meaning. A host step adds the sizes that it defines to `sizes`."""

    def bind(value: Any) -> Any:
        if isinstance(value, Poly):
            return evaluate(value, sizes)
        if isinstance(value, Graph):
            return lambda *operands: run_graph(value, operands, sizes)
        return tuple(map(bind, value)) if type(value) is tuple else value

    with np.errstate(all="ignore"):
        results = node.op.reference(*arrays, **{k: bind(v) for k, v in node.attrs.items()})
        pairs = zip(results if isinstance(results, list) else [results], node.outputs, strict=True)
        results = [np.asarray(result).astype(x.dtype.numpy, copy=False) for result, x in pairs]
    if node.op.kind is Kind.HOST:
        bind_sizes(node.outputs, [result.shape for result in results], sizes)
    return results


def named_sizes(declared: Iterable[Shape], actual: Iterable[Sequence[S]]) -> dict[str, S]:
    """Each symbol that stands alone in a declared shape, with the first actual size there."""
    sizes: dict[str, S] = {}
    for shape, given in zip(declared, actual, strict=True):
        for size, value in zip(shape, given, strict=False):
            if isinstance(atom := as_atom(size), Symbol):
                sizes.setdefault(atom.name, value)
    return sizes


def bind_sizes(
    tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]], sizes: dict[str, int]
) -> None:
    """Read symbols off actual shapes into `sizes`, and refuse shapes that do not fit."""
    for name, size in named_sizes([x.shape for x in tensors], shapes).items():
        sizes.setdefault(name, size)
    for x, shape in zip(tensors, shapes, strict=True):
        if len(shape) != x.rank or evaluate_shape(x.shape, sizes) != shape:
            what = repr(x.name or (x.node.origin if x.node else "an input"))
            wanted = x.shape if len(shape) != x.rank else evaluate_shape(x.shape, sizes)
            raise SizeMismatch(f"{what} has shape {shape}, but should have {wanted}.")


def enforce_known(checks: Iterable[Check], sizes: Mapping[str, int]) -> list[Check]:
    """Enforce the checks whose symbols are known by now, and give back the rest."""
    waiting = []
    for check in checks:
        if all(name in sizes for name in check.symbols):
            check.enforce(sizes)
        else:
            waiting.append(check)
    return waiting
