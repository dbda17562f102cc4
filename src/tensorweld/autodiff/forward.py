"""The forward sweep. It has few rules of its own, because a gradient's rule can be transposed."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

from tensorweld.autodiff.reverse import gradients, watch
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ops import complex_math, control, maps, views
from tensorweld.ops.bodies import Loop
from tensorweld.ops.regions import FusionPolicy, lowering_blocks

_LINEAR = (
    "where",
    "cast",
    "complex",
    "real",
    "imag",
    "sum",
    "cumsum",
    "mix",
    "overlap_add",
    "gather",
)


def tangents(
    outputs: Sequence[Tensor], seeds: Mapping[Tensor, Tensor | None], sources: Sequence[Tensor] = ()
) -> tuple[dict[Tensor, Tensor], dict[Tensor, Tensor]]:
    """What replaces each tensor, and its tangent unless that is zero, given those in `seeds`.

    A loop is replaced by one that carries tangents too, and so is all that depends on it, up to
    the outputs and the size `sources`.
    """
    given = {x: views.broadcast_to(seed, x.shape) for x, seed in seeds.items() if seed is not None}
    with lowering_blocks(FusionPolicy.for_autodiff()), stamping(made_by="autodiff"):
        sweep = _Sweep(given)
        sweep.run(nodes_behind([*outputs, *sources], stop=given), outputs)
    return sweep.new, sweep.slopes


def _zeros(x: Tensor) -> Tensor:
    return views.full(x.shape, 0, x.dtype)


def _differentiated(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> set[Node]:
    """The nodes whose tangents can matter. The others need not have a derivative."""
    wanted, found = {x for x in outputs if x.dtype.is_inexact}, set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) and node.op is not maps.stop_gradient:
            found.add(node)
            wanted.update(x for x in node.inputs if x.dtype.is_inexact)
    return found


class _Sweep:
    def __init__(self, slopes: Mapping[Tensor, Tensor]) -> None:
        self.slopes = dict(slopes)
        self.new: dict[Tensor, Tensor] = {}

    def value(self, x: Tensor) -> Tensor:
        return self.new.get(x, x)

    def slope(self, x: Tensor) -> Tensor:
        return self.slopes[x] if x in self.slopes else _zeros(x)

    def run(self, nodes: Sequence[Node], outputs: Iterable[Tensor]) -> None:
        differentiated = _differentiated(nodes, outputs)
        for old in nodes:
            is_changed = any(x in self.new for x in old.inputs)
            node = old.with_inputs(list(map(self.value, old.inputs))) if is_changed else old
            values: Sequence[Tensor] = node.outputs
            given = [self.slopes.get(x) for x in old.inputs]
            if old in differentiated and any(slope is not None for slope in given):
                with stamping(node.origin):
                    values, slopes = _pushed(node, given)
                for x, slope in zip(old.outputs, slopes, strict=True):
                    if slope is not None:
                        self.slopes[x] = views.broadcast_to(slope, x.shape)
            self.new |= {x: y for x, y in zip(old.outputs, values, strict=True) if x is not y}

    @staticmethod
    def inside(body: Graph, moving: Sequence[bool]) -> "_Sweep":
        pairs = zip(body.inputs, moving, strict=True)
        sweep = _Sweep({x: Tensor(x.type) for x, moves in pairs if moves})
        sweep.run(body.nodes, body.outputs)
        return sweep

    def closed(self, body: Graph, moving: Sequence[bool]) -> Graph:
        """Each input that has a tangent, and each output that is `moving`, is followed by it."""
        inputs = _interleaved(body.inputs, [self.slopes.get(x) for x in body.inputs])
        slopes = [
            self.slope(x) if moves else None for x, moves in zip(body.outputs, moving, strict=True)
        ]
        outputs = _interleaved(map(self.value, body.outputs), slopes)
        sources = map(self.value, body.size_sources)
        return Graph(inputs, outputs, checks=body.checks, size_sources=sources)


Slopes = Sequence[Tensor | None]


def _interleaved(values: Iterable[Tensor], slopes: Slopes) -> list[Tensor]:
    return [x for pair in zip(values, slopes, strict=True) for x in pair if x is not None]


def _pushed(node: Node, given: Slopes) -> tuple[Sequence[Tensor], Slopes]:
    """The node's results, and their tangents."""
    if node.op is control.loop:
        return _through_loop(node, given)
    if node.op is control.branch:
        return _through_branch(node, given)
    if node.op.kind is Kind.REGION and not node.op.vjp:
        inner = node.attrs["body"].inline(*node.inputs)
        sweep = _Sweep({x: t for x, t in zip(node.inputs, given, strict=True) if t is not None})
        sweep.run(nodes_behind(inner, stop=node.inputs), inner)
        return list(map(sweep.value, inner)), list(map(sweep.slopes.get, inner))
    if node.op.kind in (Kind.REGION, Kind.HOST):
        return node.outputs, _by_transposing(node, given)
    return node.outputs, [_of_primitive(node, given)]


