"""Complex numbers as pairs of reals, so that fusion and the back ends never see one.

Inside a graph the two parts are separate tensors, also in and out of its subgraphs. At its border
and around a library's call they lie along a last axis of 2, which is a complex array's own memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.checks import collecting_checks
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.size import product
from tensorweld.ops import complex_math, indexing, maps, views
from tensorweld.ops.host import library
from tensorweld.passes import complex_formulas as formulas
from tensorweld.passes.complex_formulas import Parts

_FORMULAS: dict[str, Callable[..., Any]] = {
    name: getattr(formulas, name)
    for name in [
        "mul",
        "div",
        "abs",
        "sqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "pow",
    ]
} | {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "equal": lambda a, b: maps.equal(a.re, b.re) & maps.equal(a.im, b.im),
    "not_equal": lambda a, b: maps.not_equal(a.re, b.re) | maps.not_equal(a.im, b.im),
}
_PART_BY_PART = (
    "add",
    "sub",
    "neg",
    "where",
    "copy",
    "stop_gradient",
    "sum",
    "cumsum",
    "overlap_add",
)


def has_complex(graph: Graph) -> bool:
    tensors = (x for node in graph.nodes for x in (*node.inputs, *node.outputs))
    bodies = (x for node in graph.nodes for x in _bodies(node).values())
    border = (*graph.inputs, *graph.outputs)
    return _any_complex(border) or _any_complex(tensors) or any(map(has_complex, bodies))


def without_complex(graph: Graph) -> Graph:
    """Each complex input and output gets a last axis of 2."""
    if not has_complex(graph):
        return graph
    lowering = _Lowering()
    inputs = [_as_pairs(x) for x in graph.inputs]
    pairs = zip(graph.inputs, inputs, strict=True)
    operands = [new if new is old else lowering.from_pairs(new) for old, new in pairs]
    return lowering.run(graph, inputs, operands, lambda x: [lowering.pairs(x)])


def with_borders_of(source: Graph, lowered: Graph) -> Graph:
    """A graph that came of `without_complex`, with the complex inputs and outputs that it had."""
    if not _any_complex((*source.inputs, *source.outputs)):
        return lowered
    new = lowered.replay(
        [complex_math.to_pairs(x) if x.dtype.is_complex else x for x in source.inputs]
    )
    outputs = [
        complex_math.from_pairs(new.get(x, x)) if old.dtype.is_complex else new.get(x, x)
        for x, old in zip(lowered.outputs, source.outputs, strict=True)
    ]
    return Graph(
        source.inputs,
        dict(zip(source.output_names, outputs, strict=True)),
        checks=lowered.checks,
        size_sources=[new.get(x, x) for x in lowered.size_sources],
        typical=lowered.typical,
    )


def _any_complex(tensors: Iterable[Tensor]) -> bool:
    return any(x.dtype.is_complex for x in tensors)


def _bodies(node: Node) -> dict[str, Graph]:
    return {name: x for name, x in node.attrs.items() if isinstance(x, Graph)}


def _as_pairs(x: Tensor) -> Tensor:
    return Tensor(TensorType(x.dtype.real, (*x.shape, 2)), name=x.name) if x.dtype.is_complex else x


def _parts(z: Tensor) -> Parts:
    """Every complex tensor that has been rewritten is a constant, or is made of its parts."""
    if z.value is not None:
        return Parts(
            *(constant(np.array(x, order="C"), name=z.name) for x in (z.value.real, z.value.imag))
        )
    assert z.node and z.op is maps.complex
    return Parts(*(views.broadcast_to(part, z.shape) for part in z.node.inputs))


def _split(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [part for x in tensors for part in (_parts(x) if x.dtype.is_complex else [x])]


def _joined(parts: Iterable[Tensor], like: Iterable[Tensor]) -> list[Tensor]:
    given = iter(parts)
    return [
        maps.complex(next(given), next(given)) if x.dtype.is_complex else next(given) for x in like
    ]


def _for_each_part(items: Iterable[Any], tensors: Iterable[Tensor]) -> list[Any]:
    pairs = zip(items, tensors, strict=True)
    return [item for item, x in pairs for _ in range(1 + x.dtype.is_complex)]


def _in_parts(body: Graph) -> Graph:
    """Each complex input and output becomes two."""
    if not has_complex(body):
        return body
    inputs = [
        Tensor(TensorType(x.dtype.real, x.shape)) for x in _for_each_part(body.inputs, body.inputs)
    ]
    return _Lowering().run(body, inputs, _joined(inputs, body.inputs), _parts)


def _through_bodies(node: Node) -> list[Tensor]:
    attrs = {**node.attrs, **{name: _in_parts(body) for name, body in _bodies(node).items()}}
    if node.op.kind is Kind.HOST and "shapes" in attrs:
        attrs["shapes"] = tuple(_for_each_part(attrs["shapes"], node.outputs))
    if node.op.kind is Kind.HOST and "carried" in attrs:
        attrs["carried"] += sum(x.dtype.is_complex for x in node.outputs[: attrs["carried"]])
    return _joined(node.op.apply(*_split(node.inputs), **attrs), node.outputs)


def _cast(x: Tensor, dtype: DType) -> Tensor | Parts:
    re, im = _parts(x) if x.dtype.is_complex else (x, as_tensor(0, dtype.real))
    if dtype is DType.BOOL:
        return maps.not_equal(re, 0) | maps.not_equal(im, 0)
    if not dtype.is_complex:
        return maps.cast(re, dtype)
    return Parts(maps.cast(re, dtype.real), maps.cast(im, dtype.real))


def _contracted(node: Node) -> Parts:
    """Four real products, or two where one side was real before its cast."""

    def is_zero(x: Tensor) -> bool:
        while x.node and x.node.op.name in ("broadcast", "reshape", "transpose", "slice"):
            x = x.node.inputs[0]
        return x.value is not None and not x.value.any()

    def times(x: Tensor, y: Tensor) -> Tensor:
        return node.op(x, y, **node.attrs)

    a, b = map(_parts, node.inputs)
    if is_zero(a.im):
        return Parts(times(a.re, b.re), times(a.re, b.im))
    if is_zero(b.im):
        return Parts(times(a.re, b.re), times(a.im, b.re))
    return Parts(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def _product_by_halves(z: Parts, axis: int) -> Parts:
    while (count := z.re.shape[axis]) != 1:
        assert isinstance(count, int)
        sizes = [count // 2, count // 2, count % 2]
        first, second, odd = map(Parts, *(views.split(part, sizes, axis) for part in z))
        halved = formulas.mul(first, second)
        z = (
            Parts(*(views.concat(pair, axis) for pair in zip(halved, odd, strict=True)))
            if count % 2
            else halved
        )
    return z


class _Lowering:
    def __init__(self) -> None:
        self._pairs: dict[Tensor, Tensor] = {}
        """For the values that lie as pairs already. A write to part of one keeps it so."""

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        leave: Callable[[Tensor], Sequence[Tensor]],
    ) -> Graph:
        with collecting_checks() as checks:
            new = graph.replay(operands, self._rule)
        results = [new.get(x, x) for x in graph.outputs]
        outputs = [y for x in results for y in (leave(x) if x.dtype.is_complex else [x])]
        is_named = len(outputs) == len(results)
        sources = [self._pairs.get(y, y) for y in (new.get(x, x) for x in graph.size_sources)]
        return Graph(
            inputs,
            dict(zip(graph.output_names, outputs, strict=True)) if is_named else outputs,
            checks=(*graph.checks, *checks),
            size_sources=_split(sources),
            typical=graph.typical,
        )

    def from_pairs(self, pairs: Tensor) -> Tensor:
        z = complex_math.from_pairs(pairs)
        self._pairs[z] = pairs
        return z

    def pairs(self, z: Tensor) -> Tensor:
        return self._pairs[z] if z in self._pairs else views.stack(_parts(z), -1)

    def _rule(self, node: Node) -> Sequence[Tensor] | None:
        is_touched = _any_complex((*node.inputs, *node.outputs))
        if bodies := _bodies(node):
            return (
                _through_bodies(node)
                if is_touched or any(map(has_complex, bodies.values()))
                else None
            )
        if not is_touched or node.op is maps.complex:
            return None
        if node.op is library.step:
            return self._in_library(node)
        if node.inputs[0] in self._pairs and (moved := self._moved(node)) is not None:
            return [self.from_pairs(moved)]
        result = self._computed(node)
        return [result if isinstance(result, Tensor) else maps.complex(*result)]

    def _in_library(self, node: Node) -> list[Tensor]:
        operands = [self.pairs(x) if x.dtype.is_complex else x for x in node.inputs]
        results = node.op.apply(*operands, **{**node.attrs, "paired": True})
        pairs = zip(results, node.outputs, strict=True)
        return [self.from_pairs(x) if old.dtype.is_complex else x for x, old in pairs]

    def _moved(self, node: Node) -> Tensor | None:
        """The same step on the pairs, if it can be part of a write in place."""
        z, attrs = node.inputs[0], node.attrs
        pairs, last = self._pairs[z], z.rank
        match node.op.name:
            case "reshape":
                return views.reshape(pairs, (*attrs["shape"], 2))
            case "transpose":
                return views.transpose(pairs, (*attrs["order"], last))
            case "slice":
                ranges = (*attrs["starts"], 0), (*attrs["steps"], 1), (*attrs["shape"], 2)
                return views.strided_slice(pairs, *ranges)
            case "place":
                part = self.pairs(node.inputs[1])
                return views.place(pairs, part, (*attrs["starts"], 0), (*attrs["steps"], 1))
            case "scatter" if attrs["combine"] in ("replace", "add"):
                updates, *indices = node.inputs[1:]
                indices = [views.expand_dims(index, -1) for index in indices]
                sources = (*attrs["sources"], updates.rank)
                return indexing.scatter(
                    pairs, self.pairs(updates), indices, sources, attrs["combine"], attrs["clamp"]
                )
        return None

    def _computed(self, node: Node) -> Tensor | Parts:
        name, kind, attrs = node.op.name, node.op.kind, node.attrs
        if name in _FORMULAS:
            return _FORMULAS[name](*map(_parts, node.inputs))  # type: ignore[no-any-return]
        if name == "cast":
            return _cast(node.inputs[0], attrs["dtype"])
        if kind is Kind.CONTRACT:
            return _contracted(node)
        if name in ("prod", "cumprod"):
            return self._multiplied(node)
        moves = kind in (Kind.VIEW, Kind.GATHER) or attrs.get("combine") in ("replace", "add")
        if not moves and name not in _PART_BY_PART:
            raise UnsupportedError(f"{name} at {node.origin} does not take complex numbers.")
        both = [_parts(x) if x.dtype.is_complex else (x, x) for x in node.inputs]
        re, im = zip(*both, strict=True)
        unfilled = {**attrs, "fill": 0} if "fill" in attrs else attrs
        return Parts(node.op(*re, **attrs), node.op(*im, **unfilled))

    def _multiplied(self, node: Node) -> Tensor | Parts:
        """A loop carries one number, so a product is unrolled, or else left to NumPy."""
        [z], attrs = node.inputs, node.attrs
        if node.op.name == "cumprod":
            result = library.call("numpy.cumprod", z, axis=attrs["axis"])[0]
        elif isinstance(count := product(z.shape[axis] for axis in attrs["axes"]), int) and count:
            parts = _parts(z)
            for axis in attrs["axes"]:
                parts = _product_by_halves(parts, axis)
            return Parts(*(views.reshape(part, node.output.shape) for part in parts))
        else:
            result = library.call("numpy.prod", z, axis=attrs["axes"], keepdims=attrs["keepdims"])[
                0
            ]
        assert result.node
        return self._in_library(result.node)[0]
