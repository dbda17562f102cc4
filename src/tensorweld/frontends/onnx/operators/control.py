"""If, Loop and Scan. What is decided at import is inlined; the rest become subgraphs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import (
    OnnxNode,
    Stacked,
    TensorList,
    Value,
    as_declared,
    tensors,
)
from tensorweld.frontends.onnx.demands import Demands
from tensorweld.frontends.onnx.known import Computed
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import SourceGraph
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, TensorType, as_tensor, constant
from tensorweld.ir.size import Size, maximum, symbol, symbols_of
from tensorweld.ops import control, indexing, maps, views
from tensorweld.ops.shapes import normalize_axis

# Unrolling fuses across iterations, but each copy of the body costs compile time.
_MOST_UNROLLED_NODES = 256
_MOST_UNROLLED_TRIPS = 4096
_SEQUENCES = TensorList, Stacked

Step = Callable[[Tensor, Sequence[Value]], list[Value]]
"""From the iteration's number and the state, to whether to go on, the state and what to stack."""


@operator("If")
def if_(node: OnnxNode) -> Sequence[Value]:
    scope, demands = node.scope, node.scope.demands
    branches = node.attr("then_branch"), node.attr("else_branch")
    flag = maps.cast(node.scalar(0), DType.INT64)
    [condition] = demands.elements(flag)
    if not isinstance(condition, Computed) and demands.is_given(condition):
        return scope.apply(branches[0 if demands.decide(condition) else 1], [])
    given: list[list[Value]] = []

    def arm(graph: SourceGraph) -> list[Tensor]:
        given.append(scope.apply(graph, []))
        return _as_tensors(given[-1])

    drafts = [demands.draft([], partial(arm, branch)) for branch in branches]
    if len(drafts[0].outputs) != len(drafts[1].outputs):
        raise ModelError("its branches must give as many outputs as each other")
    drafts = [
        replace(own, outputs=list(map(_typed_like, own.outputs, other.outputs)))
        for own, other in (drafts, drafts[::-1])
    ]
    pairs = list(zip(drafts[0].outputs, drafts[1].outputs, strict=True))
    if excess := next((x.rank - y.rank for x, y in pairs if x.rank != y.rank), 0):
        # Such a branch squeezes an axis of size 1, which is the rarer case.
        [size] = demands.measure([condition])
        return scope.apply(branches[0 if demands.guess(size, likely=excess > 0) else 1], [])
    inner = _own_symbols(*drafts)
    shapes = tuple(
        tuple(
            _outside(demands, size, inner) if size == other else demands.new_symbol()
            for size, other in zip(x.shape, y.shape, strict=True)
        )
        for x, y in pairs
    )
    captured = list(dict.fromkeys(x for draft in drafts for x in draft.captured))
    then, otherwise = (draft.close(captured) for draft in drafts)
    results = control.branch.apply(
        node.scalar(0), *captured, then=then, otherwise=otherwise, shapes=shapes
    )
    demands.size_sources += results
    values = _as_values(results, given[0])
    return [
        TensorList(()) if x is _NO_ITEMS else y for (x, _), y in zip(pairs, values, strict=True)
    ]


_NO_ITEMS = constant(np.empty(0, bool))
"""Stands for an empty sequence, until the type of its items is known."""


def _as_tensors(values: Sequence[Value]) -> list[Tensor]:
    def stack(sequence: Stacked) -> Tensor:
        return sequence.whole() if sequence.blocks or sequence.is_tail else _NO_ITEMS

    return tensors([stack(Stacked.of(x)) if isinstance(x, _SEQUENCES) else x for x in values])


def _typed_like(x: Tensor, other: Tensor) -> Tensor:
    if x is not _NO_ITEMS or other is _NO_ITEMS:
        return x
    return views.full((0, *other.shape[1:]), 0, other.dtype)


def _as_values(results: Sequence[Tensor], examples: Sequence[Value]) -> list[Value]:
    pairs = itertools.zip_longest(results, examples[: len(results)])
    return [Stacked((x,)) if isinstance(like, _SEQUENCES) else x for x, like in pairs]


def _own_symbols(*drafts: control.Draft) -> set[str]:
    return {name for draft in drafts for name in draft.own_symbols}


def _outside(demands: Demands, size: Size, inner: set[str]) -> Size | str:
    """A subgraph's size as the graph around it knows it."""
    return size if inner.isdisjoint(symbols_of(size)) else demands.new_symbol()


