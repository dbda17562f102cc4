"""Products, long sums and transposes, at sizes that cross tiles, blocks and threads."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import reductions, views
from tensorweld.ops.conv import conv
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.graphs import assert_runs_exactly
from tests.guards import guard_pages

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(found, wanted, tolerance=2e-6):
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize("spelling", [lambda a, b: a @ b, lambda a, b: a.T.copy().T @ b.T.copy().T])
@pytest.mark.parametrize(
    "rows, depth, columns",
    [(1, 801, 131), (2, 801, 91), (7, 1, 70), (205, 771, 83), (13, 9001, 21), (401, 35, 601)],
)
def test_a_product_matches_float64(rows, depth, columns, spelling):
    a, b = normal(rows, depth), normal(depth, columns)
    wanted = a.astype(np.float64) @ b
    assert_close(tw.jit(spelling)(a, b), wanted)
    assert_close(tw.jit(spelling)(np.asfortranarray(a), np.asfortranarray(b)), wanted)


@pytest.mark.parametrize("rows, depth, columns", [(1, 1601, 96), (2, 37, 101), (131, 779, 80)])
def test_a_product_with_no_epilogue_stays_inside_its_result(rows, depth, columns):
    a, b = normal(rows, depth), normal(depth, columns)
    x = placeholder("x", np.float32, ("n", depth))
    product = x @ constant(b)
    with guard_pages():
        [whole] = compile_graph(Graph([x], [product]), Options()).run([a])
        [peaks] = compile_graph(Graph([x], [reductions.max(product, 1)]), Options()).run([a])
    assert_close(whole, a.astype(np.float64) @ b)
    np.testing.assert_array_equal(peaks, whole.max(1))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize(
    "channels, outputs, groups, side, stride, pad",
    [(1, 6, 1, 5, 1, 0), (3, 21, 1, 7, 2, 3), (18, 21, 3, 3, 1, 1), (98, 70, 1, 3, 2, 2)],
)
def test_windows_are_read_in_place_except_at_the_padding(
    channels, outputs, groups, side, stride, pad, dtype
):
    def small(*shape):
        return rng.integers(-3, 4, shape).astype(dtype)

    x = placeholder("x", dtype, ("n", "h", "w", channels))
    weight = constant(small(outputs, channels // groups, side, side))
    wide = DType.INT32 if dtype == "int16" else None
    result = conv(views.move_axis(x, 3, 1), weight, None, stride, pad, 1, groups, wide)
    for shape in (2, 23, 19), (1, 5, 6):
        with guard_pages():
            assert_runs_exactly(Graph([x], [result]), [small(*shape, channels)])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(67, 45), (3, 131, 203)])
def test_a_transposed_operand_is_read_in_squares(shape, dtype):
    x, y = (rng.integers(0, 99, s).astype(dtype) for s in (shape, (*shape[:-2], *shape[:-3:-1])))
    with guard_pages():
        found = tw.jit(lambda x, y: x.swapaxes(-1, -2) * 2 + y)(x, y)
    np.testing.assert_array_equal(found, x.swapaxes(-1, -2) * 2 + y)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_a_stencil_is_right_at_the_rim_and_within(mode):
    def stencil(x):
        rows, columns = x.shape
        wide = np.pad(x, ((1, 0), (3, 2)), mode)
        return wide[:rows, :columns] + 2 * wide[1:, 5:] - np.roll(x, -2, 1) * np.roll(x, 1, 1)

    compiled = tw.jit(stencil, threads=3)
    # From the second shape on, the sizes are symbols.
    for shape in (301, 419), (5, 203), (3, 4), (2, 37), (2, 38), (1, 100_003):
        x = normal(*shape)
        with guard_pages():
            np.testing.assert_array_equal(compiled(x), stencil(x))


def test_repeated_pixels_are_stored_in_order():
    x = normal(37, 45, 3)
    found = tw.jit(lambda x: x.repeat(2, 0).repeat(3, 1))(x)
    np.testing.assert_array_equal(found, x.repeat(2, 0).repeat(3, 1))


def test_a_byte_needs_no_check_only_in_a_table_of_256():
    table, codes = normal(256), rng.integers(0, 256, 1003).astype(np.uint8)
    codes[500] = 255
    np.testing.assert_array_equal(tw.jit(np.take)(table, codes), table[codes])
    with pytest.raises(tw.InputError, match="255"):
        tw.jit(np.take)(table[:255], codes)


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_fit_bfloat16_take_half_the_room_and_give_the_same_bits(transposed):
    rough = normal(131, 211)
    narrow = (rough.view(np.uint32) & 0xFFFF0000).view(np.float32)
    almost = narrow.copy()
    almost[-1, -1] = rough[-1, -1]
    x, given = placeholder("x", np.float32, (13, 131)), normal(13, 131)

    def run(weight):
        weight = constant(np.asfortranarray(weight) if transposed else weight)
        executable = compile_graph(Graph([x], [x @ weight]), Options())
        room = sum(array.nbytes for array in executable.first.stored.image.constants)
        return executable.run([given])[0], room

    (halved, little), (whole, room) = run(narrow), run(almost)
    assert 2 * little == room
    np.testing.assert_array_equal(halved[:, :-1], whole[:, :-1])
    assert_close(halved, given.astype(np.float64) @ narrow)
    assert_close(whole, given.astype(np.float64) @ almost)


def block(x, w1, w2):
    h = np.tanh(x @ w1) @ w2 + x
    return h / np.sqrt((h * h).mean(-1, keepdims=True)), h.sum(0), h.sum()


@pytest.mark.parametrize("rows", [3, 67, 1201])
def test_the_bits_do_not_depend_on_the_thread_count(rows):
    arguments = normal(rows, 149), normal(149, 419) / 12, normal(419, 149)
    alone = tw.jit(block, threads=1)(*arguments)
    for threads in (2, 5):
        for found, wanted in zip(tw.jit(block, threads=threads)(*arguments), alone, strict=True):
            np.testing.assert_array_equal(found, wanted)
    assert_close(alone[0], block(*(x.astype(np.float64) for x in arguments))[0], 1e-5)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_long_sum_does_not_drift(axis):
    x = np.full((3_000_001, 3) if axis == 0 else (3, 3_000_001), 0.1, np.float32)
    assert_close(
        np.asarray(tw.jit(lambda x: x.sum(axis))(x)), np.asarray(x.sum(axis, np.float64)), 1e-5
    )


def test_rows_are_added_into_a_large_table():
    def add_rows(table, picks, rows):
        np.add.at(table := table.copy(), picks, rows)
        return table

    arrays = np.zeros((3001, 384), np.float32), rng.integers(0, 3001, 256), normal(256, 384)
    assert_close(tw.jit(add_rows)(*arrays), add_rows(*arrays))