def _of_primitive(node: Node, given: Slopes) -> Tensor | None:
    op, operands, attrs = node.op, node.inputs, node.attrs
    moving = [(n, slope) for n, slope in enumerate(given) if slope is not None]
    if op.name == "check":
        return given[0]
    if op.name in _LINEAR or op.kind is Kind.VIEW or attrs.get("combine") in ("replace", "add"):
        pairs = zip(operands, given, strict=True)
        slopes = [(_zeros(x) if x.dtype.is_inexact else x) if t is None else t for x, t in pairs]
        return op(*slopes, **({**attrs, "fill": 0} if "fill" in attrs else attrs))
    if op is maps.abs and operands[0].dtype.is_complex:
        return maps.real(complex_math.conj(complex_math.direction(operands[0])) * moving[0][1])
    terms: Slopes
    if op.kind is Kind.MAP and op.vjp:  # Its Jacobian is diagonal, and so its own transpose.
        terms = [op.vjp(slope, node.output, *operands, **attrs)[n] for n, slope in moving]
    elif op.name in ("matmul", "conv"):
        terms = [op(*operands[:n], slope, *operands[n + 1 :], **attrs) for n, slope in moving]
    else:
        terms = _by_transposing(node, given)
    found = [term for term in terms if term is not None]
    return reduce(maps.add, found) if found else None


def _by_transposing(node: Node, given: Slopes) -> Slopes:
    """The gradients are linear in the cotangents, so their gradient by those is the tangent."""
    moving = {x: slope for x, slope in zip(node.inputs, given, strict=True) if slope is not None}
    cotangents = {x: watch(_zeros(x)) for x in node.outputs if x.dtype.is_inexact}
    grads = gradients(list(cotangents), list(cotangents.values()), list(moving))
    found = gradients(grads, list(moving.values()), list(cotangents.values()))
    return list(map(dict(zip(cotangents, found, strict=True)).get, node.outputs))


def _doubled(
    node: Node, operands: Sequence[Tensor], moving: Sequence[bool], **attrs: object
) -> tuple[Sequence[Tensor], Slopes]:
    """The same loop or branch, with a tangent after each result that is `moving`."""
    pairs = zip(node.attrs["shapes"], moving, strict=True)
    shapes = tuple(shape for shape, moves in pairs for _ in range(1 + moves))
    results = iter(node.op.apply(*operands, **attrs, shapes=shapes))
    both = [(next(results), next(results) if moves else None) for moves in moving]
    return [value for value, _ in both], [slope for _, slope in both]


def _through_branch(node: Node, given: Slopes) -> tuple[Sequence[Tensor], Slopes]:
    arms = node.attrs["then"], node.attrs["otherwise"]
    sweeps = [(arm, _Sweep.inside(arm, [slope is not None for slope in given[1:]])) for arm in arms]
    moving = [
        any(arm.outputs[n] in sweep.slopes for arm, sweep in sweeps)
        for n in range(len(node.outputs))
    ]
    then, otherwise = (sweep.closed(arm, moving) for arm, sweep in sweeps)
    return _doubled(node, _interleaved(node.inputs, given), moving, then=then, otherwise=otherwise)


def _through_loop(node: Node, given: Slopes) -> tuple[Sequence[Tensor], Slopes]:
    """State has a tangent once any trip gives it one."""
    loop = Loop.of(node)
    first, captured = given[2 : 2 + len(loop.initial)], given[2 + len(loop.initial) :]
    moving, settled = [slope is not None for slope in first], None
    while moving != settled:
        sweep = _Sweep.inside(loop.body, [False, *moving, *(x is not None for x in captured)])
        settled, moving = (
            moving,
            [was or x in sweep.slopes for was, x in zip(moving, loop.after, strict=True)],
        )
    starts = zip(loop.initial, first, moving, strict=True)
    first = [_zeros(x) if moves and slope is None else slope for x, slope, moves in starts]
    operands = _interleaved(node.inputs, [None, None, *first, *captured])
    carried, moving = len(moving) + sum(moving), [*moving, *(x in sweep.slopes for x in loop.rows)]
    return _doubled(
        node, operands, moving, body=sweep.closed(loop.body, [False, *moving]), carried=carried
    )
