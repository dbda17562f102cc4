"""Branches and loops. They are host steps, whose subgraphs are compiled like any other.

`shapes` gives the shape of each result. A string in it names a symbol that the step defines.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import InputError, ModelError
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import (
    Kind,
    Node,
    Op,
    Tensor,
    TensorType,
    as_tensor,
    constant,
    next_serial,
    placeholder,
    primitive,
)
from tensorweld.ir.size import Size, symbol
from tensorweld.ir.verifier import defined_symbols
from tensorweld.ops import host, indexing

Shapes: TypeAlias = tuple[tuple[Size | str, ...], ...]


def _result_types(examples: Sequence[Tensor], shapes: Shapes) -> list[TensorType]:
    if len(examples) != len(shapes):
        raise ModelError("it needs a shape for each result")
    return [placeholder("", x.dtype, shape).type for x, shape in zip(examples, shapes, strict=True)]


def _require_takes(body: Graph, operands: Sequence[Tensor]) -> None:
    if [(x.dtype, x.rank) for x in body.inputs] != [(x.dtype, x.rank) for x in operands]:
        raise ModelError("its subgraph does not take these operands")


def _require_flag(x: Tensor) -> None:
    if x.dtype is not DType.BOOL or x.size != 1:
        raise ModelError(f"a condition must be one bool, not {x.type}")


def _branch_type(
    condition: Tensor, *operands: Tensor, then: Graph, otherwise: Graph, shapes: Shapes
) -> list[TensorType]:
    _require_flag(condition)
    _require_takes(then, operands)
    _require_takes(otherwise, operands)
    if [x.dtype for x in then.outputs] != [x.dtype for x in otherwise.outputs]:
        raise ModelError("its branches must give the same dtypes")
    return _result_types(then.outputs, shapes)


branch = primitive(
    Op(
        "branch",
        Kind.HOST,
        _branch_type,
        lambda condition, *xs, then, otherwise, shapes: (then if condition else otherwise)(*xs),
    )
)


def _loop_type(
    trips: Tensor, going: Tensor, *operands: Tensor, body: Graph, carried: int, shapes: Shapes
) -> list[TensorType]:
    if trips.type != (DType.INT64, ()) or len(body.outputs) <= carried:
        raise ModelError("it needs an int64 count, and a body that gives a condition and the state")
    _require_flag(going)
    _require_flag(body.outputs[0])
    _require_takes(body, [trips, *operands])
    return _result_types(body.outputs[1:], shapes)


def run_trips(
    count: int, going: Any, state: list[Any], step: Callable[..., Sequence[Any]], stacked: int
) -> tuple[list[Any], list[list[Any]]]:
    """The last state, and the rows of each stack, as any device's arrays."""
    stacks: list[list[Any]] = [[] for _ in range(stacked)]
    for number in range(count):
        if not going:
            break
        going, *results = step(np.array(number, np.int64), *state)
        state, rows = results[: len(state)], results[len(state) :]
        for stack, row in zip(stacks, rows, strict=True):
            if stack and row.shape != stack[0].shape:
                first, other = tuple(stack[0].shape), tuple(row.shape)
                raise InputError(f"A loop stacks rows of the shapes {first} and {other}.")
            stack.append(row)
    return state, stacks


def no_rows(shape: Iterable[Any]) -> tuple[int, ...]:
    """The shape of a stack after no trips."""
    return tuple(0 if isinstance(size, str) else size for size in shape)


def _loop_arrays(
    trips: Array,
    going: Array,
    *operands: Array,
    body: Callable[..., list[Array]],
    carried: int,
    shapes: tuple[tuple[Any, ...], ...],
) -> list[Array]:
    # With no trips these are the results, which must not share their operands' memory.
    state, captured = [np.array(x) for x in operands[:carried]], operands[carried:]
    state, stacks = run_trips(
        int(trips), going, state, lambda *xs: body(*xs, *captured), len(shapes) - carried
    )
    pairs = zip(stacks, shapes[carried:], strict=True)
    return state + [np.stack(rows) if rows else np.empty(no_rows(shape)) for rows, shape in pairs]


loop = primitive(Op("loop", Kind.HOST, _loop_type, _loop_arrays))
"""`body(number, *state, *others)` gives whether to go on, the next state, and rows to stack."""


