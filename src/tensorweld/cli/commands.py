"""The commands and their options. Each imports the compiler itself, so that --help is quick."""

import statistics
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tensorweld import __version__
from tensorweld.cli.execute import SETTINGS, execute
from tensorweld.cli.generate import generate
from tensorweld.printable import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX or saved file, or hf://owner/repo/file.onnx.")
]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="The inputs, by name.")]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="NAME=1x128", help="The shape of an input to make up. May be repeated."),
]
Threads = Annotated[int | None, Option(min=1, help="Use at most this many threads.")]
Device = Annotated[str, Option(metavar="cpu|cuda", help="Where the kernels run.")]
Fuse = Annotated[bool, Option(help="--no-fuse gives a kernel for each primitive.")]
Exact = Annotated[bool, Option("--exact", help="Forgo quicker methods that round differently.")]
Precision = Annotated[
    str | None,
    Option(metavar="float32|tfloat32|bfloat16", help="What products round their operands to."),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorweld {__version__}")
        raise typer.Exit


@app.callback()
def _tensorweld(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile an ONNX model into fused native kernels, then run it or look into it."""


@app.command()
def run(
    source: Source,
    inputs: Inputs = None,
    shape: Shapes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.npz", help="Write the outputs here.")
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    fuse: Fuse = True,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Run a model once, and list its outputs."""
    from tensorweld.cli.feeds import write_arrays
    from tensorweld.cli.session import (
        Flags,
        described,
        is_standard_output,
        model_and_inputs,
        sparing_sources,
    )

    with sparing_sources(output, source, inputs):
        flags = Flags(threads, device, fuse, exact, precision)
        model, feeds = model_and_inputs(source, inputs, shape, flags)
    results = model.run(feeds)
    if output:
        write_arrays(output, results)
    if not is_standard_output(output):
        print(*described(results), sep="\n")


app.command()(generate)
app.command("exec", context_settings=SETTINGS)(execute)


@app.command()
def explain(
    source: Source,
    inputs: Inputs = None,
    shape: Shapes = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write the report as a web page.")
    ] = None,
    asm: Annotated[bool, Option("--asm", help="Print each kernel's assembly too.")] = False,
    profile: Annotated[bool, Option("--profile", help="Run it, and time each kernel.")] = False,
    threads: Threads = None,
    device: Device = "cpu",
    fuse: Fuse = True,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Show what fused into which kernel, and the reason at each boundary."""
    from tensorweld.cli.session import Flags, is_standard_output, model_and_inputs, sparing_sources
    from tensorweld.formats.files import writing

    if as_json and asm:
        raise typer.BadParameter("Give --json or --asm, not both.")
    with sparing_sources(html, source, inputs):
        flags = Flags(threads, device, fuse, exact, precision)
        model, feeds = model_and_inputs(source, inputs, shape, flags)
    report = model.profile(feeds) if profile else model.report(feeds)
    if html:
        with writing(html) as page:
            page.write(report.to_html().encode())
    if is_standard_output(html):
        return
    print(report.to_json() if as_json else report)
    if asm:
        first_with: dict[str, int] = {}
        for position, kernel in enumerate(report.kernels):
            if not kernel.on_host:
                first = first_with.setdefault(code := kernel.source("asm"), position)
                print(f"\n# kernel {position}")
                print(code if first == position else f"# the same code as kernel {first}")


@app.command()
def verify(
    source: Source,
    inputs: Inputs = None,
    shape: Shapes = None,
    threads: Threads = None,
    device: Device = "cpu",
    fuse: Fuse = True,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Check the kernels against the reference interpreter."""
    from tensorweld.cli.session import Flags, model_and_inputs

    flags = Flags(threads, device, fuse, exact, precision)
    model, feeds = model_and_inputs(source, inputs, shape, flags)
    outcome = model.verify(feeds)
    print(outcome)
    raise typer.Exit(0 if outcome.ok else 1)


@app.command()
def bench(
    source: Source,
    inputs: Inputs = None,
    shape: Shapes = None,
    seconds: Annotated[float, Option(min=0, help="Keep calling for this long.")] = 2,
    threads: Threads = None,
    device: Device = "cpu",
    fuse: Fuse = True,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Time a model's start-up and its calls."""
    from tensorweld.cli.session import Flags, model_and_inputs
    from tensorweld.report.text import duration

    start = time.perf_counter()
    flags = Flags(threads, device, fuse, exact, precision)
    model, feeds = model_and_inputs(source, inputs, shape, flags)
    model.run(feeds)
    ready = time.perf_counter()
    times: list[float] = []
    while len(times) < 3 or time.perf_counter() < ready + seconds:
        before = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - before)
    median = statistics.median(times)
    flops = sum(kernel.flops for kernel in model.report(feeds).kernels)
    print(f"first result  {duration(ready - start)}, loading and compiling included")
    print(f"median call   {duration(median)}, {flops / median / 1e9:.1f} GFLOP/s")
    print(f"range         {duration(min(times))} to {duration(max(times))} in {len(times)} calls")


@app.command()
def compile(
    source: Source,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.tw", help="By default, the model's name with .tw."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1x128", help="An input's typical shape, as a hint. May be repeated."),
    ] = None,
    device: Device = "cpu",
    fuse: Fuse = True,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Compile a model, and save it with its weights and native code."""
    from tensorweld.cli.feeds import parse_shapes
    from tensorweld.cli.session import Flags, compiled, is_standard_output, sparing_sources

    shapes, output = parse_shapes(shape or ()), output or Path(f"{Path(source).stem}.tw")
    with sparing_sources(output, source):
        model = compiled(source, shapes, Flags(None, device, fuse, exact, precision))
    model.save(output)
    if output.is_file() and not is_standard_output(output):
        print(f"Saved {printable(str(output))}, {output.stat().st_size / 1e6:.1f} MB")


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Remove every entry.")] = False,
) -> None:
    """Show the cache of compiled kernels and plans, or clear it."""
    from tensorweld.cache import store as cache

    if clear:
        cache.trim(0)
    print(f"folder   {cache.folder()}")
    for kind in cache.KINDS:
        sizes = [entry.nbytes for entry in cache.contents(kind)]
        print(f"{kind:8} {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MB")
    print(f"limit    {cache.capacity() >> 20} MB")
