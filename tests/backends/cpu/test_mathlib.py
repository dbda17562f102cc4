"""The vector math against wider arithmetic: float64 for float32, and mpmath for float64."""

import ctypes
import itertools
from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special

from tensorweld.backends.cpu.elements.mathlib import FUNCTIONS
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.llvm import Library, assembly, host_target
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type
from tensorweld.backends.cpu.runtime.objects import compile_objects
from tensorweld.backends.cpu.target import AVX2, AVX512, NEON
from tensorweld.ir.dtype import DType

# The bound in units in the last place that docs/numerics.md states, and the two oracles.
CASES = {
    "exp": (2.5, np.exp, mpmath.exp),
    "expm1": (2.5, np.expm1, mpmath.expm1),
    "log": (1.5, np.log, mpmath.log),
    "log1p": (1.5, np.log1p, mpmath.log1p),
    "tanh": (3, np.tanh, mpmath.tanh),
    "sigmoid": (3.5, lambda x: np.exp(-np.logaddexp(0, -x)), mpmath.sigmoid),
    "erf": (4, scipy.special.erf, mpmath.erf),
    "sin": (2.5, np.sin, mpmath.sin),
    "cos": (2.5, np.cos, mpmath.cos),
    "atan2": (2.5, np.arctan2, mpmath.atan2),
    "pow": (1.5, np.power, mpmath.power),
}
BINARY = ("atan2", "pow")


def loop_over(name, dtype, lanes, target):
    code = Code(target, (INT64, POINTER, POINTER, POINTER))
    count, out, *sources = code.parameters
    with code.loop(0, count, lanes) as i:
        operands = [code.load(code.offset(x, i, dtype), Type(dtype, lanes)) for x in sources]
        code.store(code.offset(out, i, dtype), FUNCTIONS[name](*operands[: 1 + (name in BINARY)]))
    return code.finish(name)


@cache
def compiled(name, dtype, lanes):
    function = loop_over(name, dtype, lanes, host_target())
    library = Library(compile_objects([function]))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)
    return signature(library.address(function.name)), library


def apply(name, *operands, lanes=8):
    count = operands[0].size
    padded = [np.pad(x, (0, -count % lanes)) for x in operands]
    out = np.empty_like(padded[0])
    function, _ = compiled(name, DType.of(out.dtype), lanes)
    function(out.size, *(x.ctypes.data for x in (out, padded[0], padded[-1])))
    return out[:count]


def samples(name, dtype, count):
    """Any bits at all, everyday values, and the places where each function is hardest."""
    rng, info = np.random.default_rng(7), np.finfo(dtype)
    anything = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    anything = anything[np.isfinite(anything)]
    edge = float(np.log(info.max))
    denormals = info.smallest_normal * rng.uniform(-2, 2, count // 4)
    ranges = [rng.uniform(-width, width, count) for width in (1, 7, 1.2 * edge)]
    near_one = 1 + rng.normal(size=count) * 10 ** rng.uniform(-7, -0.5, count)
    turns = np.pi / 2 * np.floor(2 ** rng.uniform(0, info.nmant - 1, count))
    x = np.concatenate([anything, denormals, *ranges, near_one, turns]).astype(dtype)
    if name == "pow":
        x = np.abs(x[(x != 0) & (x != 1)])
        return x, (rng.uniform(-1.2, 1.05, x.size) * edge / np.log(x, dtype=float)).astype(dtype)
    return (x, rng.permutation(x)) if name in BINARY else (x,)


def errors_in_ulps(name, operands):
    _, in_numpy, in_mpmath = CASES[name]
    found, info = apply(name, *operands), np.finfo(operands[0].dtype)
    with np.errstate(all="ignore"):
        wanted = in_numpy(*(x.astype(np.float64) for x in operands))
        rounded = wanted.astype(info.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        unit = np.maximum(
            np.ldexp(float(info.eps), np.frexp(wanted)[1] - 1), info.smallest_subnormal
        )
        unit[wanted == 0] = info.smallest_subnormal
        errors = np.where(finite, np.abs(found - wanted) / unit, 0)
    if info.bits == 64:
        with mpmath.workprec(90):
            for n in np.flatnonzero(finite & (wanted != 0) & (np.abs(wanted) != 1)):
                exact = in_mpmath(*(mpmath.mpf(x[n]) for x in operands))
                errors[n] = abs(exact - found[n]) / unit[n]
    return errors


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 60_000), (np.float64, 400)])
def test_errors_are_within_the_stated_bounds(name, dtype, count):
    assert errors_in_ulps(name, samples(name, dtype, count)).max() <= CASES[name][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(CASES) - set(BINARY)))
def test_errors_over_an_even_spread_of_all_float32(name):
    x = np.arange(0, 2**32, 509).astype(np.uint32).view(np.float32)
    assert errors_in_ulps(name, [x]).max() <= CASES[name][0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_match_numpy(name, dtype):
    info = np.finfo(dtype)
    positive = [0, info.smallest_subnormal, 0.5, 1, 2, 3, 1e9, info.max, np.inf, np.nan]
    values = np.array([*positive, *np.negative(positive)], dtype)
    operands = np.array(list(itertools.product(values, repeat=1 + (name in BINARY)))).T
    with np.errstate(all="ignore"):
        wanted = CASES[name][1](*operands.astype(np.float64)).astype(dtype)
    found = apply(name, *operands)
    np.testing.assert_allclose(found, wanted, rtol=4 * info.eps, atol=3 * info.smallest_subnormal)
    exact = np.isin(np.abs(wanted), [0, 1])
    assert found[exact].tobytes() == wanted[exact].tobytes()


@pytest.mark.parametrize("name", CASES)
def test_a_scalar_gets_the_same_bits_as_a_lane(name):
    operands = samples(name, np.float32, 500)
    np.testing.assert_array_equal(apply(name, *operands, lanes=1), apply(name, *operands))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_that_a_float_can_hold_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    pairs = [(a, b) for a in range(-300, 300) for b in range(53) if abs(a) ** b <= limit]
    found = apply("pow", *np.array(pairs, dtype).T)
    assert found.tolist() == [a**b for a, b in pairs]


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(name):
    assert np.abs(apply(name, np.linspace(-25, 25, 2_000_001, dtype=np.float32))).max() == 1


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=lambda target: target.cpu)
def test_activations_are_inline_vector_code(target):
    for name in ("exp", "tanh", "sigmoid", "erf"):
        text = assembly(loop_over(name, DType.FLOAT32, target.lanes(DType.FLOAT32), target), target)
        opcodes = [line.split()[0] for line in text.splitlines() if line.strip()]
        assert not {"bl", "callq"} & set(opcodes)
        assert any(opcode.startswith(("vfmadd", "fmla")) for opcode in opcodes)
