"""Resizing and sampling, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensorweld.autodiff import gradients
from tensorweld.ir.dtype import DType
from tensorweld.ops.image import resample, sampling
from tests.ops.composing import evaluate, normal
from tests.ops.spatial import assert_close, ints, run, seeds


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_interpolation_matches_torch(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2, 3, *ints(rng, 3, 23, 2)), np.float32)
    scales = [None, None, (0.6, 1.7), (2.0, 3.0)][seed % 4]
    sizes = [int(n * s) for n, s in zip(x.shape[2:], scales, strict=True)] if scales else None
    sizes = sizes or ints(rng, 1, 29, 2)
    target = {"scale_factor": scales} if scales else {"size": sizes}
    cases = [("nearest", None, False), ("nearest-exact", None, False)]
    cases += [(mode, seed % 3 == 0, aa) for mode in ("linear", "cubic") for aa in (False, True)]
    expected = [
        F.interpolate(
            torch.tensor(x),
            mode=mode if align is None else f"bi{mode}",
            align_corners=align,
            antialias=antialias,
            **target,
        )
        for mode, align, antialias in cases
    ]
    results = run(
        lambda x: [resample.interpolate(x, sizes, m, a, scales, aa) for m, a, aa in cases],
        x,
        symbolic=[0, 2, 3] if seed % 2 else [],
    )
    assert_close(results, expected)


@pytest.mark.parametrize("align", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sampling_on_an_affine_grid_matches_torch(align):
    rng = np.random.default_rng(align)
    x = rng.standard_normal((2, 3, 5, 7), np.float32)
    theta = 2 * rng.standard_normal((2, 2, 3), np.float32)
    grid = F.affine_grid(torch.tensor(theta), (2, 3, 4, 11), align)
    borders = {
        "zeros": "constant",
        "border": "edge",
        "reflection": "reflect" if align else "symmetric",
    }
    modes = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
    cases = [(mode, border) for mode in modes for border in borders]

    def everything(x, theta, grid):
        samples = [sampling.grid_sample(x, grid, modes[m], borders[b], align) for m, b in cases]
        return [sampling.affine_grid(theta, (4, 11), align), *samples]

    expected = [F.grid_sample(torch.tensor(x), grid, *case, align) for case in cases]
    assert_close(run(everything, x, theta, grid.numpy()), [grid, *expected])


@pytest.mark.parametrize("align", [False, True])
def test_the_gradient_by_a_grid_on_whole_pixels_and_borders_is_torchs(align):
    x = normal(1, 2, *[5 if align else 4] * 2)
    grid = np.stack(np.meshgrid(np.arange(-14, 15) / 4, [-1, -0.75, 0.3, 0.75, 1, 1.5]), -1)[None]
    reflection = "reflect" if align else "symmetric"
    for theirs, ours in [("zeros", "constant"), ("border", "edge"), ("reflection", reflection)]:

        def gradient(x, grid, border=ours):
            y = sampling.grid_sample(x, grid, "linear", border, align)
            return gradients([y], [y], [grid])

        points = torch.tensor(grid, requires_grad=True)
        y = F.grid_sample(torch.tensor(x), points, "bilinear", theirs, align)
        y.backward(y)
        np.testing.assert_allclose(evaluate(gradient, x, grid), points.grad, atol=1e-12)


def test_a_saturating_cast_gives_the_nearest_value():
    x = np.array([np.nan, -np.inf, -3e9, -128.6, -0.4, 0.5, 1.5, 254.5, 255.5, 2**31, np.inf], "f")
    dtypes = DType.UINT8, DType.INT8, DType.INT32
    results = run(lambda x: [sampling.saturate(x, dtype) for dtype in dtypes], x)
    assert [result.tolist() for result in results] == [
        [0, 0, 0, 0, 0, 0, 2, 254, 255, 255, 255],
        [0, -128, -128, -128, 0, 0, 2, 127, 127, 127, 127],
        [0, -(2**31), -(2**31), -129, 0, 0, 2, 254, 256, 2**31 - 1, 2**31 - 1],
    ]