@operator("Loop")
def loop(node: OnnxNode) -> Sequence[Value]:
    body: SourceGraph = node.attr("body")
    trips = node.scalar(0) if node.has_input(0) else constant(DType.INT64.highest, DType.INT64)
    first = node.scalar(1) if node.has_input(1) else constant(True)

    def shaped(x: Tensor, position: int) -> Tensor:
        return views.reshape(x, (1,) * len(body.inputs[position].shape or ()))

    def step(number: Tensor, state: Sequence[Value]) -> list[Value]:
        return node.scope.apply(body, [shaped(number, 0), shaped(constant(True), 1), *state])

    state = [as_declared(x) for x in node.operands[2:]]
    return _iterate(node, step, trips, first, state)


@operator("Scan")
def scan(node: OnnxNode) -> Sequence[Value]:
    count = node.attr("num_scan_inputs")
    if node.opset >= 9:
        inputs = [node.declared(n) for n in range(len(node.operands))]
        return _scan(node, inputs, node.attr("scan_input_directions", (0,) * count))
    if node.has_input(0):
        raise UnsupportedError("sequence_lens, of opset 8")
    batched = tensors(node.operands[1:])

    def one(number: Tensor, state: Sequence[Value]) -> list[Value]:
        rows = [indexing.take(x, number, 0) for x in batched]
        return [constant(True), *_scan(node, rows, node.attr("directions", (0,) * count))]

    trips = as_tensor(batched[0].shape[0], DType.INT64)
    return _iterate(node, one, trips, constant(True), [])


