"""The `tensorweld` command."""

import sys

from tensorweld.errors import TensorweldError
from tensorweld.printable import printable


def main() -> None:
    from tensorweld.cli.commands import app

    try:
        app(prog_name="tensorweld")
    except (TensorweldError, OSError, MemoryError) as error:
        lines = f"{type(error).__name__}: {error}".split("\n")
        sys.exit("\n".join(map(printable, lines)))
