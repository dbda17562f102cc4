"""The limits that docs/limits.md states, and the errors for passing them."""

from tensorweld.errors import InputError

MAX_THREADS = 256


def check_call_memory(nbytes: int, available: int) -> None:
    if nbytes > available:
        raise InputError(
            f"This call needs {_gibibytes(nbytes)} for its outputs and intermediate values, over "
            f"the limit of {_gibibytes(available)}, the memory that this process may use. "
            "Pass smaller inputs."
        )


def _gibibytes(nbytes: int) -> str:
    return f"{min(nbytes, 1 << 200) / 2**30:,.1f} GiB"
