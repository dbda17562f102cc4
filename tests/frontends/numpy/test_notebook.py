"""Everyday code gives the plain function's result and output, whatever compiles of it."""

import numpy as np
import pytest

import tensorweld as tw
from benchmarks.notebook import SNIPPETS, arguments
from tensorweld.frontends.numpy.tracing.tree import flatten


@pytest.mark.filterwarnings("ignore::tensorweld.BreakWarning")
@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet(name, capsys):
    plain, jitted = SNIPPETS[name], tw.jit(SNIPPETS[name])
    for size in (1501, 1501, 2311):
        found, expected = [], []
        structure, printed = flatten(plain(*arguments(plain, size)), expected), capsys.readouterr()
        assert flatten(jitted(*arguments(plain, size)), found) == structure
        assert capsys.readouterr() == printed
        for a, b in zip(found, expected, strict=True):
            assert type(a) is type(b)
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-10, strict=True)
