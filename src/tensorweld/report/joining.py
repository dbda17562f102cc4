"""One report for several plans that run in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorweld.report.fusion_report import FusionReport
from tensorweld.report.records import ValueRef


def joined(parts: Sequence[FusionReport], notes: Iterable[str]) -> FusionReport:
    whole = FusionReport((), (), nodes_before=0, bytes_saved=0)
    for number, part in enumerate(parts):
        whole = _extended(whole, part, f"{number}." if len(parts) > 1 else "")
    return replace(whole, notes=(*whole.notes, *notes))


def _extended(first: FusionReport, second: FusionReport, prefix: str) -> FusionReport:
    """`prefix` keeps the names of the second report's values apart from the first's."""
    start = len(first.kernels)

    def renamed(values: Iterable[ValueRef]) -> tuple[ValueRef, ...]:
        return tuple(ValueRef(prefix + value.name, value.type) for value in values)

    kernels = (
        replace(kernel, inputs=renamed(kernel.inputs), outputs=renamed(kernel.outputs))
        for kernel in second.kernels
    )
    boundaries = (
        replace(
            boundary,
            value=renamed([boundary.value])[0],
            producer=None if boundary.producer is None else start + boundary.producer,
            consumers=tuple(start + consumer for consumer in boundary.consumers),
        )
        for boundary in second.boundaries
    )
    return FusionReport(
        (*first.kernels, *kernels),
        (*first.boundaries, *boundaries),
        first.nodes_before + second.nodes_before,
        first.bytes_saved + second.bytes_saved,
        {**first.sizes, **second.sizes},
        tuple(dict.fromkeys((*first.notes, *second.notes))),
    )
