"""A body's graph, rearranged so that a trip costs only what it touches."""

from collections.abc import Sequence

from tensorweld.fusion.updates import behind_views, overwritten_by
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ops import control, host

CONTROL = (control.loop, control.branch)


def is_write(node: Node) -> bool:
    """A `place` on a mere fill is padding, which is better computed where it is read."""
    if node.op.name not in ("place", "scatter") or node.output.size == 1:
        return node.op in CONTROL
    base = node.inputs[0]
    return node.op.name == "scatter" or not base.op or base.op.name != "broadcast"


def with_views_inside(node: Node) -> Node:
    """A loop or branch that takes each tensor once, and makes its own views, so none is copied."""
    is_loop = node.op is control.loop
    count = 2 + node.attrs["carried"] if is_loop else 1
    fixed, given = node.inputs[:count], node.inputs[count:]
    roots = [x if (root := _viewed(x)) in fixed else root for x in given]
    taken = list({x: None for x in roots if x.value is None and (not x.node or x.node.inputs)})
    taken += [x for x in dict.fromkeys(roots) if x.value is not None]
    if taken == list(given):
        return node
    attrs = dict(node.attrs)
    for name, body in ((name, x) for name, x in node.attrs.items() if isinstance(x, Graph)):
        own, inner = body.inputs[: count - 1], {x: Tensor(x.type, name=x.name) for x in taken}
        inputs = [*own, *inner.values()]
        for view in nodes_behind(given, stop=inner):
            inner[view.output] = view.with_inputs([inner[x] for x in view.inputs]).output
        pairs = zip(given, body.inputs[count - 1 :], strict=True)
        if any(x.type != parameter.type for x, parameter in pairs):
            return node
        attrs[name] = _copied(body, inputs, body.replay([*own, *(inner[x] for x in given)]))
    types = [x.type for x in node.outputs]
    return Node(node.op, (*fixed, *taken), attrs, types, node.checks, node.provenance)


def _viewed(x: Tensor) -> Tensor:
    while x.size != 1 and x.node and x.node.op.kind is Kind.VIEW and len(x.node.inputs) == 1:
        x = x.node.inputs[0]
    return x


def _copied(graph: Graph, inputs: Sequence[Tensor], new: dict[Tensor, Tensor]) -> Graph:
    outputs, sources = ([new.get(x, x) for x in xs] for xs in (graph.outputs, graph.size_sources))
    return Graph(inputs, outputs, checks=graph.checks, size_sources=sources)


def straightened(body: Graph) -> Graph:
    """A fresh copy, without regions, in which a value is read before it is written over."""
    body = body.rewrite(_opened)
    new = {x: Tensor(x.type, name=x.name) for x in body.inputs}
    inputs = list(new.values())

    def copy(node: Node) -> None:
        fresh = node.with_inputs([new.get(x, x) for x in node.inputs])
        new.update(zip(node.outputs, fresh.outputs, strict=True))

    measures = [node for node in body.nodes if node.op is host.measure]
    for node in body.nodes:
        if node.outputs and node.outputs[0] in new:
            continue
        # What comes after a measure may use its symbols.
        end = min((x.serial for x in measures if x.serial > node.serial), default=float("inf"))
        for reader in _readers(body, overwritten_by(node)) if is_write(node) else ():
            needed = nodes_behind(reader.outputs, stop=new) if reader.serial < end else ()
            for each in () if any(map(is_write, needed)) else needed:
                copy(each)
        copy(node)
    return _copied(body, inputs, new)


def _opened(node: Node) -> Sequence[Tensor] | None:
    if node.op.kind is Kind.REGION:
        inner: Graph = node.attrs["body"]
        return inner.rewrite(_opened).inline(*node.inputs)
    return with_views_inside(node).outputs if node.op in CONTROL else None


def _readers(graph: Graph, tensors: Sequence[Tensor]) -> list[Node]:
    """Of these tensors' memory, through views too."""
    found: dict[Node, None] = {}
    pending = [behind_views(x) for x in tensors]
    while pending:
        for node in graph.readers[pending.pop()]:
            if node not in found and not is_write(node):
                found[node] = None
                if node.op.kind is Kind.VIEW and node.output.size != 1:
                    pending.append(node.output)
    return list(found)
