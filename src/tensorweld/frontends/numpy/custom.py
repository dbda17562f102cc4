"""`custom_op`: a NumPy function as one named op, with a derivative of its own if it needs one."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from tensorweld.errors import InputError
from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import layout_of, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import plain
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_weak, refusing_writes
from tensorweld.fusion.fragments import Fragment, FusionRole, register_fusion_fragment
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Tensor
from tensorweld.ops.custom import CustomOp
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tensorweld.options import Options

Function = Callable[..., Any]


class CustomFunction(JitFunction):
    """A custom op. Called on real arrays, it is compiled on its own."""

    def __init__(self, function: Function, name: str, derivative: Function | None) -> None:
        applied = update_wrapper(partial(_apply, name, function, derivative), function, updated=())
        super().__init__(applied, Options())
        self.name = name
        self.op = CustomOp(name, function).op
        """What `tw.fusion_role` asks the fragments about."""


def custom_op(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    derivative: Function | None = None,
    role: FusionRole | None = None,
) -> Any:
    """Make a NumPy function one op of the graph. Use it as `@custom_op` or `@custom_op(...)`.

    The op takes its operands by position, and Python values, its attributes, by keyword.
    `derivative(grad, result, *operands, **attributes)` gives a gradient or None for each operand;
    without it, the function's own operations are differentiated.

    The op fuses with its neighbours once a fragment gives it a role, and is a region of its own
    until then. `role` registers such a fragment under the op's name.
    """

    def decorate(function: Function) -> CustomFunction:
        if not callable(function) or not (derivative is None or callable(derivative)):
            raise InputError("custom_op takes functions. Give the op's name as name='...'.")
        op = CustomFunction(function, name or function.__name__, derivative)
        if role is not None:
            register_fusion_fragment(Fragment(op.name, role))
        return op

    return decorate if function is None else decorate(function)


def _operand(x: Tensor, like: Any = None) -> Tracer:
    refuse = refusing_writes("an operand of a custom op")
    tracer = Tracer(x, layout_of(like), is_scalar=True, before_write=refuse)
    tracer.weak = is_weak(like) and x.dtype.is_float
    return tracer


def _apply(
    name: str, function: Function, derivative: Function | None, /, *args: Any, **attrs: Any
) -> Any:
    attrs = tree.map_leaves(plain, attrs)
    if any(isinstance(leaf, np.ndarray) for leaf in tree.leaves_of(attrs)):
        raise invalid(f"{name} takes arrays by position; keywords are for Python values.")
    with at_user_line():
        operands = [tensor_of(x) for x in args]
    parameters = [Tensor(x.type) for x in operands]

    def stand_ins(tensors: Sequence[Tensor]) -> list[Any]:
        pairs = zip(tensors, args, strict=False)
        return [plain(like) if like.__class__ is int else _operand(x, like) for x, like in pairs]

    trace = active_trace()
    writes, first_source = len(trace.targets), len(trace.size_sources)
    with lowering_blocks(FusionPolicy.FUSABLE):
        result = function(*stand_ins(parameters), **attrs)
    if len(trace.targets) > writes:
        raise unsupported(f"{name} writes to an array that it captures. Return the new value.")
    several = isinstance(result, tuple | list)
    outputs = [tensor_of(x) for x in (result if several else [result])]
    sources = trace.size_sources[first_source:]
    nodes = nodes_behind([*outputs, *sources])
    used = dict.fromkeys([*outputs, *(x for node in nodes for x in node.inputs)])
    if derivative and not trace.watched.isdisjoint(used):
        raise unsupported(f"{name} captures a value that is differentiated. Make it an operand.")
    captured = [x for x in used if x.node is None and x.value is None and x not in parameters]
    body = Graph([*parameters, *captured], outputs)
    checks = Graph([*parameters, *captured], sources)  # They must read the real operands.
    trace.size_sources[first_source:] = checks.inline(*operands, *captured) if sources else []

    def backward(grad: Any, out: Any, *tensors: Tensor, **attrs: Any) -> list[Tensor | None]:
        assert derivative
        found = derivative(*tree.map_leaves(_operand, (grad, out)), *stand_ins(tensors), **attrs)
        parts = found if isinstance(found, tuple | list) else [found]
        return [None if x is None else tensor_of(x) for x in (*parts, *[None] * len(captured))]

    op = CustomOp(name, lambda *xs, **attrs: body.inline(*xs), backward if derivative else None)
    with at_user_line():
        results = [Tracer(x, is_scalar=True) for x in op(*operands, *captured, **attrs)]
    return tuple(results) if several else results[0]
