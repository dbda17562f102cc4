"""Graphs as JSON, in version 1 of the saved format. docs/format.md is its definition.

Nothing that is read is taken on trust: each node goes through its operation's type rule again.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tensorweld import ops
from tensorweld.errors import MALFORMED, ModelError, UnsupportedError
from tensorweld.formats.container import Reader, Writer
from tensorweld.formats.format_rules import require_well_formed
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import PRIMITIVES, Kind, Node, Op, Tensor, TensorType, constant
from tensorweld.ir.provenance import Provenance, stamping_with
from tensorweld.ir.size import (
    Atom,
    FloorDiv,
    Poly,
    Size,
    Symbol,
    floor_div,
    minimum,
    product,
    symbol,
)
from tensorweld.ops.regions import enclose

T = TypeVar("T")


def _quotient(dividend: Size, divisor: Size) -> Size:
    """A quotient by 1 is a factor that was kept whole, and would otherwise be multiplied out."""
    whole = divisor == 1 and isinstance(dividend, Poly)
    return FloorDiv(dividend, 1).size if whole else floor_div(dividend, divisor)


_SIZE_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"floor_div": _quotient, "min": minimum}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Whatever a malformed document makes go wrong, the caller hears of the file."""
    try:
        yield
    except (*MALFORMED, RecursionError, ModelError) as error:
        if isinstance(error, ModelError) and str(error).startswith(name):
            raise
        raise ModelError(f"{name} does not hold a valid model: {error!r}.") from error


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ModelError(f"a {type(value).__name__} stands where a {kind.__name__} should")
    return value


def primitive_named(name: str) -> Op:
    for module in (
        () if name in PRIMITIVES else pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    ):
        importlib.import_module(module.name)
    if name not in PRIMITIVES:
        raise UnsupportedError(f"The operation {name!r} is not known here. Upgrade tensorweld.")
    return PRIMITIVES[name]


