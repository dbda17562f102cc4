"""The parts of a report, and the phrases for them that its text and its page share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tensorweld.errors import InputError
from tensorweld.printable import printable, printable_lines
from tensorweld.report.headlines import leading_names
from tensorweld.report.text import abridged, duration, places, quantity, tally

_FORMS = ("loops", "llvm", "asm", "triton")


@dataclass(frozen=True)
class ValueRef:
    """A value in memory. Equal names link the kernel that writes it to those that read it."""

    name: str
    type: str


@dataclass(frozen=True)
class KernelReport:
    """One step of the plan."""

    patterns: tuple[str, ...]
    origins: tuple[str, ...]
    """The ONNX nodes, or the files and lines, that it computes."""
    ops: tuple[str, ...]
    flops: int
    bytes_moved: int
    on_host: bool
    """Run by Python, not compiled."""
    inputs: tuple[ValueRef, ...]
    outputs: tuple[ValueRef, ...]
    seconds: float | None
    """Its time, in a report that comes from profiling."""
    _render: Callable[[str], str] = field(repr=False, compare=False)
    inside: tuple["KernelReport", ...] = ()
    """The parts of a loop or a branch, with figures for one trip."""
    sequential: str = ""
    """Why a loop makes its trips one after another, if it must."""

    def __str__(self) -> str:
        return "\n".join(map(printable, lines_of(self)))

    @property
    def gflops_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.seconds else None

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.bytes_moved / self.seconds / 1e9 if self.seconds else None

    def source(self, form: str = "loops") -> str:
        """The kernel's code, as "loops", "llvm" or "asm", and for a GPU also as "triton"."""
        if form not in _FORMS:
            raise InputError(f"form must be one of {', '.join(map(repr, _FORMS))}, not {form!r}.")
        return self._render(form)


@dataclass(frozen=True)
class Boundary:
    """A value that goes to memory between kernels, or a fusion that was declined."""

    value: ValueRef
    reason: str
    origins: tuple[str, ...]
    producer: int | None
    """A position in the report's kernels, as are the consumers."""
    consumers: tuple[int, ...]


@dataclass(frozen=True)
class Verification:
    """How a run compared with the reference interpreter. True if it agreed."""

    ok: bool
    max_error: float
    kernel: KernelReport | None
    """The first kernel that differs."""
    message: str

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __str__(self) -> str:
        return printable_lines(self.message)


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


def lines_of(kernel: KernelReport) -> list[str]:
    details = {
        "also": lesser_names(kernel),
        "ops": tally(kernel.ops),
        "from": places(kernel.origins),
        "reads": ", ".join(f"{x.name}: {x.type}" for x in kernel.inputs),
        "writes": ", ".join(f"{x.name}: {x.type}" for x in kernel.outputs),
        "work": work(kernel),
        "time": speed(kernel),
        "order": order_of(kernel),
    }
    lines = [f"  {key:<7}{value}" for key, value in details.items() if value]
    inside = [f"  {'' if n else 'inside':<7}{line}" for n, line in enumerate(outline(kernel))]
    return [title(kernel), *lines, *inside]


def order_of(kernel: KernelReport) -> str:
    if kernel.sequential:
        return f"sequential, because {kernel.sequential}"
    return "independent trips" if kernel.ops == ("loop",) and kernel.inside else ""


def outline(kernel: KernelReport) -> list[str]:
    """A line for each part inside it, indented by its depth."""
    lines = []
    for part in kernel.inside:
        where = f" at {places(part.origins)}" if part.origins else ""
        lines.append(": ".join(filter(None, [title(part) + where, order_of(part)])))
        lines += [f"  {line}" for line in outline(part)]
    return lines
