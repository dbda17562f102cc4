"""Panels of codes and of 16-bit floats, on each processor's instructions."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products.instructions import for_codes
from tensorweld.backends.cpu.products.microkernel import register_tiles
from tensorweld.backends.cpu.products.panels import unpacked
from tensorweld.backends.cpu.products.tiles import Format, choose_tile
from tensorweld.backends.cpu.target import AVX2, AVX512, NEON
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, views
from tensorweld.ops.packed import dequantize_blocks, round_to_byte_blocks
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.backends.cpu.test_microkernel import busiest_loop
from tests.backends.cpu.test_other_targets import pretend
from tests.guards import guard_pages


class Weights(NamedTuple):
    """A matrix of terms by columns. `axis` is the one that holds the terms where it is stored."""

    bits: int
    block: int
    terms: int
    columns: int
    signed: bool = False
    zeros: str = "one"
    scales: str = "float32"
    axis: int = 1

    def make(self):
        """The tensor, and its values. Each block of the first column is as extreme as can be."""
        rng, blocks = np.random.default_rng(self.terms), -(-self.terms // self.block)
        low, byte = (-(1 << self.bits - 1), np.int8) if self.signed else (0, np.uint8)
        high = low + (1 << self.bits)
        codes = rng.integers(low, high, (self.terms, self.columns))
        codes[:, 0] = high - 1
        scales = rng.uniform(-2, 2, (blocks, self.columns)).astype(DType(self.scales).numpy)
        zeros = {
            "one": np.full((1, 1), (low + high) // 2, byte),
            "bytes": rng.integers(low, high, scales.shape).astype(byte),
            "floats": rng.uniform(low, high, scales.shape).astype(np.float32),
        }[self.zeros]
        spread = [np.broadcast_to(x, scales.shape).repeat(self.block, 0) for x in (zeros, scales)]
        values = (codes - np.float64(spread[0][: self.terms])) * np.float64(spread[1][: self.terms])
        codes, scales, zeros = (x.T if self.axis else x for x in (codes, scales, zeros))
        fields = np.unpackbits(codes.astype(np.uint8)[..., None], -1, self.bits, "little")
        packed = np.packbits(fields.reshape(len(codes), -1), -1, "little").view(byte)
        operands = (constant(np.ascontiguousarray(x)) for x in (packed, scales, zeros))
        tensor = dequantize_blocks(
            *operands, bits=self.bits, length=codes.shape[1], axis=self.axis, block=self.block
        )
        return views.matrix_transpose(tensor) if self.axis else tensor, values


def assert_multiplies(weights, in_bytes):
    """Also, a row's bits depend neither on the rows beside it nor on the threads."""
    (right, values), x = weights.make(), placeholder("x", "float32", ("n", weights.terms))
    graph = Graph([x], [(round_to_byte_blocks(x, weights.block) if in_bytes else x) @ right])
    # Each block has a peak of 127, so int8 holds these exactly.
    rng = np.random.default_rng(1)
    rows = rng.integers(-127, 128, (71, weights.terms))
    rows[:, :: weights.block], rows[0] = 127, -127
    sizes = 2.0 ** rng.integers(-2, 3, rows.shape)[:, :: weights.block]
    rows = np.float32(rows * sizes.repeat(weights.block, 1)[:, : weights.terms])
    with guard_pages():
        shared, alone = (compile_graph(graph, Options(threads=n)) for n in (3, 1))
        [whole] = shared.run([rows])
        assert (abs(whole - rows @ values) <= 1e-5 * (abs(rows) @ abs(values))).all()
        for count in (1, 2, 3, 4, 5, 11, 33):
            for executable in (shared, alone):
                np.testing.assert_array_equal(executable.run([rows[:count]])[0], whole[:count])
    [kernel] = shared.report().kernels
    assert "unpack_lines" in kernel.source("llvm")


