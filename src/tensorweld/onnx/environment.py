"""ONNX Runtime's functions for the whole process. tensorweld has no log and no telemetry."""

from typing import Any

import tensorweld
from tensorweld.ops import random

CPU = "CPUExecutionProvider"


def get_version_string() -> str:
    """The release of ONNX Runtime whose API this follows. stand_in/ gives the same to pip's kin."""
    return "1.32.0"


def get_build_info() -> str:
    return f"tensorweld {tensorweld.__version__}, in place of ONNX Runtime {get_version_string()}"


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def set_seed(seed: int) -> None:
    """Make the draws of random operators repeatable. They are not ONNX Runtime's numbers."""
    random.seed_the_seeds(seed)


def _no_effect(*arguments: Any, **named: Any) -> None:
    """Accepted so that code runs. There is nothing here for it to change."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect
set_global_thread_pool_sizes = _no_effect
