"""The `Pass` protocol and the runner that checks each pass's work."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tensorweld.errors import InputError, ModelError
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.verifier import require_type, verify


@runtime_checkable
class Pass(Protocol):
    """A named function from a graph to a graph with the same inputs and outputs."""

    @property
    def name(self) -> str: ...

    def run(self, graph: Graph) -> Graph: ...


@dataclass(frozen=True)
class FunctionPass:
    name: str
    run: Callable[[Graph], Graph]

    def __call__(self, graph: Graph) -> Graph:
        return self.run(graph)


def graph_pass(function: Callable[[Graph], Graph]) -> FunctionPass:
    """Make a function a pass of the same name."""
    return FunctionPass(function.__name__, function)


def inside_regions(step: Pass) -> FunctionPass:
    """The same pass, run on the body of each region too."""

    def run(graph: Graph) -> Graph:
        if any(node.op.kind is Kind.REGION for node in graph.nodes):
            graph = graph.rewrite(enter)
        return step.run(graph)

    def enter(node: Node) -> tuple[Tensor, ...] | None:
        if node.op.kind is not Kind.REGION:
            return None
        return node.op.apply(*node.inputs, **{**node.attrs, "body": run(node.attrs["body"])})

    return FunctionPass(step.name, run)


def run_passes(
    graph: Graph, passes: Iterable[Pass], verbose: bool = False, known_sizes: Iterable[str] = ()
) -> Graph:
    """Run passes in order, verifying the graph after each. `known_sizes` are an outer graph's."""
    for step in passes:
        if not isinstance(step, Pass):
            raise InputError(f"{step!r} is not a pass: it needs a .name and a .run(graph).")
        if verbose:
            print(f"== before {step.name} ==\n{graph}")
        try:
            with stamping(made_by=step.name):
                result = step.run(graph)
            _require_same_signature(result, graph)
            verify(result, known_sizes)
        except ModelError as error:
            raise ModelError(f"The pass {step.name!r} broke the graph: {error}.") from error
        graph = result
    return graph


def _require_same_signature(after: object, before: Graph) -> None:
    if not isinstance(after, Graph):
        raise ModelError(f"it returned {type(after).__name__}, not a graph")
    for what, new, old in (
        ("inputs", after.inputs, before.inputs),
        ("outputs", after.outputs, before.outputs),
    ):
        if len(new) != len(old):
            raise ModelError(f"it has {len(new)} {what}, where it had {len(old)}")
        for x, was in zip(new, old, strict=True):
            require_type(x.type, was.type)