@pytest.mark.parametrize(
    "weights",
    [
        Weights(4, 32, 421, 128, scales="bfloat16"),
        Weights(8, 20, 391, 19, signed=True, zeros="floats", axis=0),
        Weights(2, 16, 395, 13, zeros="bytes", scales="float16"),
        Weights(4, 401, 401, 14, signed=True, axis=0),
        Weights(4, 32, 421, 37, scales="bfloat16"),
    ],
    ids=str,
)
def test_floats_by_codes(weights):
    assert_multiplies(weights, in_bytes=False)


@pytest.mark.parametrize(
    "weights",
    [
        Weights(4, 32, 1568, 139, scales="bfloat16"),
        Weights(8, 256, 512, 13, zeros="bytes"),
        Weights(4, 32, 416, 67, scales="bfloat16"),
        Weights(2, 16, 400, 14, signed=True, zeros="floats", axis=0),
    ],
    ids=str,
)
def test_bytes_by_codes(weights):
    assert_multiplies(weights, in_bytes=True)


@pytest.mark.parametrize(
    ("imitated", "width", "bits"), [("pmaddubsw", 16, 4), ("sdot", 16, 4), ("vpdpbusd", 32, 8)]
)
def test_bytes_by_codes_as_other_processors_multiply_them(monkeypatch, imitated, width, bits):
    pretend(monkeypatch, width, imitated)
    assert_multiplies(Weights(bits, 64, 1600, 3), in_bytes=True)


def with_feature(target, cpu, feature):
    return replace(target, cpu=cpu, features=f"{target.features},+{feature}")


@pytest.mark.parametrize(
    ("target", "bits", "instruction"),
    [
        (AVX2, 4, "vpmaddubsw"),
        (AVX512, 4, "vpmaddubsw"),
        (AVX2, 8, "vpmaddwd"),
        (with_feature(AVX2, "alderlake", "avxvnni"), 4, "vpdpbusd"),
        (with_feature(AVX512, "znver4", "avx512vnni"), 4, "vpdpbusd"),
        (with_feature(AVX512, "sapphirerapids", "avx512vnni"), 8, "vpdpbusd"),
        (with_feature(NEON, NEON.cpu, "dotprod"), 4, "sdot"),
        (with_feature(NEON, NEON.cpu, "dotprod"), 8, "sdot"),
        (with_feature(NEON, NEON.cpu, "i8mm"), 4, "smmla"),
        (with_feature(NEON, NEON.cpu, "i8mm"), 8, "smmla"),
    ],
    ids=lambda x: getattr(x, "cpu", None),
)
def test_sums_of_bytes_stay_in_registers(target, bits, instruction):
    tile = choose_tile(target, DType.FLOAT32, 1000, for_codes(target, bits))
    tile = tile._replace(format=Format(bits=bits, block=32, scales=DType.BFLOAT16, zeros=8))
    for form in (tile, unpacked(tile)):
        assembly = llvm.assembly(register_tiles(target, form, False, tile.vectors), target)
        loop = busiest_loop(assembly, instruction)
        assert loop.count(instruction) == 8 * tile.rows * tile.vectors // tile.instruction.side
        # Adding apart takes temporaries, and a few are put aside while the scales are applied.
        spills = re.findall(r"mm\d+, .*%rsp|str\sq\d+, \[sp", loop)
        assert len(spills) <= (3 if instruction.startswith("vpmadd") else 0)


def test_float16_weights_give_the_bits_of_float32_ones():
    rng, x = np.random.default_rng(2), placeholder("x", "float32", ("n", 391))
    halves = np.float16(rng.standard_normal((391, 43)))
    halves[5, 7], halves[6, 8] = np.inf, 6e-8
    narrow = x @ maps.widen(constant(halves))
    executable = compile_graph(Graph([x], [narrow, x @ constant(np.float32(halves))]), Options())
    for count in (1, 5, 23, 37):
        rows = rng.standard_normal((count, 391), np.float32)
        got, wanted = executable.run([rows])
        np.testing.assert_array_equal(got, wanted)
        np.testing.assert_allclose(got, rows @ np.float64(halves), atol=1e-4)
    assert "unpack_lines" in executable.report().kernels[0].source("llvm")
