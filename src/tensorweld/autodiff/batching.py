"""A computation on one example, as the same computation on a batch along a new first axis."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.provenance import PROVENANCE, stamping_with
from tensorweld.ir.size import Size, product, symbols_of
from tensorweld.ops import control, indexing, maps, reductions, views
from tensorweld.ops.bodies import Loop, symbols_defined, symbols_used
from tensorweld.ops.einsum import einsum
from tensorweld.ops.host import library
from tensorweld.ops.regions import enclose

Results: TypeAlias = Tensor | Sequence[Tensor]


class Ragged(UnsupportedError):
    """A size depends on the example's data."""


class Batch:
    def __init__(self, size: Size, stacked: Mapping[Tensor, Tensor] | None = None) -> None:
        self.size = size
        self.stacked = dict(stacked or {})
        """For each value that differs between examples, all of them."""
        self.shared: dict[Tensor, Tensor] = {}
        """What has replaced a value that is the same for all."""

    def get(self, x: Tensor) -> Tensor:
        return self.stacked[x] if x in self.stacked else self.shared.get(x, x)

    def each(self, x: Tensor) -> Tensor:
        """`x` for each example."""
        if x in self.stacked:
            return self.stacked[x]
        return views.broadcast_to(self.get(x), (self.size, *x.shape))

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x`, to be broadcast against the examples and `rank` more axes."""
        if x not in self.stacked:
            return self.get(x)
        return views.reshape(self.stacked[x], (self.size, *(1,) * (rank - x.rank), *x.shape))

    def addressed(self, node: Node, rank: int) -> tuple[list[Tensor], indexing.Sources]:
        """The indices and the sources of a gather or a scatter, for all examples."""
        sources = tuple(None if axis is None else axis + 1 for axis in node.attrs["sources"])
        indices = node.inputs[len(node.inputs) - sources.count(None) :]
        return [self.aligned(x, rank) for x in indices], sources

    def run(self, nodes: Iterable[Node]) -> None:
        """Raises `Ragged` if examples could differ in their shapes."""
        for node in nodes:
            if any(x in self.stacked for x in node.inputs):
                with stamping_with(node.provenance._replace(made_by=PROVENANCE.get().made_by)):
                    self._stack(node)
            elif any(x in self.shared for x in node.inputs):
                copy = node.with_inputs(list(map(self.get, node.inputs)))
                self.shared.update(zip(node.outputs, copy.outputs, strict=True))

    def _stack(self, node: Node) -> None:
        rule = _PARTIAL.get(
            node.op.name, _region if node.op.kind is Kind.REGION else rule_for(node)
        )
        try:
            results = rule(self, node) if rule else None
        except Ragged:
            results = None
        if results is None:
            if _defines_sizes(node):
                raise Ragged(f"{node.op.name} at {node.origin} gives a size that depends on data")
            results = self.one_by_one([node], node.outputs)
        results = [results] if isinstance(results, Tensor) else results
        for old, new in zip(node.outputs, results, strict=True):
            (self.stacked if new.rank > old.rank else self.shared)[old] = new

    def one_by_one(
        self, nodes: Sequence[Node], outputs: Sequence[Tensor], sources: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        """The outputs of the nodes, from a loop over the examples."""
        number, kept = Tensor(TensorType(DType.INT64, ())), list[Tensor]()

        def build() -> list[Tensor]:
            read = {*outputs, *(x for node in nodes for x in node.inputs)}
            new = {x: indexing.take(y, number, 0) for x, y in self.stacked.items() if x in read}
            for node in nodes:
                copy = node.with_inputs([new.get(x, self.get(x)) for x in node.inputs])
                new.update(zip(node.outputs, copy.outputs, strict=True))
            kept.extend(new[x] for x in sources)
            return [constant(True), *(new.get(x, self.get(x)) for x in outputs)]

        body = control.draft([number], build, kept)
        return control.loop.apply(
            as_tensor(self.size, DType.INT64),
            constant(True),
            *body.captured,
            body=body.close(body.captured),
            carried=0,
            shapes=tuple((self.size, *x.shape) for x in outputs),
        )

    def inside(self, body: Graph, are_stacked: Sequence[bool]) -> "Batch":
        """A subgraph's own batch."""
        chosen = (x for x, is_stacked in zip(body.inputs, are_stacked, strict=True) if is_stacked)
        inner = Batch(
            self.size, {x: Tensor(TensorType(x.dtype, (self.size, *x.shape))) for x in chosen}
        )
        inner.run(body.nodes)
        return inner

    def closed(self, body: Graph, outputs: Sequence[Tensor]) -> Graph:
        sources = map(self.get, body.size_sources)
        return Graph(map(self.get, body.inputs), outputs, checks=body.checks, size_sources=sources)


def batched(
    size: Size,
    stacked: Mapping[Tensor, Tensor],
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the size sources for a batch. One that is the same for all keeps its rank.

    `stacked` gives the batch for each tensor that stands for one example.
    """
    nodes, batch = nodes_behind([*outputs, *sources]), Batch(size, stacked)
    try:
        batch.run(nodes)
    except Ragged as ragged:
        return _in_a_loop(Batch(size, stacked), nodes, outputs, sources, ragged)
    return list(map(batch.get, outputs)), list(map(batch.get, sources))


def _in_a_loop(
    batch: Batch,
    nodes: Sequence[Node],
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    ragged: Ragged,
) -> tuple[list[Tensor], list[Tensor]]:
    varying, own, inside = set(batch.stacked), set[str](), list[Node]()
    for node in nodes:
        if not (varying.isdisjoint(node.inputs) and own.isdisjoint(symbols_used(node))):
            varying.update(node.outputs)
            own.update(_defines_sizes(node))
            inside.append(node)
    wanted = [x for x in dict.fromkeys(outputs) if x in varying]
    if any(not own.isdisjoint(symbols_of(*x.shape)) for x in wanted):
        raise Ragged(
            f"{ragged}, so the examples' results cannot be stacked. Keep their shapes fixed."
        )
    done = constant(True)
    *rows, ran = batch.one_by_one(inside, [*wanted, done], [x for x in sources if x in varying])
    new = dict(zip(wanted, rows, strict=True))
    return [new.get(x, x) for x in outputs], [*(x for x in sources if x not in varying), ran]


def _defines_sizes(node: Node) -> list[str]:
    shapes = node.attrs.get("shapes", ()) if node.op.kind is Kind.HOST else ()
    return [*symbols_defined(node), *(x for shape in shapes for x in shape if isinstance(x, str))]


def _map(batch: Batch, node: Node) -> Tensor:
    return node.op(*(batch.aligned(x, node.output.rank) for x in node.inputs), **node.attrs)


def _as_it_is(batch: Batch, node: Node) -> Tensor:
    """For a primitive that counts axes from the end."""
    return node.op(*map(batch.each, node.inputs), **node.attrs)


def _check(batch: Batch, node: Node) -> Tensor:
    x, holds = node.inputs
    return node.op(batch.each(x), batch.aligned(holds, x.rank), **node.attrs)


def _along_axis(batch: Batch, node: Node) -> Tensor:
    return node.op(*map(batch.each, node.inputs), **{**node.attrs, "axis": node.attrs["axis"] + 1})


def _reduction(batch: Batch, node: Node) -> Tensor:
    axes = tuple(axis + 1 for axis in node.attrs["axes"])
    return node.op(batch.each(node.inputs[0]), axes=axes, keepdims=node.attrs["keepdims"])


def _matmul(batch: Batch, node: Node) -> Tensor:
    left, right = node.inputs
    if node.output.rank > 2 or node.attrs.get("dtype") or batch.size == 1:
        return _map(batch, node)
    a, b = ("t" if x in batch.stacked else "" for x in node.inputs)
    return einsum(f"{a}ik,{b}kj->tij", batch.aligned(left, 2), batch.aligned(right, 2))


def _convolution(batch: Batch, node: Node) -> Tensor | None:
    x, weight = node.inputs
    if weight in batch.stacked:
        return None
    merged = views.reshape(batch.each(x), (batch.size * x.shape[0], *x.shape[1:]))
    result = node.op(merged, batch.get(weight), **node.attrs)
    return views.reshape(result, (batch.size, *node.output.shape))


def _strided(batch: Batch, node: Node) -> Tensor:
    at = {"starts": (0, *node.attrs["starts"]), "steps": (1, *node.attrs["steps"])}
    shape = {"shape": (batch.size, *node.output.shape)} if "shape" in node.attrs else {}
    return node.op(*map(batch.each, node.inputs), **at, **shape)


def _gather(batch: Batch, node: Node) -> Tensor:
    x, (indices, sources) = node.inputs[0], batch.addressed(node, node.output.rank)
    sources, shape = (0,) * (x in batch.stacked) + sources, (batch.size, *node.output.shape)
    return indexing.gather(batch.get(x), indices, sources, shape, node.attrs["clamp"])


def _scatter(batch: Batch, node: Node) -> Tensor:
    base, updates = node.inputs[:2]
    indices, sources = batch.addressed(node, updates.rank)
    attrs = {**node.attrs, "sources": (0, *sources)}
    return node.op(batch.each(base), batch.each(updates), *indices, **attrs)


def _library(batch: Batch, node: Node) -> Results | None:
    name = node.attrs["function"]
    rule, operands = library.functions()[name].batched, map(batch.each, node.inputs)
    if name == "numpy.linalg.solve":
        return _solve(batch, node)
    if not rule or not (given := library.apply_to(rule, node.attrs["arguments"], operands)):
        return None
    first, rest = given[""], {key: value for key, value in given.items() if key}
    return library.call(name, first, dtypes=node.attrs["dtypes"], **rest)


def _solve(batch: Batch, node: Node) -> Tensor:
    """One matrix is factorised once, for the columns of all examples."""
    (a, b), x, dtypes = node.inputs, node.output, node.attrs["dtypes"]
    if a not in batch.stacked and a.rank == 2 and b.rank <= 2:
        sides = views.move_axis(batch.each(b), 0, -1)
        columns = views.reshape(sides, (b.shape[0], product(sides.shape[1:])))
        [solved] = library.call("numpy.linalg.solve", batch.get(a), b=columns, dtypes=dtypes)
        return views.move_axis(views.reshape(solved, sides.shape), -1, 0)
    rank = x.rank + (b.rank == 1)
    sides = views.expand_dims(batch.each(b), -1) if b.rank == 1 else batch.each(b)
    sides = views.expand_dims(sides, range(1, 2 + rank - sides.rank))
    [solved] = library.call("numpy.linalg.solve", batch.aligned(a, rank), b=sides, dtypes=dtypes)
    return views.reshape(solved, (batch.size, *x.shape))


def _region(batch: Batch, node: Node) -> Results:
    """It keeps its name, and a derivative of its own is batched in turn."""
    body, are_stacked = node.attrs["body"], [x in batch.stacked for x in node.inputs]
    inner = batch.inside(body, are_stacked)

    def vjp(grad: Any, out: Any, *operands: Tensor, **_: Any) -> list[Tensor | None]:
        assert node.op.vjp
        several = len(node.outputs) > 1
        grads, outs = ([Tensor(x.type) for x in node.outputs] for _ in range(2))
        given = [
            Tensor(x.type) if is_stacked else y
            for x, y, is_stacked in zip(node.inputs, operands, are_stacked, strict=True)
        ]
        stacks = [*grad, *out, *operands] if several else [grad, out, *operands]
        own = Batch(
            batch.size,
            {x: y for x, y in zip([*grads, *outs, *given], stacks, strict=True) if x is not y},
        )
        firsts = (tuple(grads), tuple(outs)) if several else (*grads, *outs)
        parts = [
            None if part is None else _summed_to(part, x)
            for part, x in zip(node.op.vjp(*firsts, *given, **node.attrs), given, strict=True)
        ]
        own.run(nodes_behind((x for x in parts if x is not None), stop=stacks))
        return [None if part is None else own.each(part) for part in parts]

    op = replace(node.op, vjp=vjp) if node.op.vjp else node.op
    attrs = {name: value for name, value in node.attrs.items() if name != "body"}
    closed = inner.closed(body, list(map(inner.each, body.outputs)))
    return enclose(op, list(map(batch.get, node.inputs)), closed, **attrs)


def _summed_to(part: Tensor, x: Tensor) -> Tensor:
    return reductions.sum_to(
        views.broadcast_to(part, (part + maps.cast(x, part.dtype)).shape), x.shape
    )


def _can_fail(body: Graph) -> bool:
    looks_up = (node.attrs.get("clamp") is False or node.op.name == "check" for node in body.nodes)
    nests = (node.op.kind in (Kind.HOST, Kind.REGION) for node in body.nodes)
    return bool(body.size_sources or body.checks) or any(looks_up) or any(nests)


def _branch(batch: Batch, node: Node) -> Results | None:
    (condition, *operands), arms = node.inputs, [node.attrs["then"], node.attrs["otherwise"]]
    if condition in batch.stacked:
        if any(map(_can_fail, arms)) or _defines_sizes(node):
            return None
        flag = views.reshape(condition, ())
        pairs = zip(*(arm.inline(*operands) for arm in arms), strict=True)
        chosen = [maps.where(flag, *pair) for pair in pairs]
        batch.run(nodes_behind(chosen, stop=node.inputs))
        return list(map(batch.each, chosen))
    inners = [batch.inside(arm, [x in batch.stacked for x in operands]) for arm in arms]
    varying = [
        any(arm.outputs[n] in inner.stacked for arm, inner in zip(arms, inners, strict=True))
        for n in range(len(node.outputs))
    ]
    then, otherwise = (
        inner.closed(arm, _chosen(inner, arm.outputs, varying))
        for arm, inner in zip(arms, inners, strict=True)
    )
    shapes = tuple(
        (batch.size,) * varies + shape
        for shape, varies in zip(node.attrs["shapes"], varying, strict=True)
    )
    return node.op.apply(
        *map(batch.get, node.inputs), then=then, otherwise=otherwise, shapes=shapes
    )


def _chosen(batch: Batch, tensors: Sequence[Tensor], varying: Sequence[bool]) -> list[Tensor]:
    return [
        batch.each(x) if varies else batch.get(x)
        for x, varies in zip(tensors, varying, strict=True)
    ]


def _loop(batch: Batch, node: Node) -> Results | None:
    """None if the examples may differ in their trips. State is stacked once any trip stacks it."""
    loop = Loop.of(node)
    varying, settled = [x in batch.stacked for x in loop.initial], None
    while varying != settled:
        inner = batch.inside(
            loop.body, [False, *varying, *(x in batch.stacked for x in loop.captured)]
        )
        settled, varying = (
            varying,
            [was or x in inner.stacked for was, x in zip(varying, loop.after, strict=True)],
        )
    if loop.trips in batch.stacked or loop.going in batch.stacked or loop.goes_on in inner.stacked:
        return None
    outputs = [*_chosen(inner, loop.after, varying), *map(inner.get, loop.rows)]
    carried, varying = len(varying), [*varying, *(x in inner.stacked for x in loop.rows)]
    shapes = tuple(
        (*shape[: n >= carried], *(batch.size,) * varies, *shape[n >= carried :])
        for n, (shape, varies) in enumerate(zip(node.attrs["shapes"], varying, strict=True))
    )
    results = node.op.apply(
        *map(batch.get, (loop.trips, loop.going)),
        *_chosen(batch, loop.initial, varying[:carried]),
        *map(batch.get, loop.captured),
        body=inner.closed(loop.body, [inner.get(loop.goes_on), *outputs]),
        carried=carried,
        shapes=shapes,
    )
    return [
        views.move_axis(x, 1, 0) if n >= carried and varying[n] else x
        for n, x in enumerate(results)
    ]


def _restride(batch: Batch, node: Node) -> Tensor:
    [x], shape = node.inputs, (batch.size, *node.output.shape)
    moves = ((1, *(0,) * x.rank), *((0, *move) for move in node.attrs["moves"]))
    return node.op(batch.each(x), starts=(0, *node.attrs["starts"]), moves=moves, shape=shape)


Rule: TypeAlias = Callable[[Batch, Node], Any]

_RULES: dict[str, Rule] = {
    "reshape": lambda batch, node: views.reshape(
        batch.each(node.inputs[0]), (batch.size, *node.output.shape)
    ),
    "broadcast": lambda batch, node: views.broadcast_to(
        batch.aligned(node.inputs[0], node.output.rank), (batch.size, *node.output.shape)
    ),
    "transpose": lambda batch, node: views.transpose(
        batch.each(node.inputs[0]), (0, *(axis + 1 for axis in node.attrs["order"]))
    ),
    "restride": _restride,
    "gather": _gather,
    "scatter": _scatter,
    "check": _check,
    "matmul": _matmul,
    **dict.fromkeys(("slice", "place"), _strided),
    **dict.fromkeys(("window", "overlap_add"), _as_it_is),
    **dict.fromkeys(("sum", "prod", "max", "min"), _reduction),
    **dict.fromkeys(
        ("concat", "cumsum", "cumprod", "cummax", "recurrence", "argsort", "mix"), _along_axis
    ),
}
_PARTIAL: dict[str, Rule] = {
    "conv": _convolution,
    "determinant": _as_it_is,
    "fourier": _along_axis,
    "library": _library,
    "branch": _branch,
    "loop": _loop,
}
"""These may give None, and then the examples are done one by one."""


def rule_for(node: Node) -> Rule | None:
    """For a primitive that has one form for any batch, and needs no loop."""
    return _RULES.get(node.op.name, _map if node.op.kind is Kind.MAP else None)
