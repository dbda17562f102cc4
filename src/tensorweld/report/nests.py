"""The parts of a nest, as reports within its own."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorweld.fusion.estimates import operations_in
from tensorweld.ir.node import Node
from tensorweld.ir.size import Size
from tensorweld.kernel.nest import (
    Block,
    Branch,
    Loop,
    Nest,
    Statement,
    blocks_of,
    is_scalar,
    total_of,
)
from tensorweld.kernel.stage import Stage
from tensorweld.report.records import KernelReport


def with_nest(whole: KernelReport, nest: Nest, value_of: Callable[[Size], int]) -> KernelReport:
    """Each loop, branch, array operation and run of scalar operations is a part."""
    blank = replace(whole, patterns=(), bytes_moved=0, inputs=(), outputs=(), seconds=None)

    def filled(report: KernelReport, statement: Statement) -> KernelReport:
        inside = tuple(part for block in blocks_of(statement) for part in parts(block))
        hindrance = statement.hindrance if isinstance(statement, Loop) else ""
        return replace(report, inside=inside, sequential=hindrance)

    def parts(block: Block) -> Iterator[KernelReport]:
        shown = (x for x in block if isinstance(x, Loop | Branch | Stage))
        for _, group in itertools.groupby(shown, lambda x: is_scalar(x) or x):
            members = tuple(group)
            nodes = {node: None for x in members for node in _nodes_of(x)}
            origins = tuple({node.origin: None for node in nodes if node.origin})
            ops = tuple(node.op.name for node in nodes)
            flops = value_of(total_of(members, operations_in))
            yield filled(replace(blank, origins=origins, ops=ops, flops=flops), members[0])

    return filled(whole, nest.main)


def _nodes_of(statement: Loop | Branch | Stage) -> tuple[Node, ...]:
    return statement.nodes if isinstance(statement, Stage) else (statement.node,)
