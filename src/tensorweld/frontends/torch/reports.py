"""The report of a call that runs compiled graphs."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tensorweld.errors import InputError
from tensorweld.frontends.torch.recording import SegmentStep, TorchStep, describe, recording
from tensorweld.report import FusionReport, KernelReport, ValueRef


def report(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """Call `function`, and report every compiled graph that runs, backward ones included."""
    steps = _steps_of(function, *args, **kwargs)
    return _joined(steps, lambda step: step.executable.report(step.arrays))


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """As `report`, and then run the kernels again on the same values to time them."""
    steps = _steps_of(function, *args, **kwargs)
    return _joined(steps, lambda step: step.executable.profile(step.arrays))


def _steps_of(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> list[TorchStep | SegmentStep]:
    with recording() as steps:
        function(*args, **kwargs)
    if not steps:
        raise InputError(
            "The call ran nothing that tensorweld compiled. "
            'Pass the result of torch.compile(..., backend="tensorweld"), or code that calls it.'
        )
    return steps


def _left_to_torch(step: TorchStep) -> FusionReport:
    source = f"{step.origin} runs in torch: {step.reason}."
    kernel = KernelReport(
        (), (step.origin,), (step.operator,), 0, 0, True, (), (), None, lambda form: source
    )
    return FusionReport((kernel,), (), nodes_before=1, bytes_saved=0)


def _joined(
    steps: list[TorchStep | SegmentStep], report_of: Callable[[SegmentStep], FusionReport]
) -> FusionReport:
    parts = [_left_to_torch(s) if isinstance(s, TorchStep) else report_of(s) for s in steps]
    whole = FusionReport((), (), nodes_before=0, bytes_saved=0)
    for number, part in enumerate(parts):
        whole = _extended(whole, part, f"{number}." if len(parts) > 1 else "")
    left = describe(step for step in steps if isinstance(step, TorchStep))
    return replace(whole, notes=(*whole.notes, *(f"Left to torch: {line}." for line in left)))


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
