"""Eager mode as the oracle."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

no_fallback = pytest.mark.filterwarnings("error::tensorweld.torch.FallbackWarning")

TOLERANCES = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def compiled(function, *, dynamic=False, fullgraph=True, **options):
    return torch.compile(
        function, backend="tensorweld", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def assert_same(actual, expected, tolerance=1e-4, **checks):
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, **checks
    )


def _noise_like(y, generator):
    dtype = torch.complex64 if y.is_complex() else torch.float32
    return torch.randn(y.shape, generator=generator, dtype=dtype).to(y.dtype)


def with_gradients(function, args):
    """The results, and the gradients of a fixed random mix of them."""
    args = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in args]
    results = function(*args)
    outputs = [y for y in tree_leaves(results) if y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    weights = [_noise_like(y, generator) for y in outputs]
    inputs = [x for x in args if x.requires_grad]
    return results, torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def assert_matches_eager(function, *args, backward=False, dynamic=False):
    tolerance = max(TOLERANCES.get(x.dtype, 1e-4) for x in args)
    ours = compiled(function, dynamic=dynamic)
    if backward:
        assert_same(with_gradients(ours, args), with_gradients(function, args), tolerance)
    else:
        assert_same(ours(*args), function(*args), tolerance)


def reversed_axes(x):
    """The same values, with the first axis innermost in memory."""
    order = list(range(x.dim()))[::-1]
    return x.permute(order).contiguous().permute(order)


def with_gaps(x):
    """The same values, as every other element of longer rows."""
    if not x.dim():
        return x
    wide = x.new_zeros((*x.shape[:-1], 2 * x.shape[-1] + 4))
    return wide[..., 1:-3:2].copy_(x)
