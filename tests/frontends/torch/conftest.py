"""Each test compiles afresh."""

import pytest


@pytest.fixture(autouse=True)
def fresh_compiler():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
