"""`cond`, `while_loop`, `scan` and `map`, as branches and loops of the graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tensorweld.frontends.torch.aten.registry import Call, lowers, refuse_unless
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.size import Shape
from tensorweld.ops import bodies, indexing, maps, views
from tensorweld.ops.bodies import Scope
from tensorweld.ops.control import Draft


def _require_plain(call: Call) -> None:
    """Each result may have to leave as a tensor, with the strides and device that torch gave."""
    refuse_unless(not any(call.node.kwargs.values()), "a subgraph that changes its operands")
    results = [x for x in call.node.meta["val"] if x is not None]
    refuse_unless(all(isinstance(x, torch.Tensor) for x in results), "a result that is a number")
    for x in results:
        call.sizes.shape(x.stride())
    examples = tree_leaves([results, [x.meta.get("val") for x in call.node.all_input_nodes]])
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    refuse_unless(len(devices) <= 1, "a subgraph with tensors on several devices")


def _flag(value: Operand) -> Tensor:
    return views.reshape(maps.cast(as_tensor(value, None), DType.BOOL), ())


def _shaped(values: Sequence[Any], shapes: Sequence[Shape | None]) -> list[Tensor]:
    """Without those that have no shape, as the gradient of an integer has none."""
    pairs = zip(values, shapes, strict=True)
    return [views.reshape(x, shape) for x, shape in pairs if shape is not None]


def _results(call: Call, found: Sequence[Tensor], *parts: Draft) -> list[Tensor | None]:
    if any(part.size_sources for part in parts):
        call.may_fail.extend(found[:1])
    each = iter(found)
    return [type and next(each) for type in call.types]


def _shapes(call: Call) -> list[Shape | None]:
    return [type and type.shape for type in call.types]


@lowers("higher_order.cond")
def _cond(
    call: Call, test: Operand, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Any
) -> list[Tensor | None]:
    _require_plain(call)

    def arm(module: fx.GraphModule, scope: Scope) -> list[Tensor]:
        return _shaped(call.inline(module, operands, scope), _shapes(call))

    arms = [bodies.drafted([], partial(arm, module)) for module in (then, otherwise)]
    shapes = (type.shape for type in call.types if type)
    return _results(call, bodies.branch_of(_flag(test), arms, shapes), *arms)


@lowers("higher_order.while_loop")
def _while_loop(
    call: Call, test: fx.GraphModule, step: fx.GraphModule, first: Any, others: Any, **_: Any
) -> list[Tensor | None]:
    _require_plain(call)
    number, state = Tensor(TensorType(DType.INT64, ())), [Tensor(x.type) for x in first]

    def goes_on(values: Sequence[Tensor], scope: Scope) -> Tensor:
        return _flag(call.inline(test, [*values, *others], scope)[0])

    def trip(scope: Scope) -> list[Tensor]:
        after = _shaped(call.inline(step, [*state, *others], scope), [x.shape for x in state])
        return [goes_on(after, scope), *after]

    body, going = bodies.drafted([number, *state], trip), goes_on(first, call.scope)
    shapes = (x.shape for x in state)
    return _results(
        call, bodies.loop_of(int(DType.INT64.highest), going, first, body, shapes), body
    )


@lowers("higher_order.scan")
def _scan(
    call: Call, step: fx.GraphModule, first: Any, sequences: Any, others: Any, **_: Any
) -> list[Tensor | None]:
    _require_plain(call)
    refuse_unless(bool(sequences), "a scan over nothing")
    number, state = Tensor(TensorType(DType.INT64, ())), [Tensor(x.type) for x in first]
    length = sequences[0].shape[0]
    shapes = [x.shape for x in state] + [x and x[1:] for x in _shapes(call)[len(state) :]]

    def trip(scope: Scope) -> list[Tensor]:
        rows = [indexing.take(x, number, 0) for x in sequences]
        results = call.inline(step, [*state, *rows, *others], scope)
        return [constant(True), *_shaped(results, shapes)]

    body = bodies.drafted([number, *state], trip)
    stacks = [(length, *x.shape) for x in body.outputs[1 + len(state) :]]
    results = bodies.loop_of(length, None, first, body, [*(x.shape for x in state), *stacks])
    return _results(call, results, body)


@lowers("higher_order.map_impl")
def _map(call: Call, step: fx.GraphModule, sequences: Any, others: Any) -> list[Tensor | None]:
    return _scan(call, step, [], sequences, others)
