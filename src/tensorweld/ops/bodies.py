"""Taking loops and branches apart, and building them from other subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, Rule
from tensorweld.ir.node import Kind, Node, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.provenance import PROVENANCE, stamping_with
from tensorweld.ir.size import Atom, Poly, Size, Symbol, substitute, symbols_of
from tensorweld.ops import checking, control, host

_CONTROL = (control.loop, control.branch)
SEQUENTIAL = "sequential: "
"""Begins the mark that says why a loop did not become array operations."""


def why_sequential(node: Node) -> str:
    marks = (mark for mark in node.provenance.marks if mark.startswith(SEQUENTIAL))
    return min(marks, default="").removeprefix(SEQUENTIAL)


def is_control(node: Node) -> bool:
    return node.op in _CONTROL


def bodies_of(node: Node) -> list[Graph]:
    return [value for value in node.attrs.values() if isinstance(value, Graph)]


def size_of(x: Tensor) -> Size | None:
    """The size that an int64 is, if it is one."""
    if x.type != (DType.INT64, ()):
        return None
    if x.node and x.node.op.name == "size":
        return x.node.attrs["size"]  # type: ignore[no-any-return]
    return None if x.scalar is None else int(x.scalar)


class Loop(NamedTuple):
    """The parts of a loop node: its operands, and then the inputs and outputs of its body."""

    trips: Tensor
    going: Tensor
    initial: tuple[Tensor, ...]
    captured: tuple[Tensor, ...]
    body: Graph
    number: Tensor
    before: tuple[Tensor, ...]
    constants: tuple[Tensor, ...]
    goes_on: Tensor
    after: tuple[Tensor, ...]
    rows: tuple[Tensor, ...]

    @staticmethod
    def of(node: Node) -> Loop:
        body, carried = node.attrs["body"], node.attrs["carried"]

        def split(xs: tuple[Tensor, ...]) -> Any:
            return xs[0], xs[1 : 1 + carried], xs[1 + carried :]

        outer = split(node.inputs[1:])
        return Loop._make([node.inputs[0], *outer, body, *split(body.inputs), *split(body.outputs)])

    @property
    def counting(self) -> Node | None:
        """The node that makes the trip's number a size."""
        readers = self.body.readers[self.number]
        return next((x for x in readers if x.op is host.measure and len(x.inputs) == 1), None)

    @property
    def counter(self) -> Symbol | None:
        return Symbol(node.attrs["names"][0]) if (node := self.counting) else None

    @property
    def can_end_early(self) -> bool:
        return not (self.going.scalar and self.goes_on.scalar)

    @property
    def keeps_shapes(self) -> bool:
        """Does the body take just the types that it is given, and give them back?"""
        given = (*self.initial, *self.captured, *self.after)
        taken = (*self.before, *self.constants, *self.before)
        return all(x.type == y.type for x, y in zip(given, taken, strict=True))


def _sizes_in(value: Any) -> Iterator[Size]:
    if isinstance(value, Poly):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _sizes_in(item)
    elif isinstance(value, Graph):
        yield from _sizes_in(tuple(x.shape for x in value.inputs))
        yield from _sizes_in(tuple((check.left, check.right) for check in value.checks))
        for node in value.nodes:
            yield from _sizes_in((*node.attrs.values(), *(x.shape for x in node.outputs)))


def symbols_used(node: Node) -> set[str]:
    """The symbols in its attributes, its subgraphs and the shapes of its operands."""
    return set(symbols_of(*_sizes_in((*node.attrs.values(), *(x.shape for x in node.inputs)))))


def symbols_defined(node: Node) -> dict[str, Tensor]:
    """The symbols that a host step gives a value, each with a result that keeps the step alive."""
    if node.op.kind is not Kind.HOST:
        return {}
    if is_control(node):
        pairs = zip(node.attrs["shapes"], node.outputs, strict=True)
        return {name: x for shape, x in pairs for name in shape if isinstance(name, str)}
    names = (*node.attrs.get("names", ()), node.attrs.get("count"))
    return {name: x for x in node.outputs for name in symbols_of(*x.shape) if name in names}


