"""Comparing kernels with the reference interpreter."""

import numpy as np

import tensorweld as tw
from tensorweld.ir.interpreter import interpret
from tensorweld.report.comparison import relative_error
from tests.ops.composing import normal


def floats(*shapes, dtype=np.float32):
    return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def checked(function, *arrays, tolerance=2e-5, **options):
    """The kernels of a function, once its results are seen to be the reference's."""
    compiled = tw.jit(function, device="cuda", **options)
    wanted = interpret(compiled.graph(*arrays), arrays)
    for found, expected in zip(leaves(compiled(*arrays)), wanted, strict=True):
        assert found.dtype == expected.dtype
        assert relative_error(np.asarray(found), expected) <= tolerance
    return compiled.report(*arrays).kernels


def launches(kernel):
    return kernel.source("triton").count("def ")
