"""Checks that a graph is well formed."""

from collections.abc import Iterable

from tensorweld.errors import ModelError
from tensorweld.ir.checks import collecting_checks, require_equal
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor, TensorType
from tensorweld.ir.size import Poly, Symbol, as_atom, symbols_of


def verify(graph: Graph, known_sizes: Iterable[str] = ()) -> None:
    """Raise `ModelError` at the first fault. `known_sizes` come from an enclosing graph."""
    if len(set(graph.inputs)) != len(graph.inputs):
        raise ModelError("the graph lists an input twice")
    if any(x.node or x.value is not None for x in graph.inputs):
        raise ModelError("an input of the graph is a constant or a node's result")
    defined = set(graph.inputs)
    sizes = {*known_sizes, *defined_symbols(graph.inputs)}
    for node in graph.nodes:
        try:
            _require_defined(node.inputs, defined)
            if node.typed_for is not node.inputs:
                _verify_types(node)
            _require_known(node.attrs.values(), sizes)
            if node.op.kind is Kind.HOST:
                sizes.update(defined_symbols(node.outputs))
            _require_known([x.shape for x in node.outputs], sizes)
            for value in node.attrs.values():
                if isinstance(value, Graph):
                    verify(value, sizes)
        except ModelError as error:
            raise ModelError(f"{node.op.name} at {node.origin!r}: {error}") from None
        defined.update(node.outputs)
    _require_defined(graph.outputs, defined)


def defined_symbols(tensors: Iterable[Tensor]) -> list[str]:
    """The symbols whose values can be read off these tensors' shapes."""
    atoms = (as_atom(size) for x in tensors for size in x.shape)
    return [atom.name for atom in atoms if isinstance(atom, Symbol)]


def sizes_defined_in(graph: Graph) -> list[str]:
    hosts = (node for node in graph.nodes if node.op.kind is Kind.HOST)
    return defined_symbols([*graph.inputs, *(x for node in hosts for x in node.outputs)])


def require_type(found: TensorType, wanted: TensorType) -> None:
    """Sizes may be spelled differently, as long as they can be equal."""
    if found == wanted:
        return
    if found.dtype != wanted.dtype or len(found.shape) != len(wanted.shape):
        raise ModelError(f"a value is {found}, but should be {wanted}")
    with collecting_checks():
        for left, right in zip(found.shape, wanted.shape, strict=True):
            require_equal(left, right, f"a value is {found} and should be {wanted}")


def _require_defined(tensors: Iterable[Tensor], defined: set[Tensor]) -> None:
    for x in tensors:
        if x.value is None and x not in defined:
            raise ModelError(f"{x.name or x.type} is used, but is not an input or a result")


def _require_known(values: Iterable[object], sizes: set[str]) -> None:
    for value in values:
        if isinstance(value, tuple):
            _require_known(value, sizes)
        elif isinstance(value, Poly) and (unknown := set(symbols_of(value)) - sizes):
            raise ModelError(f"no input gives the size {min(unknown)!r}")


def _verify_types(node: Node) -> None:
    with collecting_checks():
        types = node.op.infer(*node.inputs, **node.attrs)
    types = types if isinstance(types, list) else [types]
    if len(types) != len(node.outputs):
        raise ModelError(f"it has {len(node.outputs)} results, but should have {len(types)}")
    for result, wanted in zip(node.outputs, types, strict=True):
        require_type(result.type, wanted)
