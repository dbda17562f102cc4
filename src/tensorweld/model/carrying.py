"""A model's graph as a state runs it: its caches are appended to where they lie.

A cache's input becomes a buffer with room to spare, and its output the new value of that buffer.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tensorweld.ir.checks import collecting_checks, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Size, Symbol, as_atom, product, symbol, symbols_of
from tensorweld.ir.verifier import defined_symbols
from tensorweld.ops import maps, views
from tensorweld.ops.checking import checked
from tensorweld.ops.nn.caches import is_cache_update
from tensorweld.ops.shapes import replace_at

_TYPICAL_CAPACITY = 2048
_MOST_MAPS_AFTER_PRODUCT = 24


class Cache(NamedTuple):
    position: int
    """Among the graph's inputs."""
    axis: int
    length: str
    """The symbol for its size along that axis."""


class Carrying(NamedTuple):
    """The graph takes the model's inputs, then an empty array as long as each of `lengths`."""

    graph: Graph
    caches: dict[str, Cache]
    lengths: dict[str, Size]
    """What each comes to after a call."""


def carrying(
    graph: Graph, names: tuple[str, ...], pairs: Mapping[str, str], last: Collection[str]
) -> Carrying:
    """`pairs` gives the output that feeds each input. Those in `last` keep only one position."""
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    inputs, operands = list(graph.inputs), list(graph.inputs)
    known = set(defined_symbols(graph.inputs))
    caches: dict[str, Cache] = {}
    appends: dict[Node, Cache] = {}
    lengths: dict[str, Size] = {}
    buffers: dict[Cache, Tensor] = {}
    known_starts: dict[Tensor, Size] = {}
    guards: list[Tensor] = []

    def append(node: Node) -> Tensor | None:
        original = next(originals)
        if (start := known_starts.get(original.outputs[0])) is not None:
            # As a size, it shows which keys a causal mask hides.
            known = views.full(node.output.shape, start, DType.INT64)
            guards.append(
                checked(node.output, maps.equal(node.output, known), "a sample is padded")
            )
            return known
        if original not in appends or original.inputs[0].node:
            return None
        return extended(appends[original], node)

    def extended(cache: Cache, node: Node) -> Tensor:
        buffer, (past, *parts) = inputs[cache.position], node.inputs
        start = past.shape[cache.axis]
        if is_cache_update(node):
            new = parts[0]
            require_equal(
                lengths[cache.length], start + new.shape[2], "a cache must grow by the new rows"
            )
        else:
            new = maps.cast(views.concat(parts, cache.axis), buffer.dtype)
        corner = replace_at((0,) * new.rank, cache.axis, start)
        buffers[cache] = views.place(buffer, new, corner, [1] * new.rank)
        return views.narrow(buffers[cache], cache.axis, 0, lengths[cache.length])

    with collecting_checks() as checks, stamping("the state"):
        for position, (name, x) in enumerate(zip(names, graph.inputs, strict=True)):
            node = _before_cast(outputs[pairs[name]]).node if name in pairs else None
            if not node or node in appends or (axis := _growing_axis(x, node)) is None:
                continue
            [length] = symbols_of(x.shape[axis])
            grown = node.output.shape[axis]
            is_foreseen = known.issuperset(symbols_of(grown))  # Room is made before the call.
            if not is_foreseen or lengths.setdefault(length, grown) != grown:
                continue
            if is_cache_update(node):
                starts, past = node.inputs[2], x.shape[axis]
                if not starts.node or known_starts.setdefault(starts, past) != past:
                    continue
            caches[name] = appends[node] = Cache(position, axis, length)
            shape = replace_at(x.shape, axis, symbol(f"room for {length}"))
            inputs[position] = placeholder(name, x.dtype, shape)
            operands[position] = views.narrow(inputs[position], axis, 0, x.shape[axis])
        originals = iter(graph.nodes)
        new = graph.replay(operands, append)
        for node, cache in appends.items():
            if cache not in buffers:  # This call reads its own rows wider than they are kept.
                extended(cache, node.with_inputs([new.get(x, x) for x in node.inputs]))
        kept = outputs.keys() - {pairs[name] for name in caches}
        kept |= {output for name, output in pairs.items() if name not in caches}
        results = {name: new.get(x, x) for name, x in outputs.items() if name in kept}
        results |= {name: _last_position(results[name], 1) for name in last}
    results |= {f"{name}, with room": buffers[cache] for name, cache in caches.items()}
    stateful = Graph(
        [*inputs, *(placeholder(name, DType.UINT8, [0, name]) for name in lengths)],
        results,
        checks=[*graph.checks, *checks],
        size_sources=[*(new.get(x, x) for x in graph.size_sources), *guards],
        typical=graph.typical | {f"room for {name}": _TYPICAL_CAPACITY for name in lengths},
    )
    return Carrying(stateful, caches, lengths)


def _before_cast(x: Tensor) -> Tensor:
    return x.node.inputs[0] if x.node and x.node.op.name == "cast" else x


def _growing_axis(x: Tensor, node: Node) -> int | None:
    """The axis along which the node adds to the input, if that is all that it does."""
    adds = node.op.name == "concat" or is_cache_update(node)
    if (
        not adds
        or _before_cast(node.inputs[0]) is not x
        or node.output.dtype not in (x.dtype, x.dtype.widened)
    ):
        return None
    axis: int = node.attrs.get("axis", 2)
    is_free = isinstance(as_atom(x.shape[axis]), Symbol) and x.shape.count(x.shape[axis]) == 1
    return axis if is_free else None


def _last_position(x: Tensor, axis: int, depth: int = 0) -> Tensor:
    """The slice is taken of the operands instead, as far back as the product that made them."""
    node, shape = x.node, replace_at(x.shape, axis, 1)
    if node is None or x.shape[axis] == 1 or depth > _MOST_MAPS_AFTER_PRODUCT:
        return views.narrow(x, axis, x.shape[axis] - 1, 1)

    def last_of(y: Tensor, depth: int) -> Tensor:
        own = y.rank - x.rank + axis
        return _last_position(y, own, depth) if own >= 0 else y

    first = node.inputs[0] if node.inputs else x
    match node.op.name:
        case "region":
            inlined = node.attrs["body"].inline(*node.inputs)[node.outputs.index(x)]
            return _last_position(inlined, axis, depth + 1)
        case "matmul" if axis == x.rank - 2:
            return node.op(last_of(first, _MOST_MAPS_AFTER_PRODUCT), node.inputs[1], **node.attrs)
        case "reshape" if first.shape[: axis + 1] == x.shape[: axis + 1]:
            return views.reshape(_last_position(first, axis, depth + 1), shape)
        case "reshape" if first.shape[:1] == (product(x.shape[:-1]),) and _is_linear(first):
            assert first.node  # A layer that flattens its rows, as Gemm must.
            rows, weight = first.node.inputs
            rows = views.reshape(rows, (*x.shape[:-1], rows.shape[-1]))
            return _last_position(first.node.op(rows, weight, **first.node.attrs), axis, depth + 1)
        case name if node.op.kind is Kind.MAP or (
            name == "dequantize" and node.attrs["axis"] != axis
        ):
            return node.op(*(last_of(y, depth + 1) for y in node.inputs), **node.attrs)
    return views.narrow(x, axis, x.shape[axis] - 1, 1)


def _is_linear(x: Tensor) -> bool:
    return x.rank == 2 and x.node is not None and x.node.op.name == "matmul"
