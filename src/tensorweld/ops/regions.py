"""Regions, which are compiled as a unit, and the blocks that can lower to them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from tensorweld.errors import ModelError
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Op, Tensor, TensorType, primitive
from tensorweld.ir.verifier import require_type

P = ParamSpec("P")
R = TypeVar("R")


class FusionPolicy(Enum):
    """How blocks lower."""

    FUSABLE = "fusable"
    """To primitives, and the fuser finds the kernels, across the borders of blocks too."""
    DIRECT = "direct"
    """Each block to a fused region of its own."""

    @property
    def is_direct(self) -> bool:
        return self is FusionPolicy.DIRECT

    @staticmethod
    def for_autodiff() -> "FusionPolicy":
        return FusionPolicy.FUSABLE


_policy: ContextVar[FusionPolicy] = ContextVar("policy", default=FusionPolicy.FUSABLE)


@contextmanager
def lowering_blocks(policy: FusionPolicy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def region_types(*operands: Tensor, body: Graph, **attrs: Any) -> list[TensorType]:
    if len(operands) != len(body.inputs):
        raise ModelError(f"its body takes {len(body.inputs)} operands")
    for operand, parameter in zip(operands, body.inputs, strict=True):
        require_type(operand.type, parameter.type)
    return [x.type for x in body.outputs]


region = primitive(Op("region", Kind.REGION, region_types, lambda *xs, body, name: body(*xs)))


def enclose(op: Op, operands: Sequence[Tensor], body: Graph, **attrs: Any) -> tuple[Tensor, ...]:
    """Apply a region op. The node takes over the checks of its body."""
    node = op.apply(*operands, body=body, **attrs)[0].node
    assert node
    types = [x.type for x in node.outputs]
    return Node(op, node.inputs, node.attrs, types, body.checks, node.provenance).outputs


def trace_body(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Tensor], Graph, bool]:
    """The tensors among the arguments, the function as a graph of them, and if it gave a tuple."""
    parameters: dict[Tensor, Tensor] = {}

    def stand_in(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(stand_in, value))
        if isinstance(value, Tensor) and value.value is None:
            return parameters.setdefault(value, Tensor(value.type))
        return value

    with lowering_blocks(FusionPolicy.FUSABLE):
        result = function(*map(stand_in, args), **{k: stand_in(v) for k, v in kwargs.items()})
    several = not isinstance(result, Tensor)
    return list(parameters), Graph(parameters.values(), result if several else [result]), several


def block(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function over primitives a block, which lowers as the policy says."""

    @wraps(function)
    def lowered(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not _policy.get().is_direct:
            return function(*args, **kwargs)
        operands, body, several = trace_body(function, args, kwargs)
        results = enclose(region, operands, body, name=function.__name__)
        return results if several else results[0]

    return lowered


def unfuse(graph: Graph) -> Graph:
    """Replace every fused region by the primitives inside it."""

    def inline(node: Node) -> list[Tensor] | None:
        return unfuse(node.attrs["body"]).inline(*node.inputs) if node.op is region else None

    return graph.rewrite(inline)
