"""A function whose Python runs at every call, with its array work recorded and then compiled.

A derivative needs this where `jit` would split the function, because it cannot cross a break.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from tensorweld.cache.plans import catalogued
from tensorweld.errors import TensorweldError
from tensorweld.frontends.numpy.calls.compiled import Bound, Redo
from tensorweld.frontends.numpy.calls.compiler import Compiler
from tensorweld.frontends.numpy.calls.recorder import Recording
from tensorweld.frontends.numpy.calls.results import Results
from tensorweld.frontends.numpy.captures.bytecode import facts_of
from tensorweld.frontends.numpy.captures.copies import Copies, put
from tensorweld.frontends.numpy.captures.survey import Holder, Root, Survey, Wrapper
from tensorweld.frontends.numpy.functions.stand_ins import builtins_for, stand_in_for
from tensorweld.frontends.numpy.syntax.source import cells_of
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Reach, Trace
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.ops.regions import lowering_blocks
from tensorweld.pipeline import compile_graph
from tensorweld.plan.executable import Executable

_CALLABLES = (FunctionType, MethodType, partial, Wrapper, tuple)


class Rerun:
    """One recording, to which each call adds. All its operands are constants until it compiles."""

    def __init__(self, compiler: Compiler, home: str) -> None:
        self._compiler, self._home = compiler, home
        self._trace = Trace((), {}, ~Reach.NONE)
        self._trace.is_real = True

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        roots = [Root("", (function, args, kwargs))]
        token = ACTIVE.set(self._trace)
        try:
            with collecting_checks() as checks, lowering_blocks(self._compiler.options.policy):
                before = Survey(roots, self._home, set(), set())
                result = _with_stand_ins(function, before)(*args, **kwargs)
                stored = list(_holding_traced(Survey(roots, self._home, set(), set())))
                leaves = tree.leaves_of([result, [holder.parts[name] for holder, name in stored]])
                traced = {id(x): x for x in leaves if issubclass(type(x), Traced)}
                results = Results(list(traced.values()), {}, None)
        finally:
            ACTIVE.reset(token)
        values = dict(zip(traced, self._computed(results, checks), strict=True))
        settled = partial(tree.map_leaves, lambda x: values.get(id(x), x))
        for holder, name in stored:
            _store(holder.value, name, settled(holder.parts[name]))
        return settled(result)

    def _computed(self, results: Results, checks: Sequence[Check]) -> Any:
        trace = self._trace
        graph, arrays = _without_data(
            Graph([], results.arrays, checks=checks, size_sources=trace.size_sources)
        )
        feeds = range(len(trace.values), len(trace.values) + len(arrays))
        recording = Recording(
            graph,
            (),
            (),
            (),
            feeds,
            results.structure,
            results.leaves,
            (),
            (),
            None,
            trace.failures,
        )
        try:
            return Bound(recording, self._compiled(graph), {}).run([*trace.values, *arrays])
        except Redo as redo:
            raise redo.args[0] from None

    def _compiled(self, graph: Graph) -> Executable:
        compiler = self._compiler

        def make() -> Executable:
            compiler.reasons.append("its Python recorded other operations, or other sizes")
            return compile_graph(graph, compiler.options)

        try:
            digest, _ = catalogued(graph)
        except TensorweldError:
            return make()
        compiler.latest = executable = compiler.by_graph.obtain(digest, make)
        return executable


def _with_stand_ins(function: Callable[..., Any], survey: Survey) -> Any:
    """Only functions are copied, so that every effect is on the real objects."""
    holders = {key: x for key, x in survey.holders.items() if isinstance(x.value, _CALLABLES)}
    functions = [x.value for x in holders.values() if type(x.value) is FunctionType]
    facts = [facts_of(x.__code__) for x in functions]
    has_attributes = any(vars(x).keys() - {"__wrapped__"} for x in functions)
    if has_attributes or any(x.rebinds or "globals" in x.globals for x in facts):
        return function
    values = [*survey.others, *(holder.value for holder in holders.values())]
    stand_ins = {id(x): found for x in values if (found := stand_in_for(x)) is not None}
    builtins = builtins_for({name for x in facts for name in x.globals})
    return Copies(holders, stand_ins, builtins=builtins).of(function)


def _holding_traced(survey: Survey) -> Iterator[tuple[Holder, Any]]:
    def is_traced(part: Any) -> bool:
        is_tuple = issubclass(type(part), tuple)
        return any(map(is_traced, part)) if is_tuple else issubclass(type(part), Traced)

    for holder in survey.holders.values():
        if not isinstance(holder.value, tuple | partial | MethodType):
            yield from ((holder, name) for name, part in holder.parts.items() if is_traced(part))


def _store(holder: Any, name: Any, value: Any) -> None:
    if type(holder) is not FunctionType:
        put(holder, name, value)
    elif name.startswith("."):
        setattr(holder, name[1:], value)
    elif cell := cells_of(holder).get(name):
        cell.cell_contents = value
    else:
        holder.__globals__[name] = value


def _without_data(graph: Graph) -> tuple[Graph, list[Array]]:
    """With inputs in place of the constants that may differ at the next call, and their values."""
    used = [*(x for node in graph.nodes for x in node.inputs), *graph.outputs]
    data = {x: x.value for x in used if x.value is not None and (x.rank or x.dtype.is_inexact)}
    inputs = [Tensor(x.type, name=f"input_{n}") for n, x in enumerate(data)]
    new = Graph(data, graph.outputs, size_sources=graph.size_sources).replay(inputs)
    outputs, sources = ([new.get(x, x) for x in xs] for xs in (graph.outputs, graph.size_sources))
    return Graph(inputs, outputs, checks=graph.checks, size_sources=sources), list(data.values())
