"""The walk that turns a `SourceModel` into a graph."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorweld.errors import MALFORMED, InputError, ModelError, UnsupportedError
from tensorweld.frontends.border import given_tensors
from tensorweld.frontends.onnx import containers, schemas, strings
from tensorweld.frontends.onnx.context import OnnxNode, Unrounded, Value, as_declared, as_value
from tensorweld.frontends.onnx.demands import Assumptions, Demands
from tensorweld.frontends.onnx.operators import converters
from tensorweld.frontends.onnx.source import (
    Attribute,
    SourceFunction,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from tensorweld.ir.checks import collecting_checks
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor, constant, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.limits import MOST_NESTING, MOST_NODES
from tensorweld.ops.maps import cast
from tensorweld.passes.half_products import HALF_MARKS


class _NodeError(ModelError):
    """A fault whose message already says where it is."""


class _Blocked(Exception):
    """A node needs the result of one that is not supported."""


@dataclass
class _Tally:
    """What the scopes of one import keep count of together."""

    missing: dict[str, str] = field(default_factory=dict)
    """What is not supported, with the first node that needs it."""
    nodes: int = 0


@dataclass(frozen=True)
class Scope:
    """The names that are visible in a graph, a subgraph or a function's body."""

    model: SourceModel
    demands: Demands
    opsets: Mapping[str, int]
    tally: _Tally = field(default_factory=_Tally)
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    arguments: Mapping[str, Attribute] = field(default_factory=dict)
    """The attributes of the call, inside a function."""
    origin: str = ""
    """The node to credit, inside the body of one of ONNX's own operators."""

    def run(self, graph: SourceGraph, operands: Mapping[str, Value]) -> list[Value]:
        """Import a graph that is nested in this scope. Its outputs have their declared types."""
        return [as_declared(x) for x in self._inline(graph, operands)]

    def _inline(self, graph: SourceGraph, operands: Mapping[str, Value]) -> list[Value]:
        local = {name: as_value(array, name) for name, array in graph.initializers.items()}
        inner = replace(self, values=self.values.new_child(local))
        local.update(operands)
        for node in graph.nodes:
            try:
                results = inner._convert(node)
            except _Blocked:
                continue
            local.update(zip(node.outputs, results, strict=False))
        return inner._look_up(output.name for output in graph.outputs)

    def apply(self, graph: SourceGraph, operands: Sequence[Value]) -> list[Value]:
        """`run`, with operands by position."""
        return self.run(graph, _by_name(graph, operands))

    def attempt(self, build: Callable[[], Sequence[Value]]) -> Sequence[Value] | None:
        """None if `build` fails, for an operator that has another way to try."""
        missing = dict(self.tally.missing)
        try:
            return build()
        except (_Blocked, ModelError, UnsupportedError):
            self.tally.missing = missing
            return None

    def simplified(self, x: Tensor) -> Tensor:
        return self.demands.knowledge.simplified(x)

    def expand(self, node: OnnxNode) -> list[Value]:
        wide = [
            node.input(n) if isinstance(x, Tensor | Unrounded) else x
            for n, x in enumerate(node.operands)
        ]
        node = replace(node, operands=wide)
        return self._call(schemas.body_of(node), node, self.origin or node.source.label)

    def _call(self, function: SourceFunction, node: OnnxNode, origin: str) -> list[Value]:
        body = function.body
        read = {name for inner in body.walk() for name in inner.inputs} if body.captures else ()
        if undefined := body.captures.intersection(read):
            raise ModelError(f"its function uses {min(undefined)!r}, which is not defined")
        inner = replace(
            self,
            opsets={**self.opsets, **function.opsets},
            values=ChainMap(dict.fromkeys(body.captures)),  # Outputs that this call leaves out.
            arguments={**function.defaults, **node.attributes},
            origin=origin,
        )
        absent = [None] * (len(body.inputs) - len(node.operands))
        return inner._inline(body, _by_name(body, [*node.operands, *absent]))

    def _look_up(self, names: Iterable[str]) -> list[Value]:
        try:
            return [self.values[name] if name else None for name in names]
        except KeyError:  # The loader saw a definition, so its node was not supported.
            raise _Blocked from None

    def _convert(self, source: SourceNode) -> list[Value]:
        self.tally.nodes += 1
        if self.tally.nodes > MOST_NODES:
            raise UnsupportedError(f"loops that unroll to over {MOST_NODES:,} nodes")
        attributes = {
            name: self.arguments[attribute.refers_to] if attribute.refers_to else attribute
            for name, attribute in source.attributes.items()
            if not attribute.refers_to or attribute.refers_to in self.arguments
        }
        opset = self.opsets.get(source.domain, 1)
        node = OnnxNode(source, opset, attributes, self._look_up(source.inputs), self)
        origin = self.origin or source.label
        try:
            with stamping(origin):
                return self._results(node)
        except _NodeError:
            raise
        except UnsupportedError as error:
            self.tally.missing.setdefault(f"{source.full_type}: {str(error).rstrip('.')}", origin)
            raise _Blocked from None
        except (ModelError, InputError, *MALFORMED) as error:
            operands = map(as_declared, node.operands)
            given = ", ".join(str(x.type) for x in operands if isinstance(x, Tensor))
            cause = str(error).rstrip(".") or "its inputs or attributes do not fit"
            cause = cause.split(f"({given}): ", 1)[-1]  # A primitive lists the same operands.
            raise _NodeError(f"At {origin!r}, {source.full_type}({given}): {cause}.") from error

    def _results(self, node: OnnxNode) -> list[Value]:
        source = node.source
        if function := self.model.functions.get((source.domain, source.op_type, source.overload)):
            return self._call(function, node, self.origin)
        schemas.check_signature(node)
        halves = schemas.half_results(node)
        with stamping(mark=_half_mark(node, halves)):
            found = strings.apply(converters().get(source[:2], OnnxNode.expand), node)
        results: list[Value] = list(found) if isinstance(found, list | tuple) else [found]  # type: ignore[list-item]
        if any(source.outputs[len(results) :]):
            raise ModelError(f"it gives {len(results)} outputs, not {node.output_count}")
        self.demands.keep_checks(x for x in results if isinstance(x, Tensor))
        return [self._result(x, halves.get(n)) for n, x in enumerate(results)]

    def _result(self, x: Value, half: DType | None) -> Value:
        if not isinstance(x, Tensor):
            return x
        x = self.simplified(x)
        return Unrounded(x, cast(x, half)) if half and x.dtype is DType.FLOAT32 else x


