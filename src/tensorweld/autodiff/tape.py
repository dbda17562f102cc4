"""What the backward half of a body needs from the forward half: saved, or computed again."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import Kind, Node, Tensor, as_tensor
from tensorweld.ir.size import Atom, Size, symbol, symbols_of
from tensorweld.ops import host, views
from tensorweld.ops.bodies import Scope, resized, symbols_defined, symbols_used

_COSTLY = (Kind.CONTRACT, Kind.ORDERED, Kind.REGION, Kind.HOST)


class Tape:
    def __init__(
        self,
        forward: Sequence[Node],
        aliases: Mapping[Tensor, Tensor],
        checks: Iterable[Check],
        state: Collection[Tensor],
        changing: Collection[Tensor],
        results: Sequence[Tensor],
        counter: str | None = None,
    ) -> None:
        """`results` are those of the backward half. `aliases` stand for nodes not in `forward`.

        `state` is gone once the body has run. `changing` inputs are still there, but a body further
        out would have to save the whole of one, so what is read from them is saved instead.
        """
        self.forward, self.aliases, self.checks = forward, aliases, list(checks)
        made = {x for node in forward for x in node.outputs} | aliases.keys()
        self.backward = nodes_behind(results, stop=made)
        self.results, self.counter = results, counter
        self.own_symbols = {name for node in forward for name in symbols_defined(node)}
        fleeting = {*state, *changing, *aliases}
        for node in forward:
            if not fleeting.isdisjoint(node.inputs):
                fleeting.update(node.outputs)

        needed = {*results, *(x for node in self.backward for x in node.inputs)}
        again: list[Node] = []
        for node in reversed(forward):
            if not needed.isdisjoint(node.outputs) and _is_computed_again(node, fleeting):
                again.append(node)
                needed.update(node.inputs)
        self.again = again[::-1]
        measures = [x for node in forward if node.op is host.measure for x in node.outputs]
        self.measures = [x for x in measures if x in needed]
        others = {*measures, *(x for node in again for x in node.outputs)}
        candidates = [*state, *aliases, *(x for node in forward for x in node.outputs)]
        self.saved = [x for x in candidates if x in needed and x not in others]
        used = {name for node in (*again, *self.backward) for name in symbols_used(node)}
        used.update(symbols_of(*(size for x in self.saved for size in x.shape)))
        self.sizes = sorted(used & self.own_symbols - {counter})
        """The symbols that the forward half defines, whose values are saved too."""

    @property
    def is_empty(self) -> bool:
        return not self.saved and not self.sizes

    @property
    def ragged(self) -> list[Size]:
        """The sizes of saved values that are not known outside."""
        sizes = dict.fromkeys(size for x in self.saved for size in x.shape)
        return [size for size in sizes if not self.own_symbols.isdisjoint(symbols_of(size))]

    def run_forward(self, scope: Scope, inputs: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Each tensor's copy. What only checks data is left to the loop that this one repeats."""
        new = dict(inputs)
        originals: dict[Tensor, Tensor] = {y: x for x, y in self.aliases.items()}
        for node in self.forward:
            scope.copy([node], new)
            new.update((originals[x], new[x]) for x in node.outputs if x in originals)
            scope.sources += [new[x] for x in symbols_defined(node).values()]
        scope.checks += self.checks
        return new

    def record(self, new: Mapping[Tensor, Tensor], bounds: Mapping[Size, Size]) -> list[Tensor]:
        """The entries for one run of the body, with each ragged size filled up to its bound."""
        entries = [as_tensor(symbol(name), DType.INT64) for name in self.sizes]
        for x, blank in zip(self.saved, self.blank(bounds)[len(entries) :], strict=True):
            corner = (0,) * x.rank, (1,) * x.rank
            is_whole = blank.shape == x.shape
            entries.append(new[x] if is_whole else views.place(blank, new[x], *corner))
        return entries

    def blank(self, bounds: Mapping[Size, Size]) -> list[Tensor]:
        """The entries where the body does not run."""
        values = [views.full([bounds.get(n, n) for n in x.shape], 0, x.dtype) for x in self.saved]
        return [as_tensor(0, DType.INT64) for _ in self.sizes] + values

    def run_backward(
        self,
        scope: Scope,
        inputs: Mapping[Tensor, Tensor],
        entries: Sequence[Tensor],
        sizes: Mapping[Atom, Size],
    ) -> list[Tensor]:
        """The backward half's results. `sizes` has the trip's number, if it is a loop's."""
        new = dict(inputs)
        for name, value in zip(self.sizes, entries, strict=False):
            scope.measure(value, name)
        # These only keep their symbols defined, as the measures above do.
        new.update((x, views.full(resized(x.shape, sizes), 0, x.dtype)) for x in self.measures)
        for x, entry in zip(self.saved, entries[len(self.sizes) :], strict=True):
            shape = resized(x.shape, sizes)
            new[x] = views.strided_slice(entry, (0,) * x.rank, (1,) * x.rank, shape)
        for node in (*self.again, *self.backward):
            scope.copy([node], new, sizes=sizes)
            scope.sources += [new[x] for x in symbols_defined(node).values()]
        unknown = self.own_symbols.difference(self.sizes, [self.counter])
        scope.checks += [resized(x, sizes) for x in self.checks if unknown.isdisjoint(x.symbols)]
        return [new.get(x, x) for x in self.results]


def _is_computed_again(node: Node, fleeting: Collection[Tensor]) -> bool:
    if node.op.kind in _COSTLY:
        return False
    if node.output not in fleeting or node.op.name in ("reshape", "transpose", "broadcast"):
        return True
    # An outer product, say, is larger than what it is made of.
    return node.op.kind is Kind.MAP and all(x.shape != node.output.shape for x in node.inputs)
