"""SCAFFOLD until the native back end lands: the same interface, on the reference interpreter."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.verifier import verify
from tensorweld.options import Options
from tensorweld.passes.runner import run_passes


class Executable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, arrays: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
        return [np.array(x, order="C") for x in interpret(self.graph, arrays, sizes)]


def compile_graph(graph: Graph, options: Options) -> Executable:
    verify(graph)
    return Executable(run_passes(graph, options.passes, options.verbose))
