"""What the commands share: a compiled model with its inputs, and the ways to show things."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import tensorweld as tw
from tensorweld.cli import feeds
from tensorweld.errors import InputError
from tensorweld.formats.container import is_container
from tensorweld.formats.fingerprints import listing_sources
from tensorweld.frontends.signature import Shapes
from tensorweld.ir.dtype import Array
from tensorweld.printable import printable

# A compilation shorter than this shows no bar, and does not wait for rich to load.
_QUIET_SECONDS = 0.5


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """A `progress(done, total)` that draws on standard error, if that is a terminal."""
    start, bar = time.monotonic(), None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and sys.stderr.isatty() and time.monotonic() - start > _QUIET_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task("Compiling kernels")
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    with ExitStack() as stack:
        yield update


@contextmanager
def sparing_sources(output: Path | None, *named: str | Path | None) -> Iterator[None]:
    """Refuse an output that is one of these files, or one that a model is read from inside."""

    def refuse(sources: Iterable[str | Path]) -> None:
        for source in sources:
            if output and output.is_file() and os.path.exists(source) and output.samefile(source):
                raise InputError(
                    f"Writing {str(output)!r} would destroy {str(source)!r}, which this command "
                    "reads. Give another name for the output."
                )

    refuse(filter(None, named))
    with listing_sources() as sources:
        yield
    refuse(sources)


def is_standard_output(output: Path | None) -> bool:
    """Then whatever is printed would spoil it."""
    with suppress(OSError, ValueError):
        return bool(output and os.path.samestat(output.stat(), os.fstat(sys.stdout.fileno())))
    return False


class Flags(NamedTuple):
    threads: int | None
    device: Any = "cpu"
    fuse: bool = True
    exact: bool = False
    precision: Any = None


def compiled(source: str, shapes: Shapes, flags: Flags) -> tw.Model:
    with progress_bar() as progress:
        if not is_container(Path(source)):
            return tw.compile(source, shapes=shapes, progress=progress, **flags._asdict())
        if flags != Flags(flags.threads, flags.device):
            raise InputError(
                "A saved model keeps the --precision, --exact and --no-fuse that it had."
            )
        return tw.load(source, progress=progress, threads=flags.threads, device=flags.device)


def model_and_inputs(
    source: str, file: Path | None, shape_texts: Sequence[str] | None, flags: Flags
) -> tuple[tw.Model, dict[str, Array]]:
    if file and shape_texts:
        raise InputError("Give --inputs or --shape, not both: the file's arrays have their shapes.")
    if file:
        arrays = feeds.read_arrays(file)
        return compiled(source, {name: x.shape for name, x in arrays.items()}, flags), arrays
    shapes = feeds.parse_shapes(shape_texts or ())
    model = compiled(source, shapes, flags)
    arrays = feeds.made_up(model.inputs, shapes)
    if arrays:
        print("Made-up inputs:", *described(arrays), sep="\n  ", file=sys.stderr)
    return model, arrays


def described(arrays: Mapping[str, Array]) -> list[str]:
    return [f"{printable(name)}: {x.dtype}{list(x.shape)}" for name, x in arrays.items()]
