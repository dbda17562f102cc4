"""Calls in which an output takes the very memory of an input, as a cache of fixed room does."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from tensorweld.ir.checks import SizeMismatch, collecting_checks, require_equal
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.model.dispatch import Dispatcher, Feeds
from tensorweld.ops import indexing, maps, views
from tensorweld.ops.nn.caches import is_cache_update
from tensorweld.pipeline import compile_graph
from tensorweld.plan.executable import Executable


class _Sharing(NamedTuple):
    executable: Executable
    returned: tuple[str, ...]


def run_sharing(model: Dispatcher, feeds: Feeds, pairs: Mapping[str, str]) -> dict[str, Any]:
    """`pairs` gives the output for each input. Those that are written in place are not returned.

    The paired inputs must be writable, and overlap no other input.
    """

    def run(plain: Executable, arrays: list[Array]) -> dict[str, Any]:
        plain.select(arrays)  # Arrays that do not fit it are for another plan.
        names = model.input_names if plain is model.general else plain.input_names
        key = plain, "sharing", tuple(pairs.items())
        if sharing := model.derived.obtain(key, partial(_compile, model, plain, names, pairs)):
            try:
                return dict(zip(sharing.returned, sharing.executable.run(arrays), strict=True))
            except SizeMismatch:
                pass
        return dict(zip(model.output_names, plain.run(arrays), strict=True))

    return model.apply(run, feeds)


def _compile(
    model: Dispatcher, plain: Executable, names: tuple[str, ...], pairs: Mapping[str, str]
) -> _Sharing | tuple[()]:
    graph = plain.source
    inputs = dict(zip(names, graph.inputs, strict=True))
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    paired = {inputs[x]: outputs[y] for x, y in pairs.items()}
    filled: dict[Tensor, Tensor] = {}
    originals = iter(graph.nodes)

    def fill(node: Node) -> Tensor | None:
        """Only the new rows are written, and whatever lies after them is never seen."""
        original = next(originals)
        if not is_cache_update(node) or paired.get(original.inputs[0]) is not original.output:
            return None
        (cache, new, starts), length = node.inputs, node.output.shape[2]
        require_equal(length, cache.shape[2], "the cache must have room for the new rows")
        rows = starts + views.iota(new.shape[2], 1)
        filled[cache] = indexing.scatter(cache, new, [rows], indexing.along_axis(4, 2))
        is_filled = views.iota(length, 1) < starts + new.shape[2]
        return maps.where(is_filled, views.narrow(filled[cache], 2, 0, length), 0)

    with collecting_checks() as checks, stamping("the shared buffer"):
        new = graph.replay(graph.inputs, fill)
    results = {name: new.get(y, y) for name, y in outputs.items()}
    written = {x: filled.get(inputs[x], results[y]) for x, y in pairs.items()}
    written = {x: y for x, y in written.items() if y.type == inputs[x].type and y.node}
    if not written:
        return ()
    kept = {name: y for name, y in results.items() if name not in map(pairs.get, written)}
    sharing = Graph(
        graph.inputs,
        kept | {pairs[x]: y for x, y in written.items()},
        checks=[*graph.checks, *checks],
        size_sources=[new.get(x, x) for x in graph.size_sources],
        typical=graph.typical,
    )
    overwrites = [names.index(x) for x in written]
    return _Sharing(compile_graph(sharing, model.options, overwrites=overwrites), tuple(kept))
