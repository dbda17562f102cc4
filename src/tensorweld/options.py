"""The options that `compile` and `jit` share, and those from the environment."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tensorweld.errors import InputError
from tensorweld.ops.regions import FusionPolicy
from tensorweld.passes.runner import Pass

PRECISIONS = "float32", "tfloat32", "bfloat16"
"""What `torch.set_float32_matmul_precision` calls highest, high and medium."""


@dataclass(frozen=True)
class Options:
    threads: int | None = None
    """At most this many threads for a call. None takes the size of the pool."""
    device: str = "cpu"
    policy: FusionPolicy = FusionPolicy.FUSABLE
    fuse: bool = True
    """False gives a kernel for each primitive, to measure what fusion buys."""
    passes: Sequence[Pass] = ()
    """The user's own passes. They run before the built-in ones."""
    verbose: bool = False
    exact: bool = False
    """True forgoes the quicker methods that round differently, such as Winograd's."""
    precision: str | None = None
    """Of the operands of float32 products. None is torch's setting where torch is at work."""

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise InputError(f"threads must be a whole number from 1 up, not {self.threads!r}.")
        if self.device not in ("cpu", "cuda"):
            raise InputError(f"device must be 'cpu' or 'cuda', not {self.device!r}.")
        if not isinstance(self.policy, FusionPolicy):
            raise InputError(f"policy must be a tw.FusionPolicy, not {self.policy!r}.")
        if self.precision is not None and self.precision not in PRECISIONS:
            known = ", ".join(map(repr, PRECISIONS))
            raise InputError(f"precision must be one of {known}, not {self.precision!r}.")
        object.__setattr__(self, "passes", tuple(self.passes))


def precision_in_torch() -> str:
    """Its getter raises once a program has mixed the old switches with these."""
    if (torch := sys.modules.get("torch")) is None:
        return "float32"
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":
        return "bfloat16"
    return "tfloat32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"


def setting(name: str, least: int) -> int | None:
    """A whole number from the environment."""
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise InputError(f"{name} must be a whole number from {least} up, not {text!r}.")
    return int(text) if text else None


def report_wanted() -> bool:
    return os.environ.get("TENSORWELD_FUSION_REPORT") == "1"
