"""Splits an ATen graph into compiled segments and the steps that torch runs between them.

Views belong to neither side. A segment that reads one repeats it on its base, and one that has to
exist as a tensor is made by torch, so a view never costs a copy. A change to an input arrives as a
`copy_` into it, which the segment that computes the new value does in place.
"""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch import recording
from tensorweld.frontends.torch.aten import rule_for
from tensorweld.frontends.torch.border import Entry, Exit
from tensorweld.frontends.torch.convert import (
    Converter,
    does_work,
    is_size_query,
    operator_name,
    origin_of,
)
from tensorweld.frontends.torch.devices import devices_of
from tensorweld.frontends.torch.segment import Segment
from tensorweld.frontends.torch.settings import Settings
from tensorweld.frontends.torch.sizes import SYMBOLIC, Expression, Sizes, python_function
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Tensor, placeholder
from tensorweld.ops import views

aten = torch.ops.aten

_CHANGES = ("aten.copy_", "aten.set_", "inductor.resize_storage_bytes_")
"""All that AOTAutograd leaves of a function's changes to its inputs."""
_WRITES = ("place", "scatter", "reshape", "transpose")


class Draft:
    """A segment that is being built. Later steps add to its exits even after it is closed."""

    def __init__(self, builder: "StepBuilder") -> None:
        self.builder = builder
        self.sizes = Sizes(builder.providers)
        self.seed = placeholder("seed", DType.INT64, ())
        self.converter = Converter(self.sizes, self._load, lambda: self.seed)
        self.entries: dict[fx.Node, Entry] = {}
        self.exits: list[Exit] = []
        self.overwrites: dict[fx.Node, Tensor] = {}
        self.segment = Segment(builder.settings, builder.device)
        self.call: fx.Node | None = None

    def _load(self, node: fx.Node) -> Any:
        if node in self.builder.views:
            return self.converter.convert(node)
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"an operand of {type(example).__name__} is not supported")
        self.entries[node] = Entry.of(node.name, example, self.sizes)
        return self.entries[node].value

    def add_exit(self, node: fx.Node) -> int:
        self.exits.append(Exit.of(self.converter.values[node], node.meta["val"], self.sizes))
        return len(self.exits) - 1

    def overwrite(self, target: fx.Node, source: fx.Node) -> bool:
        """Give an input a new value, if it enters with all its elements and no others."""
        try:
            old, new = self.converter.value(target), self.converter.value(source)
        except UnsupportedError:
            return False
        entry, on_device = self.entries[target], self.builder.device
        if entry.by_span or entry.repeated or not entry.layout.is_dense:
            return False
        example = target.meta["val"]
        if new.type != old.type or example.device != on_device or example.is_conj():
            return False
        self.overwrites[target] = views.transpose(new, entry.layout.order)
        return True

    def finish(self) -> tuple[list[fx.Node], list[Expression]]:
        """Hand the graph to the segment, and say which tensors and numbers it takes."""
        outputs = [*(exit.output for exit in self.exits), *self.overwrites.values()]
        # A scatter that leads to an overwrite runs anyway, and must be free to hand on its memory.
        versions = _versions_of(self.overwrites.values())
        checks = self.converter.checks
        may_fail = [x for x in self.converter.may_fail if x not in versions]
        read = {*outputs, *(x for node in nodes_behind([*outputs, *may_fail]) for x in node.inputs)}
        read |= {self.entries[node].input for node in self.overwrites}
        entries = {node: entry for node, entry in self.entries.items() if entry.input in read}
        # Sizes reach a graph through shapes, so each symbol gets an empty array to carry it.
        carriers = [placeholder(name, DType.UINT8, [name, 0]) for name in self.sizes.symbols]
        inputs = [entry.input for entry in entries.values()]
        inputs += [*carriers, *self.sizes.scalars.values(), *{self.seed} & read]
        typical = self.sizes.typical
        self.segment.define(
            Graph(inputs, outputs, checks=checks, size_sources=may_fail, typical=typical),
            list(entries.values()),
            self.exits,
            signs={name: sign for name, (_, sign) in self.sizes.symbols.items()},
            scalars=[x.dtype for x in self.sizes.scalars.values()],
            frozen=[n for n, node in enumerate(entries) if node in self.builder.frozen],
            overwritten=list(map(list(entries).index, self.overwrites)),
        )
        expressions = [expression for expression, _ in self.sizes.symbols.values()]
        return list(entries), [*expressions, *self.sizes.scalars]


class StepBuilder:
    """Builds the graph of steps. What torch runs keeps its order, and so do its side effects."""

    def __init__(self, graph: fx.Graph, settings: Settings, frozen: Collection[fx.Node]) -> None:
        self.addresses_storage = any("as_strided" in str(node.target) for node in graph.nodes)
        used = (x for node in graph.nodes for x in devices_of(node.meta.get("val")))
        self.device = next((x for x in used if x.type == "cuda"), torch.device("cpu"))
        self.settings = settings
        self.frozen = frozen
        self.steps = fx.Graph()
        self.made: dict[fx.Node, fx.Node] = {}
        self.homes: dict[fx.Node, Draft] = {}
        self.views: set[fx.Node] = set()
        self.providers: dict[Expression, Callable[[], fx.Node]] = {}
        self.left: list[recording.TorchStep] = []
        self.drafts = [Draft(self)]
        self.copies: dict[fx.Node, fx.Node] = {}
        """The latest run of `copy_` nodes, by their targets. They can happen in any order."""

    def add(self, node: fx.Node) -> None:
        if (target := _updated_input(node)) and target not in self.copies:
            self.copies[target] = node
            return
        self._settle_copies()
        if target := changes(node):
            self._before_change_to(target)
            self._run_in_torch(node)
        elif node.op == "output":
            self._raise_any_fault()
            self.steps.output(fx.map_arg(node.args[0], self._returned))
        elif node.op == "placeholder":
            self._run_in_torch(node)
        elif does_work(node):
            self._add_operator(node)

    def _settle_copies(self) -> None:
        draft, left = self.drafts[-1], []
        for target, node in self.copies.items():
            source = node.all_input_nodes[1]
            if self.homes.get(_base_of(source)) is draft and draft.overwrite(target, source):
                self.made[node] = self.made[target]
            else:
                left.append(node)
        if self.copies:
            self._close(draft)
        for node in left:
            self._run_in_torch(node)
        self.copies = {}

    def _before_change_to(self, target: fx.Node) -> None:
        """What was traced earlier runs earlier, and views keep the storage that they had."""
        for view in [x for x in self.views if _base_of(x) is target]:
            self._made(view)
            self.views.remove(view)
        self._close(self.drafts[-1])

    def _add_operator(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            source = node.all_input_nodes[0]
            if source in self.views:
                self.views.add(node)
            elif draft := self.homes.get(source):
                draft.converter.convert(node)
                self.homes[node] = draft
            else:
                self._run_in_torch(node)
            return
        if self.settings.eager_random and _is_random(node):
            self._run_in_torch(node, "eager_random is set", asked=True)
            return
        try:
            if self.addresses_storage and not _is_view(node) and _is_part_of_storage(node):
                raise UnsupportedError("as_strided may read the storage around its result")
            for device in devices_of(node.meta.get("val"))[:1]:
                if self.device.type == "cuda" and device != self.device:
                    raise UnsupportedError(f"it is on {device}, in a graph on {self.device}")
            self.drafts[-1].converter.convert(node)
        except UnsupportedError as error:
            does_no_work = _is_view(node) or not _gives_tensors(node)
            self._run_in_torch(node, None if does_no_work else str(error))
        else:
            if _is_view(node):
                self.views.add(node)
            else:
                self.homes[node] = self.drafts[-1]

    def _run_in_torch(self, node: fx.Node, reason: str | None = None, asked: bool = False) -> None:
        if node.is_impure():
            self._raise_any_fault()
        made = self.made[node] = self.steps.node_copy(node, self._made)
        if reason:
            step = recording.TorchStep(operator_name(node), origin_of(node), reason)
            self.steps.call_function(step.record)
            if not asked:
                self.left.append(step)
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC):
            self.providers.setdefault(example.node.expr, lambda: made)
        elif isinstance(example, torch.Tensor) and example.layout is torch.strided:
            for method, values in (("size", example.shape), ("stride", example.stride())):
                for axis, value in enumerate(values):
                    self._provide(value, method, made, axis)
            self._provide(example.storage_offset(), "storage_offset", made)

    def _raise_any_fault(self) -> None:
        """Run the segment so far if it can fail, although none of its results may be wanted."""
        if self.drafts[-1].converter.may_fail:
            self._close(self.drafts[-1])

    def _provide(self, value: int | torch.SymInt, method: str, *args: Any) -> None:
        if isinstance(value, torch.SymInt):
            self.providers.setdefault(value.node.expr, lambda: self.steps.call_method(method, args))

    def _made(self, node: fx.Node) -> fx.Node:
        """The step that gives a node's value as torch holds it."""
        if node not in self.made:
            if draft := self.homes.get(node):
                call = draft.call or self._close(draft)
                with self.steps.inserting_after(call):
                    step = self.steps.call_function(operator.getitem, (call, draft.add_exit(node)))
            elif is_size_query(node) and isinstance(node.meta["val"], torch.SymInt):
                step = self._number(node.meta["val"].node.expr)
            else:
                step = self.steps.node_copy(node, self._made)
            self.made[node] = step
        return self.made[node]

    def _returned(self, node: fx.Node) -> fx.Node:
        step = self._made(node)
        # Autograd forbids changes to a returned view, and eager mode may not have made one here.
        return self.steps.call_method("detach", (step,)) if node in self.views else step

    def _number(self, expression: Expression) -> fx.Node:
        if expression in self.providers:
            return self.providers[expression]()
        symbols = list(expression.free_symbols)
        operands = tuple(self.providers[symbol]() for symbol in symbols)
        return self.steps.call_function(python_function(expression, symbols), operands)

    def _close(self, draft: Draft) -> fx.Node:
        for node in draft.entries:
            self._made(node)
        draft.call = self.steps.call_function(draft.segment.run)
        self.drafts.append(Draft(self))
        return draft.call

    def finish(self, root: fx.GraphModule) -> fx.GraphModule:
        for draft in self.drafts:
            if draft.call and not (draft.exits or draft.overwrites or draft.converter.may_fail):
                self.steps.erase_node(draft.call)
            elif draft.call:
                tensors, numbers = draft.finish()
                with self.steps.inserting_before(draft.call):
                    draft.call.args = (
                        tuple(self.made[node] for node in tensors),
                        tuple(map(self._number, numbers)),
                    )
        return fx.GraphModule(root, self.steps)


