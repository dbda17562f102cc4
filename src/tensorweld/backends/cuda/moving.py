"""Sizes that differ at every call, such as a cache's length or the number of a loop's trip.

As arguments they would have to be changed in each node of a CUDA graph, one call of the driver at a
time. So one small kernel takes them all, and leaves them in memory for the others.
"""

from collections.abc import Iterable

from tensorweld.backends.cuda.launch import Launch, function_of
from tensorweld.backends.cuda.target import Target
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Scatter, extents
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Poly, Size, symbols_of


class MovingSizes:
    def __init__(self, fused: Partition, target: Target) -> None:
        self.steady, self._target = _steady_symbols(fused), target
        self._cells: dict[Size, Tensor] = {}

    def moves(self, size: object) -> bool:
        return isinstance(size, Poly) and not set(self.steady).issuperset(symbols_of(size))

    def from_memory(self, launch: Launch) -> Launch:
        """The same launch, with a cell in place of each size that moves."""
        function, operands, reads = launch.function, list(launch.operands), []
        signature = list(function.signature)
        for n, size in enumerate(launch.operands):
            if isinstance(size, Poly) and self.moves(size):
                name, spelled = signature[n]
                value = f"tl.load({name}_at).to(tl.int{spelled[1:]})"
                reads.append(f"{name} = " + (value if size % 16 != 0 else f"{value} // 16 * 16"))
                signature[n] = f"{name}_at", "*i64"
                operands[n] = self._cells.setdefault(size, Tensor(TensorType(DType.INT64, ())))
        lines, options = [*reads, *function.lines], function[2:]
        return Launch(
            function_of(lines, signature, self._target, *options), tuple(operands), launch.programs
        )

    def writer(self, launches: Iterable[Launch]) -> Launch | None:
        """The launch that fills the cells that these read."""
        read = {x for launch in launches for x in launch.operands}
        cells = [(cell, size) for size, cell in list(self._cells.items()) if cell in read]
        if not cells:
            return None
        names = [(f"cell{n}", f"size{n}") for n in range(len(cells))]
        signature = [x for cell, size in names for x in ((cell, "*i64"), (size, "i64"))]
        lines = [f"tl.store({cell}, {size})" for cell, size in names]
        operands = tuple(x for pair in cells for x in pair)
        return Launch(function_of(lines, signature, self._target, 1, 1), operands, 1)


def _steady_symbols(fused: Partition) -> list[str]:
    """Those of the inputs' shapes, but for any that only say where a write in place begins."""
    starts, shapes = set[str](), set[str]()
    for stage in (x for kernel in fused.kernels for x in kernel.stages):
        if isinstance(body := stage.body, Scatter) and stage.tensor in fused.owners:
            starts.update(symbols_of(*body.target.index))
            shapes.update(symbols_of(*stage.tensor.shape, *extents(body.over)))
    starts -= shapes
    # An attention mask is as long as the cache will be.
    tied = [x.symbols for x in fused.graph.checks if x.equal and not starts.isdisjoint(x.symbols)]
    moving = starts.union(*tied) - shapes
    given = symbols_of(*(size for x in fused.graph.inputs for size in x.shape))
    return [name for name in given if name not in moving]
