"""Getting numbers and sizes out of tensors at import, and what to do when they are not there."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.known import Computed, Knowledge, is_small
from tensorweld.ir.checks import Check, require_equal
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret, named_sizes
from tensorweld.ir.node import Kind, Node, Op, Tensor
from tensorweld.ir.provenance import current_origin
from tensorweld.ir.size import Poly, Shape, Size, evaluate, provably_nonnegative, symbols_of
from tensorweld.ops import control, host, maps, views

_MOST_EVALUATED_ELEMENTS = 1 << 26
_LARGE = 1 << 20
GUESS = "a rank depends on this"
"""The subject of the check that `Demands.guess` makes."""

_Causes: TypeAlias = frozenset[Tensor | str] | None
"""The inputs and symbols that a tensor follows from, unless a host step or a loop is among them."""


@dataclass(frozen=True)
class Assumptions:
    """What one import takes for granted about the calls that it will serve."""

    shapes: Mapping[str, Shape]
    """Of each input."""
    example: Mapping[str, tuple[int, ...]]
    """The shapes of a likely call, which decide the branches that depend on sizes."""
    values: Mapping[str, Array] = field(default_factory=dict)
    """Inputs that are taken for constants."""
    hopeful: bool = True
    """That slices need no clamping and sizes divide as naturals. This is checked at the call."""
    measure_inputs: bool = False
    """Read sizes out of small inputs at each call, rather than specialise on them."""
    surprises: frozenset[Size] = frozenset()
    """The conditions on data that go the unlikely way."""


class NeedsMore(Exception):
    """The import cannot go on without these symbols, or the values of these inputs."""

    def __init__(self, symbols: Iterable[str] = (), inputs: Iterable[str] = ()) -> None:
        self.symbols = frozenset(symbols)
        self.inputs = frozenset(inputs)


class Demands:
    """Serves one import. `size_sources` gathers the host steps of the graph being built."""

    def __init__(self, inputs: Collection[Tensor], assumptions: Assumptions) -> None:
        self.inputs = frozenset(inputs)
        self.assumptions = assumptions
        self.knowledge = Knowledge(self.hope_nonnegative)
        self.size_sources: list[Tensor] = []
        self.measured: dict[tuple[Computed, bool], Size] = {}
        self._input_symbols = set(symbols_of(*(size for x in inputs for size in x.shape)))
        self._numbers = itertools.count(1)
        self.checks: list[Check] = []
        self.hopes: list[Check] = []
        self._causes: dict[Tensor, _Causes] = {}
        self._checked: set[Node] = set()
        self._guesses: dict[Size, bool] = {}

    def keep_checks(self, results: Iterable[Tensor]) -> None:
        """Hold on to the checks behind these, which still matter if only their shapes get used."""
        pending = list(results)
        while pending:
            node = pending.pop().node
            if node and node not in self._checked:
                self._checked.add(node)
                self.checks += node.checks
                pending += node.inputs

    def draft(
        self, parameters: Sequence[Tensor], build: Callable[[], Sequence[Tensor]]
    ) -> control.Draft:
        """Build a subgraph, whose host steps and checks are its own."""
        outer = self.size_sources, self.measured, self.checks
        self.size_sources, self.measured, self.checks = [], dict(self.measured), []
        try:
            draft = control.draft(parameters, build, self.size_sources)
            return replace(draft, checks=[*draft.checks, *self.checks])
        finally:
            self.size_sources, self.measured, self.checks = outer

    def define(self, op: Op, *operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        """Apply a host step that counts something."""
        results = op.apply(*operands, count=self.new_symbol(), **attrs)
        self.size_sources += results
        return results

    def assume_fit(self, *sizes: Size) -> bool:
        """Whether to check these sizes rather than clamp them. A call that fails imports again."""
        return self.assumptions.hopeful and all(map(self.is_given, sizes))

    def hope_nonnegative(self, size: Size) -> bool:
        """Whether a size is known not to be negative, or will be checked for that at the call."""
        if provably_nonnegative(size):
            return True
        if not self.assume_fit(size) or evaluate(size, dict.fromkeys(symbols_of(size), _LARGE)) < 0:
            return False
        self.hopes.append(Check(0, size, False, "a size is negative", current_origin()))
        return True

    def decide(self, condition: Size) -> bool:
        """The way that a condition on the inputs' sizes goes for the example, with a check."""
        shapes, example = self.assumptions.shapes, self.assumptions.example
        sizes = named_sizes(shapes.values(), (example[name] for name in shapes))
        outcome = evaluate(condition, sizes)
        require_equal(condition, outcome, "a branch depends on this")
        return bool(outcome)

    def guess(self, condition: Size, likely: bool) -> bool:
        """The way that a condition on data is taken to go. A call that differs imports again."""
        if isinstance(condition, int):
            return bool(condition)
        outcome = self._guesses.setdefault(
            condition, likely != (condition in self.assumptions.surprises)
        )
        require_equal(condition, int(outcome), GUESS)
        return outcome

    def is_given(self, size: Size) -> bool:
        """Whether the inputs' shapes determine a size."""
        return self._input_symbols.issuperset(symbols_of(size))

    def new_symbol(self) -> str:
        """A name for a size that a host step will define."""
        name = f"{current_origin()}#{next(self._numbers)}"
        return self.new_symbol() if name in self._input_symbols else name

    def literal(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if not self.is_given(size):
            raise UnsupportedError("a size that depends on data, where a fixed one is needed")
        raise NeedsMore(symbols=symbols_of(size))

    def known(self, x: Tensor) -> Array | None:
        """The numbers in a tensor, if they are at hand."""
        if x.value is not None or not is_small(x):
            return x.value
        elements = self.knowledge.elements(x)
        return None if elements.dtype == object else elements

    def value(self, x: Tensor) -> Array:
        if (known := self.known(x)) is not None:
            return known
        needs = self._needs([x])
        if needs is None:
            raise UnsupportedError("a parameter that depends on data")
        if needs.symbols or needs.inputs:
            raise needs
        graph = Graph([], [x])
        shapes = (y.shape for node in graph.nodes for y in node.outputs)
        if any(math.prod(map(self.literal, shape)) > _MOST_EVALUATED_ELEMENTS for shape in shapes):
            raise UnsupportedError("a parameter that is computed from very large constants")
        return interpret(graph, [])[0]

    def elements(self, x: Tensor) -> list[Size | Computed]:
        """The elements of a short list of integers, specialising on small inputs if that helps."""
        if not x.dtype.is_integer:
            raise ModelError(f"sizes must be integers, not {x.dtype}")
        self.literal(x.size)
        if not is_small(x):
            return list(self.value(x).ravel().tolist())
        items: list[Size | Computed] = self.knowledge.elements(x).ravel().tolist()
        unknown = [i.tensor for i in items if isinstance(i, Computed) and not self._is_measured(i)]
        if unknown and (needs := self._needs(unknown)):
            if not needs.symbols and not needs.inputs:
                return list(self.value(x).ravel().tolist())
            given = [y for y in self.inputs if y.name in needs.inputs]
            parameters = all(is_small(y) and not y.dtype.is_float for y in given)
            if given and parameters and not self.assumptions.measure_inputs:
                raise NeedsMore(inputs=needs.inputs)
        return items

    def sizes(self, x: Tensor, signed: bool = False) -> Shape:
        return self.measure(self.elements(x), signed)

    def measure(self, items: Iterable[Size | Computed], signed: bool = False) -> Shape:
        """Give symbols to the elements that depend on data, in one host step."""
        items = list(items)
        fresh = [
            item
            for item in dict.fromkeys(items)
            if isinstance(item, Computed) and (item, signed) not in self.measured
        ]
        if fresh:
            scalars = [scalar_of(item) for item in fresh]
            if signed:  # Symbols are never negative, so it takes the difference of two.
                scalars = [maps.maximum(y, 0) for x in scalars for y in (x, -x)]
            names = tuple(self.new_symbol() for _ in scalars)
            results = host.measure.apply(*scalars, names=names)
            self.size_sources += results
            sizes = (result.shape[0] for result in results)
            for item in fresh:
                self.measured[item, signed] = next(sizes) - next(sizes) if signed else next(sizes)
        return tuple(self.measured[i, signed] if isinstance(i, Computed) else i for i in items)

    def _is_measured(self, item: Computed) -> bool:
        return (item, False) in self.measured or (item, True) in self.measured

    def _needs(self, tensors: Sequence[Tensor]) -> NeedsMore | None:
        """What would make constants of these tensors. None if nothing that a call gives would."""
        pending = list(tensors)
        while pending:
            x = pending[-1]
            if waiting := [y for y in _operands(x) if y not in self._causes]:
                pending += waiting
            elif pending.pop() not in self._causes:
                self._causes[x] = self._causes_of(x)
        causes = _merged([self._causes[x] for x in tensors])
        if causes is None:
            return None
        symbols = [cause for cause in causes if isinstance(cause, str)]
        return NeedsMore(symbols, [cause.name for cause in causes if isinstance(cause, Tensor)])

    def _causes_of(self, x: Tensor) -> _Causes:
        if x.node is None and x.value is None and x not in self.inputs:
            return None
        attributes = list(x.node.attrs.values()) if x.node else []
        attributes += [item for value in attributes if type(value) is tuple for item in value]
        symbols = symbols_of(*x.shape, *(value for value in attributes if isinstance(value, Poly)))
        if (x.op and x.op.kind is Kind.HOST) or not self._input_symbols.issuperset(symbols):
            return None
        own: _Causes = frozenset(symbols) | (self.inputs & {x})
        return _merged([own, *(self._causes[y] for y in _operands(x))])


def _operands(x: Tensor) -> Sequence[Tensor]:
    return x.node.inputs if x.node else ()


def _merged(parts: Sequence[_Causes]) -> _Causes:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None


def scalar_of(item: Computed) -> Tensor:
    flat = views.reshape(item.tensor, [-1])
    return maps.cast(views.reshape(views.narrow(flat, 0, item.position, 1), ()), DType.INT64)
