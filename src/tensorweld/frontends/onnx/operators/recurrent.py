"""RNN, GRU and LSTM. The inputs of all steps are projected in one product before the recurrence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.activations import activation_defaults, named_activation
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import control, views
from tensorweld.ops.maps import cast, where
from tensorweld.ops.math import clip

Activation = Callable[[Tensor], Tensor]
Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]

# A streaming model takes a step or a few at each call, and then needs no loop on the host.
_MOST_UNROLLED_STEPS = 4


@dataclass(frozen=True)
class _Cell:
    """What one direction does at each step, besides projecting its input."""

    node: OnnxNode
    activations: Sequence[Activation]
    weight: Tensor
    """[hidden, gates * hidden]."""
    bias: Tensor
    peepholes: Tensor | None

    def activate(self, which: int, x: Tensor) -> Tensor:
        limit = self.node.attr("clip", None)
        return self.activations[which](x if limit is None else clip(x, -limit, limit))

    def gates(self, x: Tensor) -> list[Tensor]:
        hidden = self.weight.shape[0]
        return views.split(x, [hidden] * self.node.literal(x.shape[-1] // hidden), -1)

    def plain(self, projected: Tensor, state: Tensor) -> list[Tensor]:
        return [self.activate(0, projected + (state @ self.weight + self.bias))]

    def gated(self, projected: Tensor, state: Tensor) -> list[Tensor]:
        to_update, to_reset, to_new = self.gates(projected)
        hidden = self.weight.shape[0]
        if reset_last := self.node.attr("linear_before_reset", 0):
            update, reset, new = self.gates(state @ self.weight + self.bias)
        else:
            weight, bias = (views.narrow(x, -1, 0, 2 * hidden) for x in (self.weight, self.bias))
            update, reset = self.gates(state @ weight + bias)
        update, reset = self.activate(0, to_update + update), self.activate(0, to_reset + reset)
        if reset_last:
            new = reset * new
        else:
            new = (reset * state) @ self.gates(self.weight)[2] + self.gates(self.bias)[2]
        return [(1 - update) * self.activate(1, to_new + new) + update * state]

    def long_short(self, projected: Tensor, state: Tensor, memory: Tensor) -> list[Tensor]:
        write, read, keep, new = self.gates(projected + (state @ self.weight + self.bias))
        peeks = [] if self.peepholes is None else self.gates(self.peepholes)
        if peeks:
            write, keep = write + peeks[0] * memory, keep + peeks[2] * memory
        write = self.activate(0, write)
        keep = 1 - write if self.node.attr("input_forget", 0) else self.activate(0, keep)
        memory = keep * memory + write * self.activate(1, new)
        read = self.activate(0, read + peeks[1] * memory if peeks else read)
        return [read * self.activations[2](memory), memory]


# The step, the default activations, the gates and the states of each kind.
_KINDS: dict[str, tuple[Callable[..., list[Tensor]], tuple[str, ...], int, int]] = {
    "RNN": (_Cell.plain, ("Tanh",), 1, 1),
    "GRU": (_Cell.gated, ("Sigmoid", "Tanh"), 3, 1),
    "LSTM": (_Cell.long_short, ("Sigmoid", "Tanh", "Tanh"), 4, 2),
}


def _activations(node: OnnxNode, defaults: tuple[str, ...]) -> list[Activation]:
    """The lists of alphas and betas have entries only for the activations that take them."""
    given = [iter(node.attr(f"activation_{name}", ())) for name in ("alpha", "beta")]
    names = node.attr("activations", defaults)
    if len(names) < len(defaults):
        raise ModelError(f"it needs {len(defaults)} activations, not {len(names)}")
    return [
        named_activation(name, list(map(next, given, activation_defaults(name)))) for name in names
    ]


def _fold(step: Step, states: list[Tensor], sequences: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    length = sequences[0].shape[0]
    if not isinstance(length, int) or not 0 < length <= _MOST_UNROLLED_STEPS:
        states, [outputs] = control.scan(step, states, sequences)
        return states, outputs
    rows = []
    for time in range(length):
        items = [views.squeeze(views.narrow(x, 0, time, 1), 0) for x in sequences]
        states, [row] = step(states, items)
        rows.append(row)
    return states, views.stack(rows, 0)


def _one_direction(
    node: OnnxNode, x: Tensor, number: int, backwards: bool, activations: Sequence[Activation]
) -> list[Tensor]:
    """The hidden state after each step, [length, batch, hidden], and then the final states."""
    advance, _, gates, state_count = _KINDS[node.op_type]
    (length, batch, _), hidden = x.shape, node.input(2).shape[2]

    def own(position: int, absent: Shape = (), axis: int = 0) -> Tensor:
        """This direction's part of an input, or zeros of the shape `absent`."""
        if not node.has_input(position):
            return views.full(absent, 0, x.dtype)
        part = views.narrow(cast(node.input(position), x.dtype), axis, number, 1)
        return views.squeeze(part, axis)

    def biases() -> list[Tensor]:
        return views.split(own(3, (2 * gates * hidden,)), [gates * hidden] * 2, 0)

    def step(states: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        # Made inside the loop's body, the weights are its constants, and so are packed once.
        peepholes = own(7) if node.has_input(7) else None
        cell = _Cell(node, activations, views.matrix_transpose(own(2)), biases()[1], peepholes)
        new = advance(cell, items[0], *states)
        if len(items) == 1:
            return new, new[:1]
        # Past its own length, a sample keeps its states and gives zeros.
        kept = [where(items[1], after, before) for after, before in zip(new, states, strict=True)]
        return kept, [where(items[1], new[0], 0)]

    sequences = [x @ views.matrix_transpose(own(1)) + biases()[0]]
    if node.has_input(4):
        lengths = views.reshape(cast(node.input(4), DType.INT64), (batch, 1))
        sequences.append(views.iota(length, 2) < lengths)
    initial = [own(5 + n, (batch, hidden), node.attr("layout", 0)) for n in range(state_count)]
    initial = [views.reshape(state, (batch, hidden)) for state in initial]
    final, outputs = _fold(step, initial, [views.flip(y, 0) if backwards else y for y in sequences])
    if node.has_input(4):
        final = [where(lengths > 0, state, 0) for state in final]
    return [views.flip(outputs, 0) if backwards else outputs, *final]


@operator(*_KINDS)
def recurrent(node: OnnxNode) -> list[Tensor]:
    batch_axis = 0 if node.attr("layout", 0) else 1
    x = views.move_axis(node.input(0), batch_axis, 1)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    passes = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    defaults = _KINDS[node.op_type][1]
    activations = _activations(node, defaults * len(passes))
    results = [
        _one_direction(node, x, number, backwards, activations[number * len(defaults) :])
        for number, backwards in enumerate(passes)
    ]
    # Each is [..., directions, batch, hidden], unless the layout puts the batch first.
    joined = [views.stack(parts, -3) for parts in zip(*results, strict=True)]
    return [views.move_axis(y, -2, 0) for y in joined] if batch_axis == 0 else joined
