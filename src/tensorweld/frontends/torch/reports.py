"""The report of a call that runs compiled graphs."""

from collections.abc import Callable
from typing import Any

from tensorweld.errors import InputError
from tensorweld.frontends.torch.recording import SegmentStep, TorchStep, describe, recording
from tensorweld.report import FusionReport, KernelReport
from tensorweld.report.joining import joined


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
    left = describe(step for step in steps if isinstance(step, TorchStep))
    return joined(parts, (f"Left to torch: {line}." for line in left))
