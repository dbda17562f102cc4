"""An ONNX model's plans: the general one, and those that particular calls turn out to need."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.frontends.border import form_of, given_tensors, input_tensors
from tensorweld.frontends.onnx.containers import declared_spec
from tensorweld.frontends.onnx.demands import GUESS, Assumptions, NeedsMore
from tensorweld.frontends.onnx.importer import require_supported
from tensorweld.frontends.onnx.sizing import import_related, substitute_in
from tensorweld.frontends.onnx.source import Declared, SourceModel
from tensorweld.frontends.signature import (
    Shapes,
    Spec,
    checked_hints,
    describe_shapes,
    typical_sizes,
)
from tensorweld.ir.checks import SizeMismatch
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Shape, Size, Symbol, symbol
from tensorweld.ops.regions import lowering_blocks
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tensorweld.plan.executable import Executable
from tensorweld.plan.sizes import SizeBinder
from tensorweld.plan.variants import Variants
from tensorweld.printable import printable

MOST_PLANS = 16
MOST_SPECIALISED_ELEMENTS = 4096
_VALUES_BEFORE_MEASURING = 4
"""After this many plans for particular values, sizes are read from the inputs at each call."""
_GUESSED_SIZE = 8

T = TypeVar("T")
Feeds: TypeAlias = Mapping[str, Array]


class _Variant(NamedTuple):
    concrete: bool = False
    """It assumes nothing about the inputs' sizes."""
    surprises: frozenset[Size] = frozenset()


@dataclass(frozen=True, eq=False)
class CallPlan:
    executable: Executable
    values: Mapping[str, tuple[tuple[int, ...], bytes]]
    """The inputs that it takes for constants."""
    variant: _Variant

    def again(self, feeds: dict[str, Any]) -> list[Array] | None:
        """The outputs, if the call is like its last one."""
        names = self.executable.input_names
        for name, content in self.values.items():
            if type(value := feeds.get(name)) is not np.ndarray or _content(value) != content:
                return None
        return self.executable.latest(*map(feeds.get, names)) if len(feeds) == len(names) else None

    def serves(self, feeds: Feeds) -> bool:
        names = self.executable.input_names
        if feeds.keys() != set(names):
            return False
        if any(_content(feeds[name]) != content for name, content in self.values.items()):
            return False
        try:
            self.executable.first.plan.bind([feeds[name] for name in names])
        except SizeMismatch:
            return False
        return True


