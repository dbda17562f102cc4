"""Named ops that are defined by a function over tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorweld.errors import ModelError
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Op, Tensor
from tensorweld.ops.regions import FusionPolicy, enclose, lowering_blocks, region_types

Derivative: TypeAlias = Callable[..., Tensor | Sequence[Tensor | None]]


class CustomOp:
    """An op that is one node, under its own name, until the pass `inline_fragments` runs.

    function(*tensors, **attrs) -> a tensor, or a sequence of them
    derivative(grad, result, *tensors, **attrs) -> a gradient or None for each tensor

    With several results, `grad` and `result` are tuples. With no `derivative`, the function is
    differentiated. Attributes are Python values, which fragments can test.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], derivative: Derivative | None = None
    ) -> None:
        def vjp(*args: Any, body: Graph, **attrs: Any) -> Sequence[Tensor | None]:
            assert derivative
            grads = derivative(*args, **attrs)
            return grads if isinstance(grads, Sequence) else [grads]

        self.name = name
        self.function = function
        self.op = Op(name, Kind.REGION, region_types, _run_body, vjp=vjp if derivative else None)

    def __repr__(self) -> str:
        return f"<custom op {self.name}>"

    def __call__(self, /, *operands: Tensor, **attrs: Any) -> Any:
        if not all(isinstance(x, Tensor) for x in operands):
            raise ModelError(f"{self.name} takes tensors by position, and other values by keyword")
        if reserved := attrs.keys() & {"body", "op", "operands", "self"}:
            raise ModelError(f"{self.name} cannot have an attribute named {reserved.pop()!r}")
        parameters = [Tensor(x.type) for x in operands]
        with lowering_blocks(FusionPolicy.FUSABLE):
            result = self.function(*parameters, **attrs)
        outputs = result if isinstance(result, Sequence) else [result]
        if not outputs or not all(isinstance(x, Tensor) for x in outputs):
            raise ModelError(f"{self.name} must return a tensor or a tuple of them, not {result!r}")
        body = Graph(parameters, outputs)
        used = {*body.outputs, *(x for node in body.nodes for x in node.inputs)}
        if any(x.node is None and x.value is None for x in used.difference(parameters)):
            raise ModelError(f"{self.name} uses a tensor that is not among its positional operands")
        results = enclose(self.op, operands, body, **attrs)
        return results[0] if isinstance(result, Tensor) else results


def _run_body(*arrays: Any, body: Callable[..., Any], **attrs: Any) -> Any:
    return body(*arrays)
