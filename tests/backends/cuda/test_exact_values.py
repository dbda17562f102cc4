"""Random graphs and awkward numbers give the reference's very values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import tensorweld as tw
from tensorweld import pipeline
from tensorweld.backends.cuda import folds
from tensorweld.fusion.cost import GPU
from tensorweld.ir.dtype import REAL
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import placeholder
from tensorweld.ops import maps
from tests.backends.cpu.test_arithmetic import COMPARISONS, awkward
from tests.backends.cuda.helpers import checked, floats
from tests.graphs import RandomGraph, assert_runs_exactly

# On this machine a small graph meets the choices that the real one makes only for large ones.
TINY = replace(GPU, serial_points=8, row_chunk=4, column_chunk=2, product_chunk=1, widest_tile=8)


def run_random_graph(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(pipeline, "GPU", TINY)
        monkeypatch.setattr(folds, "_SLIGHT_WORK", 0)
    case = RandomGraph(seed, steps=3 + seed % 11)
    assert_runs_exactly(case.graph, case.arrays, device="cuda")


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(place, seed, monkeypatch):
    run_random_graph(seed, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(30, 600))
def test_many_more_random_graphs(seed, monkeypatch):
    run_random_graph(seed, monkeypatch)


@pytest.mark.parametrize("dtype", sorted(REAL, key=str), ids=str)
def test_maps_and_casts_on_all_pairs_of_awkward_values(place, dtype):
    binary, unary = [maps.add, maps.sub, maps.mul, maps.fmod], [maps.neg, maps.abs]
    if dtype.is_float:
        binary += [maps.div, maps.copysign]
        unary += [maps.sqrt, maps.floor, maps.ceil, maps.trunc, maps.round]
    elif dtype.is_integer:
        binary += [maps.quotient, maps.pow, maps.shift_left, maps.shift_right]
        unary += [maps.not_]
    else:
        binary, unary = [maps.and_, maps.or_, maps.xor], [maps.not_]
    values = awkward(dtype)
    x, y = placeholder("x", dtype, (len(values), 1)), placeholder("y", dtype, (len(values),))
    casts = [
        maps.cast(y, other)
        for other in sorted(REAL, key=str)
        if not (dtype.is_float and other.is_integer)
    ]
    results = [op(x, y) for op in binary + COMPARISONS] + [op(y) for op in unary] + casts
    assert_runs_exactly(Graph([x, y], results), [values[:, None], values], device="cuda")


def test_arithmetic_has_numpys_bits(place):
    def function(x, y, z):
        return (x * y + z) / 3 - np.sqrt(np.abs(x)) * 0.1 / y, np.copysign(1, -(x * 0))

    [kernel] = checked(function, *floats(*[(33, 70)] * 3), tolerance=0)
    assert "fma" not in kernel.source("asm")


def test_one_plus_erf_is_close_everywhere(place):
    x = np.float32([*np.linspace(-6, 6, 4001), -np.inf, np.inf, np.nan, -3e38, 1e-30, 40])
    compiled = tw.jit(lambda x: special.erf(x) + 1, device="cuda")
    np.testing.assert_allclose(compiled(x), special.erfc(-np.float64(x)), rtol=0, atol=3e-7)
    assert "quick_exp2" in compiled.report(x).kernels[0].source("triton")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-7), (np.float64, 1e-15)])
def test_functions(place, dtype, tolerance):
    def function(x, y):
        unary = np.exp, np.expm1, np.tanh, np.sin, np.cos, tw.nn.sigmoid, tw.nn.gelu
        positive = np.abs(x)
        return (
            *(f(x) for f in unary),
            np.log(positive),
            np.log1p(positive),
            np.arctan2(x, y),
            positive**y,
        )

    checked(function, *floats((500,), (500,), dtype=dtype), tolerance=tolerance)