class Encoder:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def value(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return {"float": value.hex()}
            case tuple() | list():
                return list(map(self.value, value))
            case Poly():
                terms = value.ordered_terms
                return {"size": [[scale, *map(self._atom, atoms)] for atoms, scale in terms]}
            case DType():
                return {"dtype": str(value)}
            case np.ndarray() if not value.dtype.hasobject:
                return {"array": [value.dtype.name, value.shape, self.writer.add_array(value)]}
            case Graph():
                return {"graph": self.graph(value)}
        raise UnsupportedError(f"The model holds a {type(value).__name__} that cannot be saved.")

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return atom.name
        return ["floor_div" if isinstance(atom, FloorDiv) else "min", *self.value(atom.operands)]

    def graph(self, graph: Graph) -> dict[str, Any]:
        graph = _without_custom_ops(graph)
        used = [*(x for node in graph.nodes for x in node.inputs), *graph.outputs]
        constants = list(dict.fromkeys(x for x in used if x.value is not None))
        results = (x for node in graph.nodes for x in node.outputs)
        numbers = {x: n for n, x in enumerate([*graph.inputs, *constants, *results])}
        return {
            "inputs": [[x.name, str(x.dtype), self.value(x.shape)] for x in graph.inputs],
            "constants": [[x.name, self.value(x.value)] for x in constants],
            "nodes": [self._node(node, [numbers[x] for x in node.inputs]) for node in graph.nodes],
            "outputs": [
                [name, numbers[x]]
                for name, x in zip(graph.output_names, graph.outputs, strict=True)
            ],
            "checks": [
                self.value([c.left, c.right, c.equal, c.subject, c.origin]) for c in graph.checks
            ],
            "size_sources": [numbers[x] for x in graph.size_sources],
            "typical": graph.typical,
        }

    def _node(self, node: Node, inputs: list[int]) -> dict[str, Any]:
        origin, made_by, marks = node.provenance
        attributes = {name: self.value(value) for name, value in node.attrs.items()}
        optional = {
            "attributes": attributes,
            "origin": origin,
            "made_by": made_by,
            "marks": sorted(marks),
        }
        return {"op": node.op.name, "inputs": inputs} | {k: v for k, v in optional.items() if v}


def _without_custom_ops(graph: Graph) -> Graph:
    """A user's op is Python code, so what is saved is the primitives that it stands for."""

    def is_custom(node: Node) -> bool:
        return PRIMITIVES.get(node.op.name) is not node.op

    def inline(node: Node) -> list[Tensor] | None:
        if not is_custom(node):
            return None
        if node.op.kind is not Kind.REGION:
            raise UnsupportedError(f"The operation {node.op.name!r} cannot be saved.")
        return _without_custom_ops(node.attrs["body"]).inline(*node.inputs)

    return graph.rewrite(inline) if any(map(is_custom, graph.nodes)) else graph


class Decoder:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._sizes: dict[str, Size] = {}

    def value(self, data: Any) -> Any:
        if isinstance(data, list):
            return tuple(map(self.value, data))
        if not isinstance(data, dict):
            return data
        [(tag, content)] = data.items()
        return self.tagged(tag, content)

    def tagged(self, tag: str, content: Any) -> Any:
        match tag:
            case "float":
                return float.fromhex(content)
            case "size":
                if (key := repr(content)) not in self._sizes:  # A few recur, and are slow to build.
                    terms = (typed(c, int) * product(map(self._atom, m)) for c, *m in content)
                    self._sizes[key] = sum(terms)
                return self._sizes[key]
            case "dtype":
                return DType(content)
            case "array":
                return self._array(*content)
            case "graph":
                return self.graph(content)
        raise ModelError(f"{tag!r} is not a kind of value")

    def array(self, data: Any) -> Array:
        return self._array(*data["array"])

    def _size(self, data: Any) -> Size:
        size = self.value(data)
        return size if isinstance(size, Poly) else typed(size, int)

    def _atom(self, data: Any) -> Size:
        if isinstance(data, str):
            return symbol(data)
        function, left, right = data
        return _SIZE_FUNCTIONS[function](self._size(left), self._size(right))

    def _array(self, dtype_name: str, shape: list[int], number: int) -> Array:
        blob = self.reader.blob(typed(number, int))
        if dtype_name == "bool" and blob.max(initial=0) > 1:
            raise ModelError("a bool is neither 0 nor 1")
        if min(shape, default=0) < 0:
            raise ModelError(f"{shape} is not a shape")
        return blob.view(dtype_named(dtype_name)).reshape(shape)

    def graph(self, data: dict[str, Any]) -> Graph:
        inputs = [
            Tensor(TensorType(DType(dtype), tuple(map(self._size, shape))), name=typed(name, str))
            for name, dtype, shape in data["inputs"]
        ]
        values = dict(enumerate(inputs))
        for name, array in data["constants"]:
            values[len(values)] = constant(self.array(array), name=typed(name, str))
        for node in data["nodes"]:
            values.update(
                enumerate(self._apply(node, [values[n] for n in node["inputs"]]), len(values))
            )
        checks = [
            Check(
                self._size(left),
                self._size(right),
                typed(equal, bool),
                *map(str, (subject, origin)),
            )
            for left, right, equal, subject, origin in data["checks"]
        ]
        return Graph(
            inputs,
            {typed(name, str): values[number] for name, number in data["outputs"]},
            checks=checks,
            size_sources=[values[number] for number in data["size_sources"]],
            typical={name: max(typed(size, int), 0) for name, size in data["typical"].items()},
        )

    def _apply(self, node: dict[str, Any], inputs: list[Tensor]) -> tuple[Tensor, ...]:
        op = primitive_named(node["op"])
        attrs = {name: self.value(value) for name, value in node.get("attributes", {}).items()}
        require_well_formed(op, inputs, attrs)
        origin, made_by = (typed(node.get(name, ""), str) for name in ("origin", "made_by"))
        marks = frozenset(typed(mark, str) for mark in node.get("marks", ()))
        with stamping_with(Provenance(origin, made_by, marks)):
            if op.kind is Kind.REGION:
                return enclose(op, inputs, **attrs)
            return op.apply(*inputs, **attrs)


def dtype_named(name: str) -> np.dtype[Any]:
    """One of NumPy's numeric types, or one of the narrow ones of ml_dtypes."""
    scalar = np.sctypeDict.get(name) or getattr(importlib.import_module("ml_dtypes"), name)
    dtype: np.dtype[Any] = np.dtype(scalar)
    if dtype.hasobject or dtype.name != name:
        raise ModelError(f"{name!r} is not an element type")
    return dtype
