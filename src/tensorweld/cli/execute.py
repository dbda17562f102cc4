"""`tensorweld exec`: a program that imports onnxruntime, run on tensorweld."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType
from typing import Annotated

import typer

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script is the script's."""


def execute(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
) -> None:
    """Run a Python program with tensorweld in place of ONNX Runtime."""
    from tensorweld.onnx import install

    name, sys.argv = program[0], program
    if not module and not Path(name).exists():
        raise typer.BadParameter(f"There is no file {name!r}.")
    if not sys.flags.safe_path:  # As `python` would have set it.
        sys.path[0] = str(Path.cwd() if module else Path(name).resolve().parent)
    install()
    if module and not find_spec(name.partition(".")[0] or "?"):
        raise typer.BadParameter(f"There is no module {name!r}.")
    try:
        if module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except (Exception, KeyboardInterrupt) as error:
        # They are the program's, and the command line would take some for its own.
        frames = _from_the_program(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _from_the_program(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames
