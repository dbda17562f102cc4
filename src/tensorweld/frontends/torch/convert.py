"""Turns the nodes of an ATen graph into primitives, through the rules in `aten/`."""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.torch.aten import is_ignored, rule_for
from tensorweld.frontends.torch.aten.registry import COMPLEX_RULES, LIBRARY_RULES, RULES, Call, Rule
from tensorweld.frontends.torch.devices import require_supported, snapshot
from tensorweld.frontends.torch.refusals import require_accepted
from tensorweld.frontends.torch.sizes import SYMBOLIC, Sizes
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.node import Tensor, TensorType, constant
from tensorweld.ir.provenance import stamping
from tensorweld.ops import maps, views
from tensorweld.ops.bodies import Scope

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_HOME = str(PurePath(torch.__file__).parent / "nn")


class Converter:
    """Builds one graph. `load` gives the values that are computed outside it."""

    def __init__(
        self,
        sizes: Sizes,
        load: Callable[[fx.Node], Any],
        seed: Callable[[], Tensor],
        has_torch: bool = True,
    ) -> None:
        self.has_torch = has_torch
        self.sizes = sizes
        self.load = load
        self.seed = seed
        self.values: dict[fx.Node, Any] = {}
        self.checks: list[Check] = []
        self.may_fail: list[Tensor] = []
        self.streams = itertools.count()

    def value(self, node: fx.Node) -> Any:
        if node not in self.values:
            if node.op == "get_attr":
                self.values[node] = _constant(node)
            elif is_number(node):
                self.values[node] = self.sizes.number(node.meta["val"])
            else:
                self.values[node] = self.load(node)
        return self.values[node]

    def convert(self, node: fx.Node) -> Any:
        """Raises `UnsupportedError`, with a reason that does not name the operator."""
        try:
            with stamping(origin_of(node)), collecting_checks() as checks:
                result = self._apply(node)
        except ModelError as error:
            raise UnsupportedError(f"these operands are not supported ({error})") from error
        self.checks += checks
        self.values[node] = result
        return result

    def _apply(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            source, position = node.args
            assert isinstance(source, fx.Node)
            return self.value(source)[position]
        rule = self._rule_for(node)
        require_accepted(node)
        example: Any = node.meta.get("val")
        several = isinstance(example, list | tuple)
        examples = example if several else [example]
        types = [self.sizes.type_of(x) if isinstance(x, torch.Tensor) else None for x in examples]
        call = Call(node, types, self.sizes, self._randomness, Scope(), self._inline)
        args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), self.value)
        result = rule(call, *args, **kwargs)
        results = [
            None if x is None or wanted is None else self._conform(x, wanted)
            for x, wanted in zip(result if several else [result], types, strict=True)
        ]
        self.may_fail += call.may_fail
        self.checks += call.scope.checks
        return results if several else results[0]

    def _rule_for(self, node: fx.Node) -> Rule:
        if not self.has_torch and (rule := rule_for(node.target, LIBRARY_RULES)):
            return rule
        examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)
        if rule := rule_for(node.target, COMPLEX_RULES if is_complex else RULES):
            return rule
        on_what = " on complex numbers" if rule_for(node.target) else ""
        raise UnsupportedError(f"there is no kernel for it{on_what}")

    def _randomness(self) -> tuple[Tensor, int]:
        return self.seed(), next(self.streams)

    def _inline(self, module: fx.GraphModule, operands: Sequence[Any], scope: Scope) -> list[Any]:
        def no_seed() -> Tensor:
            raise UnsupportedError("random numbers are not supported here")

        inner, graph = Converter(self.sizes, self.load, no_seed, self.has_torch), module.graph
        inner.values.update(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in filter(does_work, graph.nodes):
            try:
                if "as_strided" in str(node.target):
                    raise UnsupportedError("it depends on where tensors lie in memory")
                inner.convert(node)
            except UnsupportedError as error:
                raise UnsupportedError(f"inside it, {operator_name(node)}: {error}") from error
        scope.sources += inner.may_fail
        scope.checks += inner.checks
        results = fx.map_arg(graph.output_node().args[0], inner.value)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _conform(self, x: Tensor, wanted: TensorType) -> Tensor:
        """Round to torch's dtype, and spell the shape as torch does."""
        x = maps.cast(x, wanted.dtype)
        if x.shape == wanted.shape:
            return x
        if list(map(self.sizes.hint, x.shape)) == list(map(self.sizes.hint, wanted.shape)):
            return views.strided_slice(x, [0] * x.rank, [1] * x.rank, wanted.shape)
        return views.reshape(x, wanted.shape)


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_size_query(node: fx.Node) -> bool:
    aten = torch.ops.aten
    queries = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
    return getattr(node.target, "overloadpacket", node.target) in queries


def is_arithmetic(node: fx.Node) -> bool:
    """Whether a node only computes a number from sizes and other numbers."""
    on_numbers = not isinstance(node.target, torch._ops.OperatorBase) and all(
        map(is_number, node.all_input_nodes)
    )
    return is_number(node) and (on_numbers or is_size_query(node))


def does_work(node: fx.Node) -> bool:
    return node.op == "call_function" and not (is_ignored(node.target) or is_arithmetic(node))


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _constant(node: fx.Node) -> Tensor | fx.GraphModule:
    if isinstance(value := attribute(node), fx.GraphModule):
        return value
    require_supported(value)
    return constant(snapshot(value))


def operator_name(node: fx.Node) -> str:
    """Such as `aten.sort`. torch wraps operators with side effects, so look inside for those."""
    wrapped = (x for x in node.args if isinstance(x, torch._ops.OpOverload))
    target = next(wrapped, node.target)
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def origin_of(node: fx.Node) -> str:
    """The operator, and the innermost line of the model that led to it."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_HOME)] or frames
    where = f" at {PurePath(own[-1][0]).name}:{own[-1][1]}" if own else ""
    return operator_name(node) + where
