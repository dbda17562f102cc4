"""`InferenceSession`: a compiled model behind ONNX Runtime's interface."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tensorweld.errors import InputError
from tensorweld.frontends.onnx.source import Metadata
from tensorweld.frontends.signature import Spec
from tensorweld.ir.dtype import Array
from tensorweld.model import Model, compile_onnx
from tensorweld.options import Options

_CPU = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only the thread count has an effect. Any other setting is accepted, so that code runs."""

    intra_op_num_threads: int = 0
    """At most this many threads for a call; 0 takes the size of the pool."""
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


class RunOptions:
    """Accepted by `InferenceSession.run`. Its settings have no effect."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is such as "tensor(float)", and an unnamed size is None."""

    name: str
    type: str
    shape: list[int | str | None]


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


class InferenceSession:
    """Takes what `tw.compile` takes as an ONNX model. `model` is the compiled `tw.Model`."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Sequence[Any] | None = None,
        **ignored: Any,
    ) -> None:
        self.set_providers(providers)
        self._options = sess_options or SessionOptions()
        options = Options(threads=self._options.intra_op_num_threads or None)
        self.model: Model = compile_onnx(path_or_bytes, options, lenient=True)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all of them."""
        known = [x.name for x in self.model.outputs]
        if unknown := [name for name in output_names or () if name not in known]:
            raise InputError(f"The model has no output {unknown[0]!r}. Its outputs are {known}.")
        results = self.model.run(input_feed)
        outputs: list[Array] = []
        given = set()
        for name in output_names or known:
            outputs.append(results[name].copy() if name in given else results[name])
            given.add(name)
        return outputs

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model._dispatcher.onnx_program().overridable))

    def get_modelmeta(self) -> Metadata:
        return self.model._dispatcher.onnx_program().model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        """As in ONNX Runtime, a provider that is not available is passed over with a warning."""
        names = [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]
        if others := [name for name in names if name != _CPU]:
            warnings.warn(f"Running on the CPU; not available: {', '.join(others)}.", stacklevel=3)


def _node_arg(spec: Spec) -> NodeArg:
    dtype = "undefined" if spec.dtype is None else spec.dtype.name
    shape = [None if s == f"{spec.name}_dim{n}" else s for n, s in enumerate(spec.shape or ())]
    return NodeArg(spec.name, spec.type or f"tensor({_TYPE_NAMES.get(dtype, dtype)})", shape)