def _scan(node: OnnxNode, inputs: list[Tensor], directions: Sequence[int]) -> list[Tensor]:
    count = node.attr("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ModelError(f"it cannot scan {count} of its inputs")
    initial, axes = inputs[:-count], node.attr("scan_input_axes", (0,) * count)
    scanned = [
        views.move_axis(views.flip(x, axis) if backward else x, axis, 0)
        for x, axis, backward in zip(inputs[-count:], axes, directions, strict=True)
    ]
    length = scanned[0].shape[0]
    for x in scanned:
        require_equal(x.shape[0], length, "the scanned inputs must be equally long")

    def step(number: Tensor, state: Sequence[Value]) -> list[Value]:
        rows = [indexing.take(x, number, 0) for x in scanned]
        return [constant(True), *node.scope.apply(node.attr("body"), [*state, *rows])]

    trips = as_tensor(length, DType.INT64)
    results = tensors(_iterate(node, step, trips, constant(True), initial))
    final, stacks = results[: len(initial)], results[len(initial) :]
    axes = node.attr("scan_output_axes", (0,) * len(stacks))
    directions = node.attr("scan_output_directions", (0,) * len(stacks))
    return final + [
        views.move_axis(views.flip(x, 0) if backward else x, 0, normalize_axis(axis, x.rank))
        for x, axis, backward in zip(stacks, axes, directions, strict=True)
    ]


def _iterate(
    node: OnnxNode, step: Step, trips: Tensor, first: Tensor, state: Sequence[Value]
) -> Sequence[Value]:
    """The final state and the stacks."""
    demands = node.scope.demands
    count, size = demands.known(trips), sum(1 for _ in node.attr("body").walk()) + 1
    is_short = count is not None and int(count) * size <= _MOST_UNROLLED_NODES
    if is_short and (results := _unroll(demands, step, trips, first, state)) is not None:
        return results
    if not all(isinstance(x, Tensor) for x in state):
        for way in (_appending, _carrying_stacks):
            if made := node.scope.attempt(partial(way, demands, step, trips, first, state)):
                return made
        trips, first = (constant(demands.value(x)) for x in (trips, first))
        if (results := _unroll(demands, step, trips, first, state)) is not None:
            return results
    return _loop(demands, step, trips, first, tensors(state))


def _appending(
    demands: Demands, step: Step, trips: Tensor, first: Tensor, state: Sequence[Value]
) -> list[Value]:
    """A loop that only appends to its sequences stacks what each trip adds."""
    lists = {n: Stacked.of(x) for n, x in enumerate(state) if isinstance(x, _SEQUENCES)}
    others = [n for n in range(len(state)) if n not in lists]

    def appended(sequence: Value) -> Tensor:
        if not isinstance(sequence, Stacked) or not sequence.is_tail:
            raise UnsupportedError("a sequence that a loop replaces")
        return Stacked(sequence.blocks).whole()

    def trip(number: Tensor, carried: Sequence[Value]) -> list[Value]:
        given = dict(zip(others, carried, strict=True))
        flag, *made = step(number, [given.get(n, Stacked((), True)) for n in range(len(state))])
        tails = [appended(made[n]) for n in lists]
        return [flag, *(made[n] for n in others), *tails, *made[len(state) :]]

    initial = tensors([state[n] for n in others])
    results = iter(_loop(demands, trip, trips, first, initial, regular=len(lists)))
    final: dict[int, Value] = {n: next(results) for n in others}
    for (n, start), stack in zip(lists.items(), results, strict=False):
        count, each, *shape = stack.shape
        final[n] = replace(
            start, blocks=(*start.blocks, views.reshape(stack, (count * each, *shape)))
        )
    return [*(final[n] for n in range(len(state))), *results]


def _carrying_stacks(
    demands: Demands, step: Step, trips: Tensor, first: Tensor, state: Sequence[Value]
) -> list[Value]:
    """Any other sequence is state that grows, and so is copied on each trip."""

    def trip(number: Tensor, carried: Sequence[Value]) -> list[Value]:
        flag, *made = step(number, _as_values(tensors(carried), state))
        return [flag, *_as_tensors(made)]

    initial = _as_tensors(state)
    if _NO_ITEMS in initial:  # The first trip shows what they will hold.
        number = Tensor(TensorType(DType.INT64, ()))
        probe = demands.draft([number], lambda: _as_tensors(step(number, state)))
        initial = list(map(_typed_like, initial, probe.outputs[1:]))
        if _NO_ITEMS in initial or probe.own_symbols & set(
            symbols_of(*(s for x in initial for s in x.shape))
        ):
            raise UnsupportedError("a sequence whose items have shapes that depend on data")
    return _as_values(_loop(demands, trip, trips, first, initial), state)


def _unroll(
    demands: Demands, step: Step, trips: Tensor, going: Tensor, state: Sequence[Value]
) -> list[Value] | None:
    """None if it turns out that data decides when the loop ends."""
    rows: list[list[Tensor]] = []
    for number in range(int(demands.value(trips))):
        if (known := demands.known(going)) is None:
            return None
        if not known.item():
            break
        if number == _MOST_UNROLLED_TRIPS:
            raise UnsupportedError(f"a sequence that is carried for over {number} iterations")
        flag, *results = step(constant(number, DType.INT64), state)
        [going], state = tensors([flag]), results[: len(state)]
        rows.append(tensors(results[len(state) :]))
    if not rows and all(isinstance(x, Tensor) for x in state):
        return None  # The body is needed for the types of the empty stacks.
    return [*state, *(views.stack(column, 0) for column in zip(*rows, strict=True))]


def _loop(
    demands: Demands,
    step: Step,
    trips: Tensor,
    first: Tensor,
    initial: list[Tensor],
    regular: int = 0,
) -> Sequence[Tensor]:
    """So many of its first stacks must have rows that are known to be `regular` in shape."""
    types = [x.type for x in initial]
    varying: set[str] = set()
    while True:  # Each round gives symbols to the state's sizes that it saw change.
        number, *state = (Tensor(type) for type in [TensorType(DType.INT64, ()), *types])
        draft = demands.draft([number, *state], lambda n=number, s=state: tensors(step(n, s)))  # type: ignore[misc]
        after = draft.outputs[1 : 1 + len(state)]
        if [(x.dtype, x.rank) for x in after] != [(x.dtype, x.rank) for x in state]:
            raise UnsupportedError("a state whose rank or type changes between iterations")
        widened = [_widen(demands, x, y, varying) for x, y in zip(state, after, strict=True)]
        if widened == types:
            break
        types = widened
    inner = varying | _own_symbols(draft)
    shapes = [tuple(_outside(demands, size, inner) for size in x.shape) for x in state]
    going, rows = draft.outputs[0], draft.outputs[1 + len(state) :]
    if not inner.isdisjoint(symbols_of(*(size for x in rows[:regular] for size in x.shape))):
        raise UnsupportedError("a sequence whose items change in shape from trip to trip")
    [count] = demands.knowledge.elements(trips).ravel().tolist()
    length: Size | str = demands.new_symbol()
    if all(known is not None and known.item() for known in map(demands.known, (first, going))):
        first, draft = constant(True), replace(draft, outputs=[constant(True), *draft.outputs[1:]])
        if not isinstance(count, Computed):
            trips, length = as_tensor(count, DType.INT64), maximum(count, 0)
    shapes += [(length, *(_outside(demands, size, inner) for size in x.shape)) for x in rows]
    body = draft.close(draft.captured)
    results = control.loop.apply(
        trips, first, *initial, *draft.captured, body=body, carried=len(state), shapes=tuple(shapes)
    )
    demands.size_sources += results
    return results


def _widen(demands: Demands, before: Tensor, after: Tensor, varying: set[str]) -> TensorType:
    shape = list(before.shape)
    for axis, (size, other) in enumerate(zip(before.shape, after.shape, strict=True)):
        if size != other and varying.isdisjoint(symbols_of(size)):
            varying.add(name := demands.new_symbol())
            shape[axis] = symbol(name)
    return TensorType(before.dtype, tuple(shape))