class OnnxProgram:
    """With `lenient`, sizes that share a name may even differ where the graph broadcasts them."""

    def __init__(
        self,
        model: SourceModel,
        options: Options,
        hints: Mapping[str, Sequence[int]] | None = None,
        lenient: bool = False,
    ) -> None:
        require_supported(model)
        self.model = model
        self._options, self._lenient = options, lenient
        declared = [
            declared_spec(x, model.graph)
            for x in model.graph.inputs
            if x.dtype or not self._has_default(x)
        ]
        if untyped := [x.name for x in declared if x.dtype is None]:
            raise ModelError(f"The input {untyped[0]!r} has no element type.")
        self.inputs = tuple(x for x in declared if not self._has_default(x))
        self.overridable = tuple(x for x in declared if self._has_default(x))
        self._hints = checked_hints(hints, self.inputs)
        self._plans: Variants[CallPlan] = Variants(MOST_PLANS)
        self._value_plans = 0

    def _has_default(self, x: Declared | Spec) -> bool:
        return x.name in self.model.graph.initializers

    def general_graph(self, measure_inputs: bool = False) -> Graph | None:
        """The graph for the declared shapes, unless it takes a call to know enough."""
        inputs = [x for spec in self.inputs for x in input_tensors(spec)]
        forms = filter(None, (form_of(x.type) for x in self.inputs))
        if any(x.shape is None for x in inputs) or any(form.varies for form in forms):
            return None
        shapes = {x.name: _symbolic(x.shape or ()) for x in inputs}
        typical = typical_sizes(shapes, self._hints)
        example = {
            x.name: tuple(
                s if isinstance(s, int) else typical.get(s, _GUESSED_SIZE) for s in x.shape or ()
            )
            for x in inputs
        }
        try:
            return self._import(Assumptions(shapes, example, measure_inputs=measure_inputs))
        except NeedsMore:
            return None

    def output_specs(self, graph: Graph | None) -> tuple[Spec, ...]:
        """The outputs as declared, filled in from what the import found."""
        found = dict(zip(graph.output_names, graph.outputs, strict=True)) if graph else {}
        source = self.model.graph
        return tuple(
            _output_spec(x, found[x.name])
            if found and not x.foreign_type
            else declared_spec(x, source)
            for x in source.outputs
        )

    def plan_without_call(self) -> Executable:
        """Something to report on, for a model that has no general plan and has not been run."""
        if graph := self.general_graph(measure_inputs=True):
            return compile_graph(graph, self._options)
        raise InputError(
            "This model is compiled at its first call, because its structure depends on its "
            "inputs' ranks or values. Run it first."
        )

    def apply(
        self, action: Callable[[CallPlan], T], feeds: Feeds, general: Executable | None = None
    ) -> T:
        """Act on one plan after another, until one fits what the call meets as it runs."""
        variant, tried = _Variant(), set[_Variant]()
        while True:
            tried.add(variant)
            plan = self._plan_for(feeds, general, variant)
            try:
                return action(plan)
            except SizeMismatch as error:
                if error.check and error.check.subject == GUESS:
                    variant = variant._replace(surprises=variant.surprises ^ {error.check.left})
                    if variant in tried:
                        raise UnsupportedError(
                            f"A rank changes from one trip of a loop to another, at "
                            f"{error.check.origin!r}."
                        ) from None
                elif variant.concrete:
                    raise
                else:  # From a subgraph, whose checks are made only when it runs.
                    variant = _Variant(concrete=True)

    def _plan_for(self, feeds: Feeds, general: Executable | None, wanted: _Variant) -> CallPlan:
        def suits(plan: CallPlan) -> bool:
            own = plan.variant
            is_alike = own.concrete >= wanted.concrete and own.surprises == wanted.surprises
            return is_alike and plan.serves(feeds)

        if general and suits(plan := CallPlan(general, {}, _Variant())):
            return plan
        return self._plans.obtain(None, lambda: self._make_plan(feeds, wanted), suits)

    def _make_plan(self, feeds: Feeds, variant: _Variant) -> CallPlan:
        actual = {name: array.shape for name, array in feeds.items()}
        mismatch = ""
        attempts = [] if variant.concrete else list(self._relaxations(actual))
        for assumptions in [*attempts, Assumptions(actual, actual, hopeful=False)]:
            is_last = assumptions.shapes is actual
            assumptions = replace(assumptions, surprises=variant.surprises)
            try:
                graph, values = self._import_for(assumptions, feeds)
                SizeBinder(graph.inputs, graph.checks)(actual[x.name] for x in graph.inputs)
            except SizeMismatch as error:
                mismatch = mismatch or f"{error} "
                if is_last:
                    raise
                self._require_agreement(actual, error)
            except ModelError as error:
                if is_last:
                    given = describe_shapes(actual)
                    raise InputError(f"The model cannot take {given}. {mismatch}{error}") from None
            else:
                self._value_plans += bool(values)
                executable = compile_graph(graph, self._options)
                return CallPlan(executable, values, variant._replace(concrete=is_last))
        raise AssertionError("the last attempt gives a plan or an error")

    def _specs(self, actual: Shapes) -> list[Spec]:
        return list(given_tensors((*self.inputs, *self.overridable), actual))

    def _relaxations(self, actual: Shapes) -> Iterator[Assumptions]:
        """Symbolic assumptions, each weaker than the one before."""
        shapes: dict[str, Shape] = {}
        sizes: dict[str, int] = {}
        for spec in self._specs(actual):
            own = [f"{spec.name}_dim{axis}" for axis in range(len(actual[spec.name]))]
            names: list[int | str] = []
            for declared, fallback, size in zip(
                spec.shape or own, own, actual[spec.name], strict=True
            ):
                agrees = isinstance(declared, int) or sizes.setdefault(declared, size) == size
                names.append(declared if agrees else fallback)
                sizes.setdefault(fallback, size)
            shapes[spec.name] = _symbolic(tuple(names))
        yield (hopeful := Assumptions(shapes, actual))
        yield (clamping := replace(hopeful, hopeful=False))
        special: dict[Atom, Size] = {
            Symbol(name): size for name, size in sizes.items() if size <= 1
        }
        if special:
            yield replace(clamping, shapes=substitute_in(shapes, special))

    def _require_agreement(self, actual: Shapes, cause: SizeMismatch) -> None:
        """Sizes of one name may differ only if the graph never needed them to be equal."""
        first: dict[str, tuple[str, int]] = {}
        for spec in () if self._lenient else self._specs(actual):
            for name, size in zip(spec.shape or (), actual[spec.name], strict=False):
                owner, wanted = first.setdefault(str(name), (spec.name, size))
                if size != wanted:
                    raise InputError(
                        f"The inputs disagree on the size {printable(str(name))}: it is {wanted} "
                        f"in {owner!r}, of shape {actual[owner]}, but {size} in {spec.name!r}, "
                        f"of shape {actual[spec.name]}."
                    ) from cause

    def _import_for(
        self, assumptions: Assumptions, feeds: Feeds
    ) -> tuple[Graph, dict[str, tuple[tuple[int, ...], bytes]]]:
        """Import, fixing whichever sizes and values the operators ask for."""
        measuring = self._value_plans >= _VALUES_BEFORE_MEASURING
        assumptions = replace(assumptions, measure_inputs=measuring)
        while True:
            try:
                graph = self._import(assumptions)
            except NeedsMore as needs:
                assumptions = _granting(needs, assumptions, feeds)
            else:
                return graph, {name: _content(feeds[name]) for name in assumptions.values}

    def _import(self, assumptions: Assumptions) -> Graph:
        with lowering_blocks(self._options.policy):
            graph = import_related(self.model, assumptions)
        graph.typical.update(typical_sizes({x.name: x.shape for x in graph.inputs}, self._hints))
        return graph


