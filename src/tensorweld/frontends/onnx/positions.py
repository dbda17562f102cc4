"""How many positions a language model has room for, by its rotary or position tables."""

from collections.abc import Iterator

import numpy as np

from tensorweld.frontends.onnx.source import Nibbles, SourceGraph, SourceNode
from tensorweld.ir.dtype import Array

# These give a constant's values, or at least its sizes, back.
_KEEPING = {"Cast", "DequantizeLinear", "Identity", "Unsqueeze"}
_TABLE_INPUTS = {
    "com.microsoft.GroupQueryAttention": 7,
    "com.microsoft.RotaryEmbedding": 2,
    "RotaryEmbedding": 1,
}


def positions_in_tables(graph: SourceGraph) -> int | None:
    """A table of positions is a constant that is read at places which depend on the inputs, but
    not on the tokens. The longest counts: others hold token types, or serve short prompts only.
    """
    return max(_Search(graph).tables(graph), default=None)


class _Search:
    def __init__(self, graph: SourceGraph) -> None:
        self._constants: dict[str, Array] = {}
        self._from_inputs = {x.name for x in graph.inputs} - graph.initializers.keys()
        self._from_tokens = {"input_ids"}
        self._offsets: dict[str, int] = {}

    def tables(self, graph: SourceGraph) -> Iterator[int]:
        for name, x in graph.initializers.items():
            self._constants[name] = x.codes if isinstance(x, Nibbles) else x
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                yield from self.tables(subgraph)
            if (rows := self._rows_read_by(node)) > 0:
                yield rows
            self._follow(node)

    def _constant(self, node: SourceNode, position: int) -> Array | None:
        return self._constants.get(node.inputs[position]) if position < len(node.inputs) else None

    def _integers(self, node: SourceNode, position: int) -> list[int]:
        x = self._constant(node, position)
        return x.ravel().tolist() if x is not None and x.dtype.kind == "i" and x.size < 9 else []

    def _is_position(self, name: str) -> bool:
        return name in self._from_inputs and name not in self._from_tokens

    def _rows_read_by(self, node: SourceNode) -> int:
        table = self._constant(node, _TABLE_INPUTS.get(node.full_type, 0))
        if table is None or table.ndim < 2:
            return 0
        match node.op_type, node.inputs:
            case "Gather" | "GatherBlockQuantized", [_, index, *_] if self._is_position(index):
                axis = node.attributes.get("axis") or node.attributes.get("gather_axis")
                return 0 if axis and axis.value else len(table) - self._offsets.get(index, 0)
            case "Slice", [_, _, end, *_] if self._is_position(end):
                axes = self._integers(node, 3) if len(node.inputs) > 3 else [0]
                sizes = (table.shape[axis] for axis in axes if -table.ndim <= axis < table.ndim)
                return max(sizes, default=0)
        return table.shape[-2] if node.full_type in _TABLE_INPUTS else 0

    def _follow(self, node: SourceNode) -> None:
        read = {*node.inputs, *(name for graph in node.subgraphs for name in graph.captures)}
        results = [name for name in node.outputs if name]
        if read & self._from_inputs:
            self._from_inputs.update(results)
        if read & self._from_tokens and node.op_type not in ("Shape", "Size"):
            self._from_tokens.update(results)
        for position, name in enumerate(results):
            if node.op_type == "Add" and len(offset := self._integers(node, 1)) == 1:
                self._offsets[name] = offset[0]  # OPT keeps its table's first two rows unused.
            elif (value := self._constant_result(node, position)) is not None:
                self._constants[name] = value

    def _constant_result(self, node: SourceNode, position: int) -> Array | None:
        if node.op_type == "Constant":
            return next((np.asarray(x.value) for x in node.attributes.values()), None)
        if node.op_type == "If":  # Phi-3 chooses between two rotary tables by the length.
            names = (x.name for graph in node.subgraphs for x in graph.outputs[position:][:1])
            choices = (self._constants[name] for name in names if name in self._constants)
            return max(choices, key=np.size, default=None)
        return self._constant(node, 0) if node.op_type in _KEEPING else None
