"""The `torch.compile` back end. AOTAutograd supplies functional forward and backward graphs."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

from tensorweld.errors import InputError
from tensorweld.frontends.torch.decompositions import decompositions, restore_checks
from tensorweld.frontends.torch.program import changes, compile_program
from tensorweld.frontends.torch.settings import Settings
from tensorweld.options import precision_in_torch

_MODES = ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. torch's modes are accepted, and all give the same code."""
    if mode is not None and mode not in _MODES:
        raise InputError(f"tensorweld has no mode {mode!r}. Leave `mode` out.")
    settings = Settings.of(options or {})
    if not (options or {}).get("precision"):
        _guard_precision(settings.options.precision)
    weights = _weight_positions(module, examples) if settings.freeze else set()

    def compile_forward(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        if weights:
            warnings.warn(
                "tensorweld ignores `freeze` while gradients are recorded. "
                "Call the module under torch.no_grad() or torch.inference_mode().",
                stacklevel=1,
            )
        return _compile(graph, _, settings)

    def compile_inference(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        return _compile(
            graph, _, settings, _unchanged_weights(graph, weights) if settings.freeze else ()
        )

    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=partial(_compile, settings=settings),
        inference_compiler=compile_inference,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    restore_checks(module)
    return compiler(module, examples)


def _guard_precision(precision: str | None) -> None:
    """Dynamo's own guard does not tell "medium" from "high"."""

    def add(builder: Any, guard: Any) -> None:
        reason = ["the float32 matmul precision changed"]
        builder.guard_manager.root.add_lambda_guard(
            lambda _: precision_in_torch() == precision, reason, guard.user_stack
        )

    if precision != "float32" and TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(add))


def _compile(
    graph: fx.GraphModule, _: Sequence[Any], settings: Settings, frozen: Collection[fx.Node] = ()
) -> Any:
    with _disable_current_modes():  # Constants are real tensors, and torch is tracing fake ones.
        return make_boxed_func(compile_program(graph, settings, frozen))


def _weight_positions(module: fx.GraphModule, examples: Sequence[Any]) -> set[int]:
    """Which of Dynamo's inputs are parameters or buffers."""
    inputs = module.graph.find_nodes(op="placeholder")
    return {
        position
        for position, (node, example) in enumerate(zip(inputs, examples, strict=True))
        if isinstance(example, torch.nn.Parameter)
        or (isinstance(example, torch.Tensor) and "._buffers[" in _source_name(node))
    }


def _source_name(node: fx.Node) -> str:
    return str(getattr(getattr(node, "_dynamo_source", None), "name", ""))


def _is_weight(description: Any, positions: Collection[int]) -> bool:
    """Where Inductor's `freezing` is set, Dynamo keeps weights in the module, not in its inputs."""
    is_kept = description.is_param() or description.is_buffer()
    return is_kept or getattr(description, "idx", None) in positions


def _unchanged_weights(graph: fx.GraphModule, positions: Collection[int]) -> set[fx.Node]:
    """The inputs that are weights, unless the graph itself updates them."""
    inputs = graph.graph.find_nodes(op="placeholder")
    updated = {
        output.mutated_input
        for output in graph.graph.output_node().meta["desc"]
        if hasattr(output, "mutated_input")
    }
    return {
        node
        for node in inputs
        if _is_weight(node.meta["desc"], positions)
        and node.meta["desc"] not in updated
        and not any(changes(user) is node for user in node.users)
        and all(isinstance(size, int) for size in node.meta["val"].shape)
    }