def compile_program(
    module: fx.GraphModule, settings: Settings, frozen: Collection[fx.Node] = ()
) -> Callable[..., Any]:
    """A function that does what `module` does. Its kernels are compiled at the first call."""
    builder = StepBuilder(module.graph, settings, frozen)
    for node in module.graph.nodes:
        builder.add(node)
    recording.warn_about(builder.left)
    return builder.finish(module).forward


def _is_view(node: fx.Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or not node.all_input_nodes:
        return False  # Autograd takes the conjugate view of a Python number.
    return target.is_view or target is aten._unsafe_view.default


def _versions_of(results: Iterable[Tensor]) -> set[Tensor]:
    """The scatters in the chains of writes that give these values."""
    seen, pending = set(), list(results)
    while pending:
        x = pending.pop()
        if x not in seen and x.node and x.node.op.name in _WRITES:
            seen.add(x)
            pending += x.node.inputs if x.node.op.name == "place" else x.node.inputs[:1]
    return {x for x in seen if x.node and x.node.op.name == "scatter"}


def _base_of(node: fx.Node) -> fx.Node:
    while _is_view(node) or node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def changes(node: fx.Node) -> fx.Node | None:
    """The tensor that a node changes in place."""
    is_change = isinstance(node.target, torch._ops.OpOverload) and operator_name(node) in _CHANGES
    return node.all_input_nodes[0] if is_change else None


def _updated_input(node: fx.Node) -> fx.Node | None:
    """The input that a node copies a computed value into."""
    if node.target is not aten.copy_.default or len(node.all_input_nodes) != 2:
        return None
    target, source = node.all_input_nodes
    is_computed = (base := _base_of(source)).op == "call_function" and not changes(base)
    return target if target.op == "placeholder" and is_computed else None


def _is_part_of_storage(node: fx.Node) -> bool:
    """Scatters keep the whole storage of their base, where a kernel gives only the elements."""
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and not statically_known_true(
        example.untyped_storage().nbytes() == example.numel() * example.element_size()
    )


def _is_random(node: fx.Node) -> bool:
    draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return draws and rule_for(node.target) is not None and "attention" not in str(node.target)


def _gives_tensors(node: fx.Node) -> bool:
    example = node.meta.get("val")
    is_aten = getattr(node.target, "namespace", None) in ("aten", "profiler")
    return isinstance(example, torch.Tensor | list | tuple) or not is_aten
