"""The report as a whole, and its forms: text, JSON and a page."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorweld.printable import printable
from tensorweld.report.page import format_page
from tensorweld.report.records import Boundary, KernelReport, lines_of
from tensorweld.report.text import counted, duration, quantity


@dataclass(frozen=True, repr=False)
class FusionReport:
    kernels: tuple[KernelReport, ...]
    boundaries: tuple[Boundary, ...]
    nodes_before: int
    bytes_saved: int
    """The memory traffic that a kernel for each primitive would add."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The value of each symbolic size that the figures assume."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [self._headline(), *self._remarks()]
        for position, kernel in enumerate(self.kernels):
            heading, *details = lines_of(kernel)
            lines += ["", f"kernel {position}: {heading}", *details]
        if self.boundaries:
            lines += ["", "boundaries:"]
        lines += map(_boundary_line, self.boundaries)
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"<report: {self._headline()}>"

    @property
    def seconds(self) -> float | None:
        """The kernels' total time, in a report that comes from profiling."""
        times = [kernel.seconds for kernel in self.kernels if kernel.seconds is not None]
        return sum(times) if times else None

    def to_json(self) -> str:
        document = {
            "nodes_before": self.nodes_before,
            "bytes_saved": self.bytes_saved,
            "seconds": self.seconds,
            "sizes": dict(self.sizes),
            "notes": self.notes,
            "kernels": [_kernel_document(kernel) for kernel in self.kernels],
            "boundaries": self.boundaries,
        }
        return json.dumps(document, indent=2, default=asdict)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return format_page(self._headline(), self._remarks(), self.kernels, self.boundaries)

    def _headline(self) -> str:
        line = counted(self.nodes_before, "operation")
        line += f" in {counted(len(self.kernels), 'kernel')}"
        if on_host := sum(kernel.on_host for kernel in self.kernels):
            line += f" ({on_host} run by Python)"
        line += f", {quantity(self.bytes_saved, 'B')} of memory traffic saved"
        return line if self.seconds is None else f"{line}, {duration(self.seconds)} in all"

    def _remarks(self) -> list[str]:
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        return [*([f"The figures assume {sizes}."] if sizes else []), *self.notes]


def _kernel_document(kernel: KernelReport) -> dict[str, Any]:
    stored = {name: value for name, value in vars(kernel).items() if name != "_render"}
    return stored | {
        "inside": list(map(_kernel_document, kernel.inside)),
        "gflops_per_second": kernel.gflops_per_second,
        "gigabytes_per_second": kernel.gigabytes_per_second,
    }


def _boundary_line(boundary: Boundary) -> str:
    readers = ", ".join(map(str, boundary.consumers)) or "the caller"
    source = "the caller" if boundary.producer is None else f"kernel {boundary.producer}"
    return (
        f"  {boundary.value.name}: {boundary.value.type} ({source} -> {readers}): {boundary.reason}"
    )
