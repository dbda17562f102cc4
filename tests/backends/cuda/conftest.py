"""Each test runs twice: on a GPU, and in Triton's interpreter with its kernels compiled too."""

import pytest

pytest.importorskip("triton")


@pytest.fixture(
    params=[
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def place(request, monkeypatch):
    """torch's name for where the kernels' tensors are."""
    from tensorweld.backends.cuda.compiler import compile_function
    from tensorweld.backends.cuda.device import Device, Interpreter

    def fits_an_h100(self, function, aligned):
        binary = compile_function(function, aligned, 90)
        assert binary.cubin.startswith(b"\x7fELF")
        return binary.shared_bytes <= self.target.shared_bytes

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
    monkeypatch.setattr(Interpreter, "fits", fits_an_h100)
    return "cpu"
