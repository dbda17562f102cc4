"""The `tensorweld` command."""

import sys

from tensorweld.errors import TensorweldError
from tensorweld.printable import printable_lines


def main() -> None:
    try:
        from tensorweld.cli.commands import app

        app(prog_name="tensorweld")
    except (TensorweldError, OSError, MemoryError) as error:
        sys.exit(printable_lines(f"{type(error).__name__}: {error}"))
