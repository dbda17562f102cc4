"""A report as plain text, and the phrases that the page shares with it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tensorweld.ir.printer import printable
from tensorweld.report.headlines import leading_names

if TYPE_CHECKING:
    from tensorweld.report.records import Boundary, FusionReport, KernelReport

_LISTED_ORIGINS = 3


def quantity(value: float, unit: str) -> str:
    """To three figures, with a decimal prefix."""
    for prefix in ("", "k", "M", "G"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} T{unit}"


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def abridged(items: Sequence[str]) -> str:
    hidden = len(items) - _LISTED_ORIGINS
    return ", ".join(items[:_LISTED_ORIGINS]) + (f" and {hidden} more" if hidden > 0 else "")


def places(origins: Sequence[str]) -> str:
    """Abridged, with files under the working directory named from there."""
    here = os.path.join(os.getcwd(), "")
    return abridged([x.removeprefix(here) if ".py:" in x else x for x in origins])


def headline(report: FusionReport) -> str:
    line = (
        f"{counted(report.nodes_before, 'operation')} in {counted(len(report.kernels), 'kernel')}"
    )
    if on_host := sum(kernel.on_host for kernel in report.kernels):
        line += f" ({on_host} run by Python)"
    line += f", {quantity(report.bytes_saved, 'B')} of memory traffic saved"
    return line if report.seconds is None else f"{line}, {duration(report.seconds)} in all"


def remarks(report: FusionReport) -> list[str]:
    sizes = ", ".join(f"{name} = {size}" for name, size in report.sizes.items())
    return [*([f"The figures assume {sizes}."] if sizes else []), *report.notes]


def title(kernel: KernelReport) -> str:
    ops = list(dict.fromkeys(kernel.ops))
    name = ", ".join(leading_names(kernel.patterns)) or abridged(ops) or "copy"
    return f"{name} (run by Python)" if kernel.on_host else name


def lesser_names(kernel: KernelReport) -> str:
    leading = leading_names(kernel.patterns)
    return ", ".join(name for name in kernel.patterns if name not in leading)


def work(kernel: KernelReport) -> str:
    return f"{quantity(kernel.flops, 'FLOP')}, {quantity(kernel.bytes_moved, 'B')} moved"


def speed(kernel: KernelReport) -> str:
    if not kernel.seconds:
        return ""
    rates = f"{kernel.gflops_per_second:.1f} GFLOP/s, {kernel.gigabytes_per_second:.1f} GB/s"
    return f"{duration(kernel.seconds)}, {rates}"


def route(boundary: Boundary) -> str:
    readers = ", ".join(map(str, boundary.consumers)) or "the caller"
    source = "the caller" if boundary.producer is None else f"kernel {boundary.producer}"
    return f"{source} -> {readers}"


def _kernel_lines(kernel: KernelReport) -> list[str]:
    details = {
        "also": lesser_names(kernel),
        "ops": tally(kernel.ops),
        "from": places(kernel.origins),
        "reads": ", ".join(f"{x.name}: {x.type}" for x in kernel.inputs),
        "writes": ", ".join(f"{x.name}: {x.type}" for x in kernel.outputs),
        "work": work(kernel),
        "time": speed(kernel),
    }
    return [title(kernel), *(f"  {key:<7}{value}" for key, value in details.items() if value)]


def format_kernel(kernel: KernelReport) -> str:
    return "\n".join(map(printable, _kernel_lines(kernel)))


def format_report(report: FusionReport) -> str:
    lines = [headline(report), *remarks(report)]
    for position, kernel in enumerate(report.kernels):
        heading, *details = _kernel_lines(kernel)
        lines += ["", f"kernel {position}: {heading}", *details]
    if report.boundaries:
        lines += ["", "boundaries:"]
    for boundary in report.boundaries:
        value = f"{boundary.value.name}: {boundary.value.type}"
        lines.append(f"  {value} ({route(boundary)}): {boundary.reason}")
    return "\n".join(map(printable, lines))
