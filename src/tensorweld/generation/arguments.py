"""Checks on the numbers that `generate` is given."""

from numbers import Integral, Real
from typing import Any

from tensorweld.errors import InputError


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r:.60}.")
    return int(value)


def real_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise InputError(f"{name} must be a number, not {value!r:.60}.")
    return float(value)
