"""Each product instruction packs and tiles rightly, as plain vectors or as itself.

The operands are small whole numbers, so that every sum is exact whatever its order.
"""

import re

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products import instructions
from tensorweld.backends.cpu.products.microkernel import register_tiles
from tensorweld.backends.cpu.products.tiles import choose_tile
from tensorweld.backends.cpu.target import AVX512, NEON
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, maps, views
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.quantization import centered
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.backends.cpu.test_microkernel import busiest_loop
from tests.backends.cpu.test_other_targets import pretend
from tests.backends.cpu.test_packed_weights import with_feature
from tests.guards import guard_pages

slow = pytest.mark.slow


def units(*quick, others):
    return [*quick, *(pytest.param(name, marks=slow) for name in others)]


BFLOAT16_UNITS = units("this processor's", others=["vdpbf16ps", "bfdot", "tdpbf16ps", "bfmmla"])


@pytest.fixture
def unit(request, monkeypatch):
    """Where this processor has no bfloat16 unit, it imitates one."""
    name = request.param
    if name == "this processor's":
        if instructions.quickest(llvm.host_target(), DType.BFLOAT16):
            return
        name = "vdpbf16ps"
    [row] = [x for x in instructions.TABLE if x.name == name]
    pretend(monkeypatch, row.forms[0][0], name)


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def lowered(inputs, output):
    executable = compile_graph(Graph(inputs, [output]), Options(threads=3, precision="bfloat16"))
    return lambda *arrays: executable.run(arrays)[0]


@pytest.mark.parametrize("unit", ["tdpbf16ps", "bfmmla", *BFLOAT16_UNITS[:-2]], indirect=True)
def test_weights_take_their_left_side_in_bfloat16(unit):
    x, weights = placeholder("x", "float32", ("n", 803)), whole(803, 21)
    with guard_pages():
        run = lowered([x], x @ constant(weights))
        for rows in (1, 2, 7, 45):
            left = whole(rows, 803)
            np.testing.assert_array_equal(run(left * (1 + 2**-10)), left @ weights)


@pytest.mark.parametrize("turned", units("right", others=["left", "neither"]))
@pytest.mark.parametrize("unit", BFLOAT16_UNITS, indirect=True)
def test_two_variables_at_any_sizes(unit, turned):
    """An odd depth leaves half a word, which must not take in the NaN that lies beside it."""
    shapes = {"left": ("m", "k"), "right": ("k", "n")}
    inputs = [placeholder(n, "bfloat16", x[:: -1 if n == turned else 1]) for n, x in shapes.items()]
    left, right = (maps.widen(views.matrix_transpose(x) if x.name == turned else x) for x in inputs)
    with guard_pages():
        executable = compile_graph(Graph(inputs, [left @ right]), Options(threads=3))
        for m, k, n in [(13, 37, 70), (40, 64, 5), (3, 1, 17), (2, 2, 2), (5, 0, 3), (35, 131, 33)]:
            a, b = whole(m, k), whole(k, n)
            a[1:2], b[:, 1:2] = np.nan, np.inf
            given = [x.T if name == turned else x for name, x in zip(shapes, (a, b), strict=True)]
            [found] = executable.run([x.astype(ml_dtypes.bfloat16, "C") for x in given])
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(found, a @ b)


@pytest.mark.parametrize("channels", units(10, others=[9, 64]))
@pytest.mark.parametrize("unit", BFLOAT16_UNITS, indirect=True)
def test_convolutions_with_zeros_between_them(unit, channels):
    x = placeholder("x", "float32", (2, 8, 9, 11))
    first, second = whole(channels, 8, 1, 1), whole(70, channels, 3, 3)
    hidden = maps.maximum(conv.conv(x, constant(first)) - 8, 0)
    graph = Graph([x], [conv.conv(hidden, constant(second), strides=(1, 2), pads=1)])
    with guard_pages():
        found = lowered([x], graph.outputs[0])(whole(*x.shape))
    np.testing.assert_array_equal(found, interpret(graph, [whole(*x.shape)])[0])


@pytest.mark.parametrize("unit", BFLOAT16_UNITS, indirect=True)
def test_causal_attention_at_any_length(unit):
    def attention(q, k, v):
        places = np.arange(q.shape[1])
        scores = np.where(places <= places[:, None], q @ k.swapaxes(1, 2) / 8, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    compiled = tw.jit(attention, precision="bfloat16")
    for length in (131, 64):
        q, k, v = whole(3, 2, length, 24)
        with guard_pages():
            np.testing.assert_allclose(compiled(q, k, v), attention(q, k, v), atol=3 * 2**-8)


@pytest.mark.parametrize(
    "unit", units("usmmla", others=["usdot", "vpdpbusd", "vpdpwssd", "tdpbusd"]), indirect=True
)
def test_bytes(unit):
    rng, x = np.random.default_rng(0), placeholder("x", "uint8", ("n", 203))
    weights = rng.choice(np.int16([-128, 127, 5]), (203, 19))
    graph = Graph([x], [widening_matmul(centered(x, constant(np.uint8(3))), constant(weights))])
    with guard_pages():
        executable = compile_graph(graph, Options(threads=3))
        for rows in (1, 6, 41):
            left = rng.choice(np.uint8([0, 255, 77]), (rows, 203))
            np.testing.assert_array_equal(executable.run([left])[0], (np.int32(left) - 3) @ weights)


@pytest.mark.parametrize(
    ("target", "operands", "name", "count"),
    [
        (with_feature(AVX512, "znver4", "avx512bf16"), DType.BFLOAT16, "vdpbf16ps", 4),
        (with_feature(NEON, "neoverse-v1", "bf16"), DType.BFLOAT16, "bfmmla", 2),
        (with_feature(NEON, "neoverse-v1", "i8mm"), DType.UINT8, "usmmla", 2),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_inner_loop_keeps_its_sums_in_registers(target, operands, name, count):
    instruction = instructions.quickest(target, operands)
    tile = choose_tile(target, instruction.sums, 1000, instruction)
    assembly = llvm.assembly(register_tiles(target, tile, False, tile.vectors), target)
    loop = busiest_loop(assembly, name)
    assert loop.count(name) == count * tile.rows * tile.vectors
    assert not re.search(r"%rsp|\[sp\b", loop)
