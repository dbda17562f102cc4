"""`SessionOptions` and `RunOptions`. What would change a result is honoured or refused."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np

from tensorweld.frontends.onnx.overrides import Overrides
from tensorweld.onnx.errors import InvalidArgument, NotSupported
from tensorweld.onnx.values import OrtValue

_ONLY_VALUES = {
    "ep.context_enable": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.enable_dq_matmulnbits_fusion": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}
"""Entries whose other values ask for other numbers, or for another kind of file."""
_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    intra_op_num_threads: int = 0
    """At most this many threads for a call; 0 or less takes the size of the pool."""
    inter_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """The model is written there as it came, since no ONNX file could hold the kernels."""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_order: int = ExecutionOrder.DEFAULT
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _overrides: Overrides = field(default_factory=Overrides, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if value and _ONLY_VALUES.get(key, value) != value:
            raise NotSupported(
                f"tensorweld cannot honour {key} = {value!r}. Leave it at {_ONLY_VALUES[key]!r}."
            )
        self._entries[key] = value
        if key == _FOLDER_ENTRY:
            self._overrides = replace(self._overrides, folder=value)

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._override("sizes", name, _size(name, size))

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._override("denoted_sizes", denotation.lower(), _size(denotation, size))

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._override("initializers", name, np.asarray(value))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"There are {len(names)} names, but {len(values)} values.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidArgument("There must be as many buffers and lengths as names.")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._override("files", name, np.frombuffer(buffer, np.uint8)[:length])

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise NotSupported(f"tensorweld cannot load ONNX Runtime's custom operators from {path!r}.")

    def has_providers(self) -> bool:
        return False

    def _override(self, kind: str, key: str, value: object) -> None:
        """They are replaced whole, so that a session keeps those that it was made with."""
        changed = {**getattr(self._overrides, kind), key: value}
        self._overrides = replace(self._overrides, **{kind: changed})  # type: ignore[arg-type]


@dataclass(eq=False)
class RunOptions:
    terminate: bool = False
    """While it is set, calls with these options fail."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise NotSupported("tensorweld has no LoRA adapters. Feed their weights as inputs.")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"The options have no entry {key!r}.")
    return entries[key]


def _size(name: str, size: int) -> int:
    if operator.index(size) < 0:
        raise InvalidArgument(f"The size {name!r} cannot be {size}.")
    return operator.index(size)
