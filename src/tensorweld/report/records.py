"""The records of a report."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorweld.errors import InputError
from tensorweld.report import page, text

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

    def __str__(self) -> str:
        return text.format_kernel(self)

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
        return text.format_report(self)

    def __repr__(self) -> str:
        return f"<report: {text.headline(self)}>"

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
        return page.format_page(self)


def _kernel_document(kernel: KernelReport) -> dict[str, Any]:
    stored = {name: value for name, value in vars(kernel).items() if name != "_render"}
    return stored | {
        "gflops_per_second": kernel.gflops_per_second,
        "gigabytes_per_second": kernel.gigabytes_per_second,
    }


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
        return self.message
