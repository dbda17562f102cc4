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
    from tensorweld.backends.cuda.device import Interpreter

    def fits_an_h100(self, function, aligned):
        binary = compile_function(function, aligned, 90)
        assert binary.cubin.startswith(b"\x7fELF")
        return binary.shared_bytes <= self.target.shared_bytes

    if request.param == "gpu":
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return "cuda"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Interpreter, "fits", fits_an_h100)
    return "cpu"
