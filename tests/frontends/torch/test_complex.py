"""Complex tensors, transforms and factorisations, against eager mode."""

import numpy as np
import pytest
import torch
from torch.export import Dim, export

import tensorweld as tw
from tensorweld.torch import FallbackWarning, report
from tests.frontends.torch.helpers import (
    assert_matches_eager,
    assert_same,
    compiled,
    no_fallback,
    reversed_axes,
    with_gaps,
)


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64)


@no_fallback
def test_rotary_embeddings_are_one_kernel():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns).flatten(-2) + 1

    args, ours = (torch.randn(3, 5, 14), noise(5, 7)), compiled(rotate)
    assert_same(ours(*args), rotate(*args))
    assert len(report(ours, *args).kernels) == 1


@pytest.mark.slow
@no_fallback
def test_values_and_gradients():
    def mixed(z, w, x):
        return (
            [z * w + 2j, z.conj() / (w - 3), (z * x).exp(), z.tanh(), z**2, z.sgn(), z.sqrt()],
            [z.abs() * z.angle(), (z * 1j).real, (z + w).imag, torch.polar(x.abs(), x)],
            [z @ w.mH, z.sum(0), z.var(1), torch.where(x > 0, z, 1 - w), torch.complex(x, -x)],
            [torch.cat([z, x])[1::2], z == w],
        )

    z, w = reversed_axes(noise(3, 5)).conj(), with_gaps(noise(3, 5))
    assert_matches_eager(mixed, z, w, torch.randn(3, 5), backward=True)


@pytest.mark.slow
@no_fallback
def test_a_cotangent_that_is_lazily_conjugated():
    z, weights = noise(5).requires_grad_(), noise(5)
    [found] = torch.autograd.grad(compiled(lambda z: z * (2 + 1j))(z), z, weights.conj())
    assert_same(found, weights.conj() * (2 - 1j))


@pytest.mark.slow
@pytest.mark.parametrize("view", [torch.alias_copy, torch.conj])
def test_a_complex_input_changes_in_place(view):
    def turn(z):
        z[1:] *= 1j
        return z.sum()

    z = noise(5)
    ours, theirs = view(z.clone()), view(z.clone())
    assert_same((compiled(turn)(ours), ours), (turn(theirs), theirs))


@pytest.mark.slow
def test_torch_runs_a_transform_between_fused_kernels():
    def spectrum(x):
        return (torch.fft.rfft(x * 2) * 1j).abs() + 1

    x, ours = torch.randn(3, 10), compiled(spectrum)
    with pytest.warns(FallbackWarning, match="_fft_r2c"):
        assert_same(ours(x), spectrum(x))
    assert [kernel.on_host for kernel in report(ours, x).kernels] == [False, True, False]


class Calling(torch.nn.Module):
    def forward(self, x, a):
        fft, linalg, z = torch.fft, torch.linalg, x * (1 + 2j)
        functions = (fft.fft, fft.ifft, fft.rfft2, fft.irfft, fft.hfft, fft.ihfft, fft.irfftn)
        norms = ("backward", "ortho", "forward")
        return (
            *(function(x, norm=norm) for function in functions for norm in norms),
            *(fft.fft2(z), fft.ifft(z, 9), fft.irfft(z, 7), linalg.inv(a), linalg.det(a)),
            *(linalg.solve(a, x[0]), linalg.solve(a, x.T), linalg.solve(a, x, left=False)),
            *(
                linalg.cholesky(a @ a.T),
                linalg.cholesky(a @ a.T, upper=True),
                *linalg.slogdet(a * 1j),
            ),
        )


@pytest.mark.slow
def test_an_exported_program_calls_numpy():
    x, a = torch.randn(3, 5), torch.randn(5, 5) + 4 * torch.eye(5)
    model = tw.compile(export(Calling(), (x, a), dynamic_shapes=[{0: Dim.AUTO}, None]))
    x = torch.randn(4, 5)
    for found, wanted in zip(model(x.numpy(), a.numpy()), Calling()(x, a), strict=True):
        assert_same(torch.as_tensor(found), wanted)
    with pytest.raises(np.linalg.LinAlgError):
        model(x.numpy(), np.zeros((5, 5), np.float32))