def subgraphs(node: Node) -> list[Graph]:
    """A loop's body, a branch's two arms, and none for any other node."""
    names = {loop: ["body"], branch: ["then", "otherwise"]}.get(node.op, [])
    return [node.attrs[name] for name in names]


@dataclass(frozen=True)
class Draft:
    """A subgraph that still reads tensors of the graph around it: those in `captured`."""

    parameters: Sequence[Tensor]
    outputs: Sequence[Tensor]
    captured: Sequence[Tensor]
    checks: Sequence[Check]
    size_sources: Sequence[Tensor]

    @property
    def own_symbols(self) -> set[str]:
        """The symbols in the results of its host steps, some of which only it can know."""
        return set(defined_symbols(self.size_sources))

    def close(self, captured: Sequence[Tensor]) -> Graph:
        """The subgraph as a function of its parameters and then of `captured`."""
        outer = [*self.parameters, *captured]
        inputs = [Tensor(x.type) for x in outer]
        new = dict(zip(outer, inputs, strict=True))
        for node in nodes_behind([*self.outputs, *self.size_sources], stop=captured):
            copy = node.with_inputs([new.get(x, x) for x in node.inputs])
            new.update(zip(node.outputs, copy.outputs, strict=True))
        outputs, sources = ([new.get(x, x) for x in xs] for xs in (self.outputs, self.size_sources))
        return Graph(inputs, outputs, checks=self.checks, size_sources=sources)


def draft(
    parameters: Sequence[Tensor],
    build: Callable[[], Sequence[Tensor]],
    size_sources: Iterable[Tensor] = (),
) -> Draft:
    """Run `build`, which may add to `size_sources`, and see what it took from outside."""
    since = next_serial()
    with collecting_checks() as checks:
        outputs = build()
    return draft_since(since, parameters, outputs, checks, list(size_sources))


def draft_since(
    since: int,
    parameters: Sequence[Tensor],
    outputs: Sequence[Tensor],
    checks: Sequence[Check],
    sources: Sequence[Tensor],
) -> Draft:
    """Of the nodes whose serials are greater than `since`."""
    captured: list[Tensor] = []
    seen, pending = set(parameters), [*outputs, *sources]
    while pending:
        x = pending.pop()
        if x not in seen and x.value is None:
            seen.add(x)
            if x.node and x.node.serial > since:
                pending += x.node.inputs
            else:
                captured.append(x)
    return Draft(parameters, outputs, captured, checks, sources)


def scan(
    step: Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    initial: Sequence[Tensor],
    sequences: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """Fold `step(state, rows) -> (state, rows)` along the first axis of `sequences`.

    The state keeps its types. Gives the final state and the stacked rows.
    """
    number, state = Tensor(TensorType(DType.INT64, ())), [Tensor(x.type) for x in initial]

    def build() -> list[Tensor]:
        after, rows = step(state, [indexing.take(x, number, 0) for x in sequences])
        return [constant(True), *after, *rows]

    body, length, carried = draft([number, *state], build), sequences[0].shape[0], len(state)
    shapes = [x.shape for x in state] + [(length, *x.shape) for x in body.outputs[1 + carried :]]
    results = loop.apply(
        as_tensor(length, DType.INT64),
        constant(True),
        *initial,
        *body.captured,
        body=body.close(body.captured),
        carried=carried,
        shapes=tuple(shapes),
    )
    return list(results[:carried]), list(results[carried:])


def counted_loop(
    name: str,
    trips: Size,
    step: Callable[[Size, list[Tensor]], Sequence[Tensor]],
    initial: Sequence[Tensor],
) -> list[Tensor]:
    """The state after `state = step(i, state)` for each `i` below `trips`, a size called `name`."""
    number, state = Tensor(TensorType(DType.INT64, ())), [Tensor(x.type) for x in initial]
    sources: list[Tensor] = []

    def build() -> list[Tensor]:
        sources.append(host.measure(number, names=(name,)))
        return [constant(True), *step(symbol(name), state)]

    body = draft([number, *state], build, sources)
    results = loop.apply(
        as_tensor(trips, DType.INT64),
        constant(True),
        *initial,
        *body.captured,
        body=body.close(body.captured),
        carried=len(state),
        shapes=tuple(x.shape for x in state),
    )
    return list(results)
