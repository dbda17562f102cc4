"""The product's inner loop, as instructions, on every family of processors."""

import re

import pytest

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products.instructions import PMADDWD
from tensorweld.backends.cpu.products.microkernel import register_tiles
from tensorweld.backends.cpu.products.tiles import choose_tile
from tensorweld.backends.cpu.target import AVX2, AVX512, NEON
from tensorweld.ir.dtype import DType

TARGETS = {"avx2": (AVX2, "ymm"), "avx512": (AVX512, "zmm"), "neon": (NEON, "v")}


def busiest_loop(assembly, instruction):
    """The lines of the one-block loop that has the most of an instruction."""
    blocks = re.findall(r"^(\.LBB\w+):\n(.*?)(?=^\.LBB|\Z)", assembly, re.M | re.S)
    loops = [body[: body.rindex(label)] for label, body in blocks if re.search(rf"{label}\b", body)]
    return max(loops, key=lambda body: len(re.findall(instruction, body)))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64, DType.BFLOAT16], ids=str)
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("windows", [False, True], ids=["block", "windows"])
def test_the_inner_loop_is_fused_multiply_adds_with_no_spills(name, dtype, windows):
    target, register = TARGETS[name]
    tile = choose_tile(target, dtype, 1000).keeping(dtype)
    fma = rf"(?:vfmadd\w+\s.*%|fmla\s+){register}\d"
    function = register_tiles(target, tile, windows, tile.vectors)
    loop = busiest_loop(llvm.assembly(function, target), fma)

    assert len(re.findall(fma, loop)) == 4 * tile.rows * tile.vectors
    assert tile.rows * tile.vectors > target.vector_registers // 2
    assert not re.search(r"vmulp|vaddp|fmul|fadd", loop)
    # The table of windows can leave too few registers for addresses, but never for sums.
    spills = re.findall(r".*(?:%rsp|\[sp\b).*", loop)
    assert all(windows and re.match(r"\s*movq\s", line) for line in spills)


def test_int16_products_use_the_pairwise_multiply_add():
    tile = choose_tile(AVX2, DType.INT32, 1000, PMADDWD)
    loop = busiest_loop(llvm.assembly(register_tiles(AVX2, tile, False, 2), AVX2), "vpmaddwd")
    assert loop.count("vpmaddwd") == 4 * tile.rows * tile.vectors
    assert "%rsp" not in loop
