"""Stand-ins for ONNX Runtime's session, and a back end for ONNX's own test suite."""

from importlib import import_module
from typing import Any

from tensorweld.onnx.session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    NodeArg,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "get_device",
]


def __getattr__(name: str) -> Any:
    if name != "backend":  # It loads the onnx package, which a warm start does without.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.backend")


def __dir__() -> list[str]:
    return __all__
