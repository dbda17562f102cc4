"""float32 products by three pieces: on AMX where there is one, and else as plain vectors."""

import re

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products import amx, proof
from tensorweld.backends.cpu.products.instructions import TDPBF16PS, TDPBUSD
from tensorweld.backends.cpu.target import AVX512
from tests.backends.cpu.test_microkernel import busiest_loop
from tests.backends.cpu.test_other_targets import pretend
from tests.backends.cpu.test_packed_weights import with_feature
from tests.guards import guard_pages


@pytest.fixture(autouse=True)
def unit(monkeypatch):
    if not TDPBF16PS.is_on(llvm.host_target()):
        pretend(monkeypatch, 64, TDPBF16PS.name)


def sides(rows=101, terms=421, columns=139):
    rng = np.random.default_rng(terms)
    return (rng.standard_normal(x, np.float32) for x in ((rows, terms), (terms, columns)))


def distance(found, x, w):
    return np.linalg.norm(found - np.float64(x) @ w)


@pytest.mark.parametrize(
    "kept_as", [np.float32, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)]
)
def test_pieces_are_as_accurate_as_fma_and_extremes_go_to_fma(kept_as):
    x, w = sides()
    w = w.astype(kept_as).astype(np.float32)
    w[7, 70] = 2.0**-130
    extreme = [0, 1, 40, 100]
    x[0], x[1, 420], x[40, 5], x[100] = x[0] * 1e-40, np.inf, np.nan, x[100] * 1e37
    with guard_pages():
        found, alone, by_fma = (
            tw.jit(lambda x: x @ w, **options)(x)
            for options in ({"threads": 3}, {"threads": 1}, {"exact": True})
        )
    np.testing.assert_array_equal(found, alone)
    np.testing.assert_array_equal(found[extreme], by_fma[extreme])
    np.testing.assert_array_equal(found[:, 64:128], by_fma[:, 64:128])
    usual = slice(41, 100)
    assert distance(found[usual], x[usual], w) < distance(by_fma[usual], x[usual], w)


@pytest.mark.slow
def test_variables_at_any_sizes():
    product = tw.jit(lambda x, w: x @ w + 1)
    for shape in [(101, 421, 139), (48, 64, 65), (49, 2, 3), (3, 70, 70), (65, 3000, 17)]:
        x, w = sides(*shape)
        with guard_pages():
            found = product(x, w)
        assert (abs(found - 1 - np.float64(x) @ w) <= 2**-21 * (1 + abs(x) @ abs(w))).all()


@pytest.mark.slow
def test_a_permutation_keeps_every_bit():
    x, _ = sides()
    order = np.random.default_rng(0).permutation(x.shape[1])
    found = tw.jit(np.matmul)(x, np.eye(len(order), dtype=np.float32)[:, order])
    np.testing.assert_array_equal(found, x[:, order])


@pytest.mark.slow
def test_a_unit_that_fails_its_proof_is_not_used(monkeypatch, request):
    def forget():
        for function in (proof.is_sound, amx.matrix_product):
            function.cache_clear()

    forget()
    request.addfinalizer(forget)
    for registers in (amx._Registers, amx._PlainRegisters):
        monkeypatch.setattr(registers, "multiply_add", lambda *_: None)
    x, w = sides(50, 70, 90)
    with pytest.warns(RuntimeWarning, match="tdpbf16ps got a test product wrong"):
        found = tw.jit(lambda x, w: x @ w - 3)(x, w)
    np.testing.assert_allclose(found, np.float64(x) @ w - 3, atol=1e-4)


@pytest.mark.parametrize(
    ("instruction", "pieces", "loads", "products"),
    [(TDPBUSD, (1, 1), 4, 4), (TDPBF16PS, (1, 1), 4, 4), (TDPBF16PS, (3, 3), 14, 24)],
)
def test_the_assembly(instruction, pieces, loads, products):
    target = with_feature(AVX512, "sapphirerapids", instruction.forms[0][1])
    assembly = llvm.assembly(amx.matrix_product(target, instruction, 4, pieces), target)
    loop = busiest_loop(assembly, instruction.name)
    assert (loop.count("tileloadd"), loop.count(instruction.name)) == (loads, products)
    # The assembler names the right side first, and the sums last.
    wanted = [("6", "4", "0"), ("7", "4", "1"), ("6", "5", "2"), ("7", "5", "3")]
    assert re.findall(r"%tmm(\d), %tmm(\d), %tmm(\d)", loop) == wanted * (products // 4)
    assert assembly.count("ldtilecfg") == assembly.count("tilerelease") == 1