def _by_name(graph: SourceGraph, operands: Sequence[Value]) -> dict[str, Value]:
    if len(operands) != len(graph.inputs):
        raise ModelError(f"its subgraph must take {len(operands)} inputs")
    return {x.name: y for x, y in zip(graph.inputs, operands, strict=True)}


def _half_mark(node: OnnxNode, halves: Mapping[int, DType]) -> str | None:
    """The mark for the nodes of an operator whose floats are all of one 16-bit type."""
    if 0 not in halves:
        return None
    dtypes = {x.dtype for x in map(as_declared, node.operands) if isinstance(x, Tensor)}
    return HALF_MARKS[halves[0]] if sum(dtype.is_float for dtype in dtypes) == 1 else None


def require_supported(model: SourceModel) -> None:
    """Refuse, all at once, the operators and the types of input and output that are missing."""
    missing: dict[str, str] = {}
    for x in (*model.graph.inputs, *model.graph.outputs):
        is_fed = x.foreign_type and x.name not in model.graph.initializers
        if is_fed and not containers.can_cross(x, model.graph, x in model.graph.inputs):
            missing.setdefault(f"an input or output of type {x.foreign_type}", x.name)
    pending, called = [(model.graph, model.opsets)], set()
    while pending:
        graph, opsets = pending.pop()
        for node in graph.walk():
            function = model.functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                if lack := _lack(node, opsets):
                    missing.setdefault(lack, node.label)
            elif function not in called:
                called.add(function)
                pending.append((function.body, {**opsets, **function.opsets}))
    _refuse(missing)
    count, _ = _expansion(model, model.graph, 0, {})
    if count > MOST_NODES:
        raise UnsupportedError(f"The model has {count:,} nodes, over the limit of {MOST_NODES:,}.")


def _expansion(
    model: SourceModel, graph: SourceGraph, depth: int, seen: dict[SourceGraph, tuple[int, int]]
) -> tuple[int, int]:
    """How many nodes a graph comes to with its functions inlined, and how deep they nest."""
    if graph not in seen and depth <= MOST_NESTING:
        count, height = len(graph.nodes), 0
        for node in graph.nodes:
            function = model.functions.get((node.domain, node.op_type, node.overload))
            for inner in [*node.subgraphs, *([function.body] if function else [])]:
                nodes, levels = _expansion(model, inner, depth + 1, seen)
                count, height = count + nodes, max(height, levels + 1)
        seen[graph] = count, height
    if graph not in seen or depth + seen[graph][1] > MOST_NESTING:
        raise UnsupportedError(
            f"Functions and subgraphs nest more than the limit of {MOST_NESTING} deep, or a "
            "function calls itself."
        )
    return seen[graph]


def _lack(node: SourceNode, opsets: Mapping[str, int]) -> str | None:
    opset = opsets.get(node.domain, 1)
    if not node.domain and schemas.is_outdated(node.op_type, opset):
        return f"{node.op_type} of opset {opset}, which is older than {schemas.OLDEST_OPSET}"
    if (node.domain, node.op_type) in converters():
        return None
    if schemas.has_body(schemas.schema_of(node.domain, node.op_type, opset)):
        return None
    return f"{node.op_type} of the domain {node.domain!r}" if node.domain else node.op_type


def _refuse(missing: Mapping[str, str]) -> None:
    if missing:
        lines = "".join(f"\n  {what} (at {where!r})" for what, where in missing.items())
        raise UnsupportedError(f"The model needs what tensorweld does not support:{lines}")


def import_graph(model: SourceModel, assumptions: Assumptions) -> Graph:
    """The model as a graph of the inputs in `assumptions.shapes`. May raise `NeedsMore`."""
    specs = [containers.declared_spec(x, model.graph) for x in model.graph.inputs]
    inputs = {
        x.name: placeholder(x.name, np.dtype(x.dtype), assumptions.shapes[x.name])
        for x in given_tensors(specs, assumptions.shapes)
    }
    fixed = {name: constant(array, name=name) for name, array in assumptions.values.items()}
    operands = {
        x.name: containers.input_value(x, inputs | fixed)
        for x in model.graph.inputs
        if x.name in inputs or x.name not in model.graph.initializers
    }
    scope = Scope(model, Demands(inputs.values(), assumptions), model.opsets)
    try:
        with collecting_checks() as required:
            results = scope.run(model.graph, operands)
    except _Blocked:
        _refuse(scope.tally.missing)
        raise
    outputs: dict[str, Tensor] = {}
    for declared, result in zip(model.graph.outputs, results, strict=True):
        outputs |= containers.output_values(declared, result, model)
    checks = [*required, *scope.demands.checks, *scope.demands.hopes]
    return Graph(inputs.values(), outputs, checks=checks, size_sources=scope.demands.size_sources)
