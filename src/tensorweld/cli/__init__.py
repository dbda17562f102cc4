"""The `tensorweld` command."""

import sys

from tensorweld.errors import TensorweldError


def main() -> None:
    from tensorweld.cli.commands import app

    try:
        app(prog_name="tensorweld")
    except (TensorweldError, OSError, MemoryError) as error:
        from tensorweld.ir.printer import printable

        lines = f"{type(error).__name__}: {error}".split("\n")
        sys.exit("\n".join(map(printable, lines)))