def resized(value: Any, sizes: Mapping[Atom, Size]) -> Any:
    """An attribute, a type, a check or a subgraph, with other sizes for some symbols."""
    match value:
        case _ if not sizes:
            return value
        case Poly():
            return substitute(value, sizes)
        case TensorType():
            return TensorType(value.dtype, resized(value.shape, sizes))
        case Check():
            return replace(
                value, left=resized(value.left, sizes), right=resized(value.right, sizes)
            )
        case Graph():
            scope, inputs = Scope(), [Tensor(resized(x.type, sizes)) for x in value.inputs]
            outputs = scope.run(value, inputs, sizes=sizes)
            return Graph(inputs, outputs, checks=scope.checks, size_sources=scope.sources)
    return tuple(resized(item, sizes) for item in value) if type(value) is tuple else value


@dataclass
class Scope:
    """What a graph that is being built needs besides its outputs."""

    sources: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def copy(
        self,
        nodes: Iterable[Node],
        new: dict[Tensor, Tensor],
        rule: Rule | None = None,
        sizes: Mapping[Atom, Size] | None = None,
    ) -> None:
        """Copy nodes onto the tensors in `new`, and add their results. `rule` may replace them."""
        made_by = PROVENANCE.get().made_by
        for old in nodes:
            inputs = tuple([new.get(x, x) for x in old.inputs])
            if sizes:
                attrs = {name: resized(value, sizes) for name, value in old.attrs.items()}
                types = [resized(x.type, sizes) for x in old.outputs]
                node = Node(old.op, inputs, attrs, types, (), old.provenance)
            else:
                node = old.with_inputs(inputs)
            with stamping_with(node.provenance._replace(made_by=made_by)):
                results = rule(node) if rule else None
            if isinstance(results, Tensor):
                results = (results,)
            new.update(zip(old.outputs, node.outputs if results is None else results, strict=True))

    def run(
        self,
        graph: Graph,
        operands: Sequence[Tensor],
        rule: Rule | None = None,
        sizes: Mapping[Atom, Size] | None = None,
    ) -> list[Tensor]:
        """The outputs of `graph` for `operands`. Its checks and size sources join this scope."""
        new = dict(zip(graph.inputs, operands, strict=True))
        self.copy(graph.nodes, new, rule, sizes)
        self.adopt(graph, new, sizes)
        return [new.get(x, x) for x in graph.outputs]

    def adopt(
        self, graph: Graph, new: Mapping[Tensor, Tensor], sizes: Mapping[Atom, Size] | None = None
    ) -> None:
        """Take over the checks and size sources of a graph whose tensors became those in `new`."""
        self.checks += [resized(check, sizes or {}) for check in graph.checks]
        for old in graph.size_sources:
            x = new[old]
            # What replaces a check, a loop or a branch has brought its own sources.
            if x.op is old.op or not (old.op is checking.check or old.op in _CONTROL):
                self.sources.append(x)

    def measure(self, value: Tensor, name: str) -> Tensor:
        self.sources.append(source := host.measure(value, names=(name,)))
        return source


def with_checks(graph: Graph, checks: Collection[Check]) -> Graph:
    """Drop the other checks from a graph of new nodes, which repeat what is known to hold."""
    for node in graph.nodes:
        if node.checks:
            node.checks = tuple(check for check in node.checks if check in checks)
    graph.checks = tuple(dict.fromkeys(checks))
    return graph


def drafted(
    parameters: Sequence[Tensor], build: Callable[[Scope], Sequence[Tensor]]
) -> control.Draft:
    """A subgraph that has only the checks that `build` puts in its scope."""
    scope = Scope()
    draft = control.draft(parameters, lambda: build(scope), scope.sources)
    return replace(draft, checks=scope.checks)


def closed(draft: control.Draft, captured: Sequence[Tensor] | None = None) -> Graph:
    return with_checks(draft.close(draft.captured if captured is None else captured), draft.checks)


def loop_of(
    trips: Tensor | Size,
    going: Tensor | None,
    initial: Sequence[Tensor],
    body: control.Draft,
    shapes: Iterable[Sequence[Size | str]],
) -> tuple[Tensor, ...]:
    return control.loop.apply(
        as_tensor(trips, DType.INT64),
        constant(True) if going is None else going,
        *initial,
        *body.captured,
        body=closed(body),
        carried=len(initial),
        shapes=tuple(map(tuple, shapes)),
    )


def branch_of(
    condition: Tensor, arms: Sequence[control.Draft], shapes: Iterable[Sequence[Size | str]]
) -> tuple[Tensor, ...]:
    captured = list(dict.fromkeys(x for arm in arms for x in arm.captured))
    then, otherwise = (closed(arm, captured) for arm in arms)
    return control.branch.apply(
        condition, *captured, then=then, otherwise=otherwise, shapes=tuple(map(tuple, shapes))
    )
