"""Each test compiles afresh, and fails if it leaves an operator to torch without saying so."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    from tensorweld.torch import FallbackWarning

    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
