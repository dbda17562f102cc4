"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from tensorweld.errors import InputError
from tensorweld.options import Options, precision_in_torch

_SWITCHES = ("freeze", "eager_random")


@dataclass(frozen=True)
class Settings:
    options: Options
    freeze: bool = False
    """Parameters and buffers will not change, so inference may fold and pack them once."""
    eager_random: bool = False
    """torch draws the random numbers, which are then those of eager mode."""

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Settings":
        # A graph runs where its tensors are, so the device is not a choice.
        shared = [field.name for field in fields(Options) if field.name != "device"]
        for name, value in given.items():
            if name not in (*_SWITCHES, *shared):
                known = ", ".join([*_SWITCHES, *shared])
                raise InputError(f"tensorweld has no option {name!r}. Its options are {known}.")
            if name in _SWITCHES and not isinstance(value, bool):
                raise InputError(f"The option {name!r} must be True or False, not {value!r}.")
        chosen = {name: given[name] for name in shared if name in given}
        # Dynamo compiles again when torch's thread count changes.
        chosen["threads"] = given.get("threads", torch.get_num_threads())
        chosen["precision"] = given.get("precision") or precision_in_torch()
        return Settings(Options(**chosen), *(given.get(name, False) for name in _SWITCHES))