def _granting(needs: NeedsMore, assumptions: Assumptions, feeds: Feeds) -> Assumptions:
    shapes = assumptions.shapes
    actual = named_sizes(shapes.values(), (feeds[name].shape for name in shapes))
    sizes: dict[Atom, Size] = {Symbol(name): actual[name] for name in needs.symbols & set(actual)}
    for name in needs.inputs:
        if feeds[name].size > MOST_SPECIALISED_ELEMENTS:
            raise UnsupportedError(
                f"The graph's structure depends on the values of {name!r}, which has more than "
                f"{MOST_SPECIALISED_ELEMENTS} elements."
            )
    values = {**assumptions.values, **{name: feeds[name].copy() for name in needs.inputs}}
    return replace(assumptions, shapes=substitute_in(shapes, sizes), values=values)


def _content(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.tobytes()


def _symbolic(shape: tuple[int | str, ...]) -> Shape:
    return tuple(symbol(size) if isinstance(size, str) else size for size in shape)


def _output_spec(declared: Declared, found: Tensor) -> Spec:
    spec = Spec.of(declared.name, found)
    if declared.shape is None or len(declared.shape) != found.rank:
        return spec
    shape = tuple(
        name if isinstance(name, str) and not isinstance(size, int) else size
        for name, size in zip(declared.shape, spec.shape or (), strict=True)
    )
    return replace(spec, shape=shape)
