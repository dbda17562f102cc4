"""Likely values of sizes, for choices that affect only speed."""

from collections.abc import Mapping

from tensorweld.ir.graph import Graph
from tensorweld.ir.size import Atom, Size, Symbol, as_atom, fold

_BATCH, _OTHER = 4, 128


class Typical:
    """Evaluates sizes at the graph's typical values. Loop variables count as 0 unless given."""

    def __init__(self, graph: Graph) -> None:
        leading = (as_atom(x.shape[0]) for x in graph.inputs if x.rank > 1)
        self.symbols = {atom.name: _BATCH for atom in leading if isinstance(atom, Symbol)}
        self.symbols.update({name: max(size, 1) for name, size in graph.typical.items()})
        self._known: dict[Size, int] = {}

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = self.at(size, {})
        return self._known[size]

    def of_symbol(self, name: str) -> int:
        return self.symbols.get(name, _OTHER)

    def at(self, size: Size, point: Mapping[Atom, int]) -> int:
        def value_of(atom: Atom) -> Size:
            if isinstance(atom, Symbol):
                return self.of_symbol(atom.name)
            if atom.operands:
                return atom.rebuild(*(self.at(operand, point) for operand in atom.operands))
            return point.get(atom, 0)

        value = size if isinstance(size, int) else fold(size, value_of)
        assert isinstance(value, int)
        return value
