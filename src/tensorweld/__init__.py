"""tensorweld fuses a tensor program into a few native kernels and runs them."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensorweld import concurrency as _concurrency  # noqa: F401 (It prepares for forks.)
from tensorweld.errors import (
    BreakWarning,
    InputError,
    ModelError,
    TensorweldError,
    UnsupportedError,
)

__version__ = "0.1.0"

# Each name loads its module on first use, because start-up time is mostly imports.
_HOMES = {
    "FusionFragment": "tensorweld.fusion.fragments",
    "FusionPattern": "tensorweld.fusion.patterns",
    "FusionPolicy": "tensorweld.ops.regions",
    "FusionReport": "tensorweld.report",
    "FusionRole": "tensorweld.fusion.fragments",
    "Graph": "tensorweld.ir.graph",
    "Model": "tensorweld.model",
    "Pass": "tensorweld.passes.runner",
    "State": "tensorweld.model.state",
    "can_fuse": "tensorweld.advice",
    "compile": "tensorweld.model",
    "custom_op": "tensorweld.frontends.numpy.custom",
    "fuse": "tensorweld.fusing",
    "fusion_fragments": "tensorweld.fusion.fragments",
    "fusion_role": "tensorweld.fusion.fragments",
    "generate": "tensorweld.generation.tokens",
    "grad": "tensorweld.frontends.numpy.gradients",
    "jit": "tensorweld.frontends.numpy.jit",
    "jvp": "tensorweld.frontends.numpy.gradients",
    "load": "tensorweld.model",
    "register_fusion_fragment": "tensorweld.fusion.fragments",
    "register_pattern": "tensorweld.fusion.patterns",
    "run_passes": "tensorweld.pipeline",
    "unfuse": "tensorweld.ops.regions",
    "value_and_grad": "tensorweld.frontends.numpy.gradients",
    "vjp": "tensorweld.frontends.numpy.gradients",
    "vmap": "tensorweld.frontends.numpy.mapping",
}
_MODULES = ("build", "image", "nn", "onnx")

__all__ = ["BreakWarning", "InputError", "ModelError", "TensorweldError", "UnsupportedError"]
__all__ += list(_HOMES)

if TYPE_CHECKING:
    from tensorweld.advice import can_fuse as can_fuse
    from tensorweld.frontends.numpy.custom import custom_op as custom_op
    from tensorweld.frontends.numpy.gradients import grad as grad
    from tensorweld.frontends.numpy.gradients import jvp as jvp
    from tensorweld.frontends.numpy.gradients import value_and_grad as value_and_grad
    from tensorweld.frontends.numpy.gradients import vjp as vjp
    from tensorweld.frontends.numpy.jit import jit as jit
    from tensorweld.frontends.numpy.mapping import vmap as vmap
    from tensorweld.fusing import fuse as fuse
    from tensorweld.fusion.fragments import FusionFragment as FusionFragment
    from tensorweld.fusion.fragments import FusionRole as FusionRole
    from tensorweld.fusion.fragments import fusion_fragments as fusion_fragments
    from tensorweld.fusion.fragments import fusion_role as fusion_role
    from tensorweld.fusion.fragments import register_fusion_fragment as register_fusion_fragment
    from tensorweld.fusion.patterns import FusionPattern as FusionPattern
    from tensorweld.fusion.patterns import register_pattern as register_pattern
    from tensorweld.generation.tokens import generate as generate
    from tensorweld.ir.graph import Graph as Graph
    from tensorweld.model import Model as Model
    from tensorweld.model import compile as compile
    from tensorweld.model import load as load
    from tensorweld.model.state import State as State
    from tensorweld.ops.regions import FusionPolicy as FusionPolicy
    from tensorweld.ops.regions import unfuse as unfuse
    from tensorweld.passes.runner import Pass as Pass
    from tensorweld.pipeline import run_passes as run_passes
    from tensorweld.report import FusionReport as FusionReport


def _load(module: str) -> Any:
    """Imports make many lasting objects, which the collector would walk over again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if not gc.get_freeze_count():
            # Together, these put every object in the oldest generation without looking at it.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return _load(f"tensorweld.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tensorweld' has no attribute {name!r}")
    value = globals()[name] = getattr(_load(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
