"""Maps on each dtype's awkward values have NumPy's results."""

import numpy as np
import pytest

from tensorweld.ir.dtype import FLOATS, INTEGERS, REAL, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.graphs import assert_runs_exactly, assert_same

by_name = {"key": str}


def awkward(dtype):
    if dtype.is_float:
        values = [0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 0.1, 3e-8, 6e-5, 1e-40, 65504, 65520, 3e38]
        with np.errstate(over="ignore"):
            return np.array([*values, np.inf, -np.inf, np.nan]).astype(dtype.numpy)
    values = [
        0,
        1,
        2,
        3,
        7,
        dtype.bits,
        dtype.highest,
        dtype.lowest,
        *[-1, -2, -7] * dtype.is_signed,
    ]
    return np.array(values, object).astype(dtype.numpy)


def on_all_pairs(dtype, ops, unary=()):
    values = awkward(dtype)
    x, y = placeholder("x", dtype, (len(values), 1)), placeholder("y", dtype, (len(values),))
    graph = Graph([x, y], [op(x, y) for op in ops] + [op(y) for op in unary])
    assert_runs_exactly(graph, [values[:, None], values])


COMPARISONS = [maps.equal, maps.not_equal, maps.less, maps.less_equal, maps.maximum, maps.minimum]


@pytest.mark.parametrize("dtype", sorted(FLOATS, **by_name), ids=str)
def test_floats(dtype):
    binary = [maps.add, maps.sub, maps.mul, maps.div, maps.fmod, maps.copysign, *COMPARISONS]
    on_all_pairs(
        dtype,
        binary,
        [maps.neg, maps.abs, maps.sqrt, maps.floor, maps.ceil, maps.trunc, maps.round],
    )


@pytest.mark.parametrize("dtype", sorted(INTEGERS, **by_name), ids=str)
def test_integers_wrap_and_never_trap(dtype):
    binary = [maps.add, maps.sub, maps.mul, maps.quotient, maps.fmod, maps.pow, *COMPARISONS]
    on_all_pairs(
        dtype, [*binary, maps.shift_left, maps.shift_right], [maps.neg, maps.abs, maps.not_]
    )


@pytest.mark.parametrize("dtype", sorted(INTEGERS, **by_name), ids=str)
def test_integer_division_is_exact_by_constants_and_next_to_multiples(dtype):
    rng = np.random.default_rng(0)
    top = rng.integers(dtype.lowest, dtype.highest, 999, dtype.numpy, endpoint=True)
    bottom = rng.permutation(top) >> rng.integers(0, dtype.bits, 999, dtype.numpy) | 1
    near = top - np.fmod(top, bottom) + rng.integers(-1, 2, 999).astype(dtype.numpy)
    near[: len(awkward(dtype))] = awkward(dtype)
    x, y = placeholder("x", dtype, (999,)), placeholder("y", dtype, (999,))
    divisors = [y, *(constant(value) for value in awkward(dtype))]
    results = [op(x, divisor) for op in (maps.quotient, maps.fmod) for divisor in divisors]
    assert_runs_exactly(Graph([x, y], results), [near, bottom])


@pytest.mark.parametrize("dtype", sorted(REAL, key=str), ids=str)
def test_casts_in_one_kernel_keep_their_own_signedness_and_rounding(dtype):
    values = awkward(dtype)
    x = placeholder("x", dtype, values.shape)
    targets = [
        other for other in sorted(REAL, key=str) if not (dtype.is_float and other.is_integer)
    ]
    results = [maps.cast(maps.cast(x, other), DType.FLOAT64) for other in targets]
    assert_runs_exactly(Graph([x], results), [values])


def test_float64_rounds_to_float16_once():
    just_over_a_tie = np.array([1 + 2.0**-11 + 2.0**-40, 2.0**-25 + 2.0**-70, -2049.0000001])
    x = placeholder("x", DType.FLOAT64, (3,))
    executable = compile_graph(Graph([x], [maps.cast(x, DType.FLOAT16)]), Options())
    assert_same(executable.run([just_over_a_tie]), [just_over_a_tie.astype(np.float16)])
