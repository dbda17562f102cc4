"""A compiled model called while a function is traced: its graph becomes part of the caller's."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorweld.errors import ModelError
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.operands import dtype_of, tensor_of
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_weak
from tensorweld.ir.checks import Check, require_at_most, require_equal
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.ir.size import Atom, Poly, Size, Symbol, substitute, symbol
from tensorweld.ops import views

_instances = itertools.count()


class _Resizer:
    """Copies nodes with other sizes. Symbols that it is not given get names of their own."""

    def __init__(self, sizes: dict[Atom, Size]) -> None:
        self._sizes = sizes
        self._suffix = next(_instances)

    def value(self, value: Any) -> Any:
        if isinstance(value, Poly):
            for atom in value.atoms:
                if isinstance(atom, Symbol):
                    self._sizes.setdefault(atom, symbol(f"{atom.name}_{self._suffix}"))
            return substitute(value, self._sizes)
        if isinstance(value, Graph):
            inputs = [Tensor(self._type(x), name=x.name) for x in value.inputs]
            new = self.replay(value, inputs)
            return Graph(
                inputs,
                [new.get(x, x) for x in value.outputs],
                checks=self.checks(value.checks),
                size_sources=[new[x] for x in value.size_sources],
            )
        return tuple(map(self.value, value)) if type(value) is tuple else value

    def checks(self, checks: Sequence[Check]) -> tuple[Check, ...]:
        resized = (replace(c, left=self.value(c.left), right=self.value(c.right)) for c in checks)
        return tuple(check for check in resized if check.symbols or not check.holds({}))

    def replay(self, graph: Graph, operands: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        new = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            copy = Node(
                node.op,
                tuple(new.get(x, x) for x in node.inputs),
                {name: self.value(value) for name, value in node.attrs.items()},
                [self._type(x) for x in node.outputs],
                self.checks(node.checks),
                node.provenance,
            )
            new.update(zip(node.outputs, copy.outputs, strict=True))
        return new

    def _type(self, x: Tensor) -> TensorType:
        return TensorType(x.dtype, self.value(x.shape))


def _operand(value: Any, wanted: Tensor) -> Tensor:
    if dtype_of(value) != wanted.dtype.numpy and not (is_weak(value) or isinstance(value, list)):
        raise ModelError(
            f"the model takes {wanted.dtype} for {wanted.name!r}, not {dtype_of(value)}. "
            f"Convert it with astype(np.{wanted.dtype})"
        )
    x = tensor_of(value, wanted.dtype)
    if x.rank != wanted.rank:
        raise ModelError(f"{wanted.name!r} has shape {x.shape}, but the model takes {wanted.shape}")
    return x


@implements(Graph)
def inline(graph: Graph, values: Sequence[Any]) -> list[Tracer]:
    operands = [_operand(*pair) for pair in zip(values, graph.inputs, strict=True)]
    sizes = named_sizes((x.shape for x in graph.inputs), (x.shape for x in operands))
    resizer = _Resizer({Symbol(name): size for name, size in sizes.items()})
    for place, (x, wanted) in enumerate(zip(operands, graph.inputs, strict=True)):
        shape = resizer.value(wanted.shape)
        for size, declared in zip(x.shape, shape, strict=True):
            require_equal(size, declared, f"the model takes {wanted.shape} for {wanted.name!r}")
        operands[place] = views.reshape(x, shape)
    for check in resizer.checks(graph.checks):
        (require_equal if check.equal else require_at_most)(check.left, check.right, check.subject)
    new = resizer.replay(graph, operands)
    active_trace().size_sources += [new[x] for x in graph.size_sources]
    return [Tracer(new.get(x, x)) for x in graph.outputs]
