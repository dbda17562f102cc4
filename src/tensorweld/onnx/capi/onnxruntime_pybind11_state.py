"""What ONNX Runtime defines in C++. Its exceptions have no other home."""

# ruff: noqa: F401, F403
from tensorweld.onnx.description import NodeArg
from tensorweld.onnx.environment import get_all_providers, get_available_providers, get_device
from tensorweld.onnx.errors import *
from tensorweld.onnx.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tensorweld.onnx.values import OrtDevice, OrtValue
