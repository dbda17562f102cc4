"""The graph, and the one way to rewrite it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from textwrap import indent
from typing import TypeAlias

from tensorweld.concurrency import cached_property
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.provenance import PROVENANCE, Provenance
from tensorweld.printable import printable

Rule: TypeAlias = Callable[[Node], Tensor | Sequence[Tensor] | None]


class Graph:
    """Named outputs as a function of inputs.

    The graph is whatever its outputs depend on, so dead code never outlives a rewrite.
    `size_sources` are computed even if no output needs them: results of host steps whose shapes
    define symbols that other nodes use, and results of which any element can fail the call.
    `typical` gives the cost model a likely value for each symbol.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor],
        outputs: Mapping[str, Tensor] | Sequence[Tensor],
        *,
        checks: Iterable[Check] = (),
        size_sources: Iterable[Tensor] = (),
        typical: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(outputs, Mapping):
            outputs = {f"output_{position}": x for position, x in enumerate(outputs)}
        self.inputs = tuple(inputs)
        self.output_names = tuple(outputs)
        self.outputs = tuple(outputs.values())
        self.size_sources = tuple(dict.fromkeys(x for x in size_sources if x.node))
        self.typical = dict(typical or {})
        self.nodes = nodes_behind([*self.outputs, *self.size_sources])
        own_checks = (check for node in self.nodes for check in node.checks)
        self.checks = tuple(dict.fromkeys([*checks, *own_checks]))

    def __str__(self) -> str:
        names = {x: printable(x.name) or f"%input{n}" for n, x in enumerate(self.inputs)}

        def name(x: Tensor) -> str:
            if x.scalar is not None:
                return f"{x.scalar:.8g}" if x.dtype.is_float else str(x.scalar)
            return names.get(x) or f"{printable(x.name) or 'constant'}:{x.type}"

        lines = [f"graph({', '.join(f'{names[x]}: {x.type}' for x in self.inputs)}):"]
        lines += [f"  check {check}" for check in self.checks]
        for node in self.nodes:
            for x in node.outputs:
                names[x] = f"%{len(names) - len(self.inputs)}"
            bodies = [value for value in node.attrs.values() if isinstance(value, Graph)]
            attrs = [f"{k}={v!r}" for k, v in node.attrs.items() if not isinstance(v, Graph)]
            results = ", ".join(f"{names[x]}: {x.type}" for x in node.outputs)
            call = f"{node.op.name}({', '.join([*map(name, node.inputs), *attrs])})"
            note = ", ".join(filter(None, [node.origin, node.made_by and f"by {node.made_by}"]))
            lines.append(printable(f"  {results} = {call}" + (f"  # {note}" if note else "")))
            lines += [indent(str(body), "    ") for body in bodies]
        lines.append(f"  return {', '.join(map(name, self.outputs))}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"

    @cached_property
    def readers(self) -> Mapping[Tensor, list[Node]]:
        """The nodes that take each tensor. Being an output is not counted."""
        readers: dict[Tensor, list[Node]] = {x: [] for x in (*self.inputs, *self.outputs)}
        for node in self.nodes:
            for x in dict.fromkeys(node.inputs):
                readers.setdefault(x, []).append(node)
            for x in node.outputs:
                readers.setdefault(x, [])
        return readers

    def with_outputs(self, outputs: Sequence[Tensor]) -> Graph:
        return Graph(
            self.inputs,
            dict(zip(self.output_names, outputs, strict=True)),
            checks=self.checks,
            size_sources=self.size_sources,
            typical=self.typical,
        )

    def tuned_for(self, typical: Mapping[str, int]) -> Graph:
        graph = copy.copy(self)
        graph.typical = self.typical | dict(typical)
        return graph

    def rewrite(self, rule: Rule) -> Graph:
        """A new graph, in which each node is replaced by what `rule` returns, if anything.

        The rule sees nodes in order, with their inputs already rewritten. What it builds keeps
        the origin of the node that it replaces.
        """
        with collecting_checks() as checks:
            new = self.replay(self.inputs, rule)
        return Graph(
            self.inputs,
            {name: new.get(x, x) for name, x in zip(self.output_names, self.outputs, strict=True)},
            checks=(*self.checks, *checks),
            size_sources=[new.get(x, x) for x in self.size_sources],
            typical=self.typical,
        )

    def inline(self, *operands: Tensor) -> list[Tensor]:
        """Apply this graph to tensors of its input types."""
        new = self.replay(operands)
        return [new.get(x, x) for x in self.outputs]

    def replay(self, operands: Sequence[Tensor], rule: Rule | None = None) -> dict[Tensor, Tensor]:
        """Copy every node onto `operands`, and give each tensor's copy. Constants are shared."""
        new = dict(zip(self.inputs, operands, strict=True))
        made_by = PROVENANCE.get().made_by
        for old in self.nodes:
            node = old.with_inputs([new.get(x, x) for x in old.inputs])
            results = None
            if rule:
                token = PROVENANCE.set(Provenance(node.origin, made_by, node.provenance.marks))
                try:
                    results = rule(node)
                finally:
                    PROVENANCE.reset(token)
            if isinstance(results, Tensor):
                results = (results,)
            new.update(zip(old.outputs, node.outputs if results is None else results, strict=True))
        return new


def nodes_behind(tensors: Iterable[Tensor], stop: Collection[Tensor] = ()) -> tuple[Node, ...]:
    """The nodes that the tensors depend on, oldest first, not looking behind `stop`."""
    border = stop if isinstance(stop, Mapping) else set(stop)
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor.node and tensor.node not in found and tensor not in border:
            found.add(tensor.node)
            pending.extend(tensor.node.inputs)
    return tuple(sorted(found, key=lambda node: node.serial))
