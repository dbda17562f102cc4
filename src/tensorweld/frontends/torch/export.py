"""An `ExportedProgram` as a graph, which needs nothing of torch to run."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch import recording
from tensorweld.frontends.torch.convert import Converter, does_work, operator_name, origin_of
from tensorweld.frontends.torch.decompositions import export_decompositions
from tensorweld.frontends.torch.devices import require_supported, snapshot
from tensorweld.frontends.torch.sizes import Sizes
from tensorweld.ir.checks import collecting_checks, require_at_most
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor, as_tensor, constant, placeholder
from tensorweld.ir.size import Poly, symbol, symbols_of
from tensorweld.ir.verifier import defined_symbols
from tensorweld.ops.random import fresh_seed


class _Blocked(Exception):
    """An operand comes from an operator that is already listed as unsupported."""


def graph_of(exported: ExportedProgram) -> Graph:
    """Parameters and buffers are copied into constants."""
    program = exported.run_decompositions(export_decompositions())
    signature = program.graph_signature
    kept = (OutputKind.USER_OUTPUT, OutputKind.TOKEN)
    if changed := [s.target for s in signature.output_specs if s.kind not in kept]:
        raise UnsupportedError(
            f"The exported program changes {', '.join(map(str, changed))}, but a compiled model "
            "keeps no state. Export the module in eval mode, or use torch.compile."
        )
    sizes, seed = Sizes(known := set[Any]()), fresh_seed()
    converter = Converter(sizes, _blocked, lambda: seed, has_torch=False)
    inputs = []
    nodes = program.graph.find_nodes(op="placeholder")
    with collecting_checks() as checks:
        for node, spec in zip(nodes, signature.input_specs, strict=True):
            example = node.meta.get("val")
            if spec.kind == InputKind.TOKEN:  # It only orders side effects.
                converter.values[node] = None
            elif spec.kind != InputKind.USER_INPUT:
                converter.values[node] = _weight(program, str(spec.target))
            elif isinstance(example, torch.Tensor):
                known.update(_name_sizes(node.name, example.shape, sizes))
                inputs.append(placeholder(node.name, *sizes.type_of(example)))
                converter.values[node] = inputs[-1]
        _require_ranges(program, sizes)
    _convert_all(program.graph, converter)
    outputs = dict(_named_outputs(program, converter))
    if sizes.scalars or set(sizes.symbols) - set(defined_symbols(inputs)):
        missing = ", ".join(map(str, [*sizes.scalars, *sizes.symbols]))
        raise UnsupportedError(
            f"The exported program computes numbers from its dynamic sizes ({missing}) in a way "
            "that is not supported. Export it with those sizes fixed, or use torch.compile."
        )
    checks, may_fail = [*checks, *converter.checks], converter.may_fail
    return Graph(inputs, outputs, checks=checks, size_sources=may_fail, typical=sizes.typical)


def _blocked(node: fx.Node) -> Any:
    raise _Blocked


def _weight(program: ExportedProgram, name: str) -> Tensor:
    value = program.state_dict[name] if name in program.state_dict else program.constants[name]
    if not isinstance(value, torch.Tensor):
        raise UnsupportedError(f"{name} is a {type(value).__name__}, not a tensor.")
    require_supported(value)
    return constant(snapshot(value), name=name)


def _name_sizes(name: str, shape: Iterable[Any], sizes: Sizes) -> Iterator[Any]:
    """Define torch's symbols from an input's axes, each of which is `a * symbol + b`."""
    for axis, size in enumerate(shape):
        free = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
        for unknown in free - set(sizes.translated):
            offset, multiple = size.node.expr.as_coeff_Add()
            own = str(unknown) if size.node.expr == unknown else f"{name}_{axis}"
            sizes.typical[own] = size.node.hint or 1
            sizes.translated[size.node.expr] = symbol(own)
            sizes.translated[unknown] = (symbol(own) - int(offset)) // int(multiple / unknown)
            whole = sizes.translated[unknown] * int(multiple / unknown) + int(offset)
            require_at_most(symbol(own), whole, f"axis {axis} of {name!r} must be {size}")
            yield unknown


def _require_ranges(program: ExportedProgram, sizes: Sizes) -> None:
    """The program may have taken a branch that is right only within its ranges."""
    for expression, bounds in program.range_constraints.items():
        if (size := sizes.translated.get(expression)) is not None and symbols_of(size):
            subject = "the size must be in the range that the program was exported for"
            # torch reports 2 as the least of every size, but accepts 0 and 1.
            if bounds.lower > 2:
                require_at_most(int(bounds.lower), size, subject)
            if bounds.upper < 2**62:
                require_at_most(size, int(bounds.upper), subject)


def _convert_all(graph: fx.Graph, converter: Converter) -> None:
    missing = []
    for node in filter(does_work, graph.nodes):
        if operator_name(node) == "aten._linalg_check_errors":  # NumPy has raised by then.
            converter.values[node] = [None]
            continue
        try:
            converter.convert(node)
        except _Blocked:
            continue
        except UnsupportedError as error:
            missing.append(recording.TorchStep(operator_name(node), origin_of(node), str(error)))
    if missing:
        raise UnsupportedError(
            f"The exported program cannot be compiled. {'; '.join(recording.describe(missing))}. "
            "torch.compile would leave these operators to torch."
        )


def _named_outputs(program: ExportedProgram, converter: Converter) -> Iterator[tuple[str, Tensor]]:
    """Outputs take their keys or field names if they have them. A None is left out."""
    results = program.graph.output_node().args[0]
    assert isinstance(results, tuple | list)
    results = results[len(program.graph_signature.output_tokens) :]
    numbered = tree_unflatten(range(len(results)), program.call_spec.out_spec)
    leaves: list[Any] = tree_flatten_with_path(numbered)[0]
    for path, position in leaves:
        keys = [astuple(entry)[0] for entry in path]
        named = keys and isinstance(keys[0], str)
        value = fx.map_arg(results[position], converter.value)
        if isinstance(value, Tensor | Poly | int | float):
            name = ".".join(map(str, keys)) if named else f"output_{position}"
            yield name, as_tensor(value, None)
