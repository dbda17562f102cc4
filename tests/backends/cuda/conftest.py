"""Each test runs twice: on a GPU, and in Triton's interpreter.

There, whatever it launches is also scheduled and compiled for an A100, an H100 and a B200.
"""

import pytest

pytest.importorskip("triton")


CARDS = (80, 108, 163 << 10), (100, 148, 227 << 10)


def fits(card, function, aligned):
    from tensorweld.backends.cuda.compiler import compile_function
    from tensorweld.backends.cuda.device import Gpu

    assert compile_function(function, aligned, card.target.capability).cubin.startswith(b"\x7fELF")
    return Gpu.fits(card, function, aligned)


def also_for_other_cards(launches):
    from tensorweld.backends.cuda.device import Interpreter
    from tensorweld.backends.cuda.target import Ceilings, Target

    def launch_on_each(workshop, steps, bounds, *progress):
        for figures in CARDS:
            card = Interpreter()
            card.target = Target(*figures)
            twin = type(workshop)(card, workshop.fused, workshop.exact, workshop.precision)
            launches(twin, steps, Ceilings(bounds.value_of))
        return launches(workshop, steps, bounds, *progress)

    return launch_on_each


@pytest.fixture(
    params=[
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def place(request, monkeypatch):
    """torch's name for where the kernels' tensors are."""
    from tensorweld.backends.cuda.device import Device, Interpreter
    from tensorweld.backends.cuda.workshop import Workshop

    def poisoned(allocate):
        """Memory that no kernel wrote then shows as NaN or -1, not as an earlier call's result."""

        def allocate_and_fill(*arguments):
            buffer = allocate(*arguments)
            buffer.untyped_storage().fill_(255)
            return buffer

        return allocate_and_fill

    monkeypatch.setattr(Device, "empty", poisoned(Device.empty))
    monkeypatch.setattr(Device, "arena", poisoned(Device.arena))
    if request.param == "gpu":
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Interpreter, "fits", fits)
    monkeypatch.setattr(Workshop, "launches", also_for_other_cards(Workshop.launches))
    return "cpu"
