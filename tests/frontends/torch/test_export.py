"""`tw.compile` on an exported program."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import tensorweld as tw


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer = nn.Linear(7, 5)
        self.function = function

    def forward(self, x):
        return self.function(self.layer(x))


def test_dynamic_sizes_names_and_ranges():
    module = Applying(lambda y: {"total": y.sum(1) / y.shape[1], "odd": y[:, 1::2].relu()})
    sizes = {0: Dim("batch", max=8), 1: 2 * Dim("pairs")}
    model = tw.compile(export(module, (torch.randn(3, 4, 7),), dynamic_shapes=[sizes]))
    x = torch.randn(5, 6, 7)
    results = model.run({"x": x.numpy()})
    assert list(results) == ["total", "odd"]
    for name, expected in module(x).items():
        np.testing.assert_allclose(results[name], expected.detach(), atol=1e-5)
    for shape in [(9, 6, 7), (5, 3, 7)]:
        with pytest.raises(tw.InputError):
            model(np.zeros(shape, np.float32))


@pytest.mark.slow
def test_a_saved_program_runs_without_torch(tmp_path):
    module, x = Applying(torch.tanh), torch.ones(3, 7)
    tw.compile(export(module, (x,))).save(tmp_path / "model.tw")
    script = (
        "import sys; sys.modules['torch'] = None; import numpy as np, tensorweld as tw;"
        "print(tw.load(sys.argv[1])(np.ones((3, 7), np.float32)).sum())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.tw"])
    assert float(output) == pytest.approx(module(x).sum().item(), abs=1e-5)


def test_every_missing_operator_is_listed():
    program = export(Applying(lambda y: (y.i0() + 1).polygamma(2)), (torch.randn(3, 7),))
    with pytest.raises(tw.UnsupportedError, match=r"aten.i0, aten.polygamma"):
        tw.compile(program)


def test_a_program_that_changes_its_buffers_is_refused():
    with pytest.raises(tw.UnsupportedError, match=r"running_mean.*eval mode"):
        tw.compile(export(nn.BatchNorm1d(7), (torch.randn(3, 7),)))
