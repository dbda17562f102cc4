"""Symbolic sizes: one plan where that is right, and another where the first assumed too much."""

import itertools

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.frontends.onnx import program
from tests.frontends.onnx.text import assert_like_peer, host_steps, ints, normal, parse


def test_a_chain_of_shape_operators_leaves_no_nodes(compiled):
    proto = parse(
        """(float[b, n, 6] x) => (y) {
            s = Shape(x)  lead = Slice(s, zero, two)  split = Concat<axis=0>(lead, heads)
            t = Reshape(x, split)
            wide = Concat<axis=0>(two, lead, keep)  rank = Shape(wide)
            ones = ConstantOfShape<value=int64[1] {1}>(rank)  minus = Neg(ones)
            free = Equal(wide, minus)  target = Where(free, ones, wide)
            y = Expand(t, target) }""",
        zero=ints(0),
        two=ints(2),
        heads=ints(2, -1),
        keep=ints(-1, -1),
    )
    assert_like_peer(proto, *({"x": normal(b, n, 6)} for b, n in [(1, 1), (3, 5)]))
    [graph] = compiled
    assert [node.op.name for node in graph.nodes] == ["reshape", "broadcast"]
    assert str(graph.outputs[0].shape) == "(2, b, n, 2, 3)"


def test_arithmetic_on_sizes_agrees_at_every_size(compiled):
    proto = parse(
        """(float[m, n] x) => (ya, yb, yc, ye, yf, yg, yh, yi, yj) {
            m = Shape<end=1>(x)  n = Shape<start=1>(x)  d = Sub(m, n)  shifted = Sub(m, three)
            a = Div(shifted, two)  b = Mod(d, three)  c = Mod<fmod=1>(shifted, two)
            less = Less(m, n)  same = Equal(m, three)  either = Or(less, same)
            e = Where(either, m, n)  f = Abs(d)  g = Max(m, n)
            real = Cast<to=1>(m)  third = Div(real, thirds)  up = Ceil(third)  h = Cast<to=7>(up)
            half = Mul(real, halves)  i = Cast<to=7>(half)  s = Shape(x)  j = ReduceProd(s) """
        + " ".join(f"{v}3 = Add({v}, three)  y{v} = ConstantOfShape({v}3)" for v in "abcefghij")
        + "}",
        two=ints(2),
        three=ints(3),
        thirds=np.float32([3]),
        halves=np.float32([0.5]),
    )
    sizes = itertools.product(range(7), (0, 1, 4))
    assert host_steps(assert_like_peer(proto, *({"x": normal(m, n)} for m, n in sizes))) == 0
    assert len(compiled) <= 2  # One more, for where a dividend is negative.


def test_slices_clamp_at_every_size():
    bounds = [(1, 2**63 - 1, 1), (0, -1, 1), (-3, 2**31 - 1, 2), (-1, -(2**63), -1), (5, 1, -2)]
    bounds += [(-9, -(2**63), -1), (2, 4, 1)]
    body = " ".join(f"y{n} = Slice(x, a{n}, b{n}, zero, c{n})" for n in range(len(bounds)))
    weights = {
        f"{name}{n}": ints(value)
        for n, triple in enumerate(bounds)
        for name, value in zip("abc", triple, strict=True)
    }
    outputs = ", ".join(f"y{n}" for n in range(len(bounds)))
    proto = parse(f"(float[n] x) => ({outputs}) {{ {body} }}", zero=ints(0), **weights)
    assert_like_peer(proto, *({"x": normal(n)} for n in (7, 3, 2, 1, 0)))


def test_slices_between_symbolic_bounds_clamp_too():
    proto = parse(
        """(float[n] x, float[k] other) => (head, tail, middle) {
            k = Shape(other)  n = Shape(x)  back = Neg(k)  gap = Sub(n, k)
            head = Slice(x, zero, k)  tail = Slice(x, back, n)  middle = Slice(x, gap, k) }""",
        zero=ints(0),
    )
    sizes = [(5, 3), (5, 2), (3, 5), (2, 7), (4, 0), (0, 3)]
    assert_like_peer(proto, *({"x": normal(n), "other": normal(k)} for n, k in sizes))


def test_one_plan_serves_every_step_of_a_decoder(compiled):
    proto = parse(
        """(float[b, n, 4] x, float[b, past, 4] cache, float[?, "past + 1"] mask) => (y, present) {
            present = Concat<axis=1>(cache, x)  keys = Transpose<perm=[0, 2, 1]>(present)
            scores = MatMul(x, keys)  bias = Unsqueeze(mask, one)  masked = Add(scores, bias)
            weights = Softmax(masked)  y = MatMul(weights, present) }""",
        one=ints(1),
    )
    calls = (
        {"x": normal(2, n, 4), "cache": normal(2, past, 4), "mask": normal(2, past + n)}
        for n, past in [(3, 0), (1, 3), (1, 4), (1, 0)]
    )
    assert_like_peer(proto, *calls)
    [graph] = compiled
    assert str(graph.inputs[2].shape) == "(b, n + past)"


def test_sizes_of_two_names_broadcast_when_one_is_1(compiled):
    proto = parse("(float[a, 3] x, float[b, 3] z) => (y) { y = Sub(x, z) }")
    sizes = [(4, 4), (1, 5), (1, 7), (1, 0), (2, 2)]
    model = assert_like_peer(proto, *({"x": normal(a, 3), "z": normal(b, 3) + 1} for a, b in sizes))
    assert len(compiled) == 2
    with pytest.raises(tw.InputError, match="2 is not 5"):
        model(normal(2, 3), normal(5, 3))


def test_a_broadcast_counts_even_if_only_its_shape_is_used():
    proto = parse("(float[a] x, float[b] z) => (y) { t = Add(x, z)  y = Shape(t) }")
    assert_like_peer(
        proto, *({"x": normal(a), "z": normal(b)} for a, b in [(1, 5), (5, 1), (2, 2)])
    )


def test_one_name_may_stand_for_sizes_that_never_meet():
    proto = parse("(float[n] x, float[n] z) => (y) { y = Concat<axis=0>(x, z) }")
    assert_like_peer(proto, {"x": normal(3), "z": normal(3)}, {"x": normal(3), "z": normal(5)})


def test_an_unknown_rank_is_taken_from_the_call(compiled):
    proto = parse("(float[] x) => (y) { y = Transpose(x) }")
    model = assert_like_peer(proto, *({"x": normal(*s)} for s in [(2, 3), (5, 7), (), (2, 3, 4)]))
    assert model.inputs[0].shape is None
    assert len(compiled) == 3


def test_squeeze_without_axes_drops_a_named_size_of_1():
    proto = parse("(float[a, 1, b] x) => (y) { y = Squeeze(x) }")
    assert_like_peer(proto, *({"x": normal(a, 1, b)} for a, b in [(2, 3), (1, 3), (0, 1)]))


def test_a_symbolic_zero_in_a_reshape_copies_the_old_size():
    proto = parse(
        """(float[a, 6] x, float[k] z) => (y) {
            k = Shape(z)  target = Concat<axis=0>(k, rest)  y = Reshape(x, target) }""",
        rest=ints(-1),
    )
    assert_like_peer(proto, *({"x": normal(4, 6), "z": normal(k)} for k in (3, 0, 8)))


def test_parameters_that_are_inputs_get_a_bounded_number_of_plans(compiled, monkeypatch):
    monkeypatch.setattr(program, "MOST_PLANS", 2)
    proto = parse("(float[2, 3, n] x, int64[1] axis) => (y) { y = ReduceMax(x, axis) }")
    axes = [0, 1, 0, 1, 2, 1, 0]
    calls = ({"x": normal(2, 3, 2 + n), "axis": ints(axis)} for n, axis in enumerate(axes))
    model = assert_like_peer(proto, *calls)
    assert len(compiled) == 4
    with pytest.raises(tw.InputError, match="axis 5 is out of range"):
        model(normal(2, 3, 4), ints(5))


def test_a_specialised_plan_keeps_its_own_copy_of_the_values():
    model = tw.compile(
        parse("(float[6] x, int64[2] to) => (y, z) { y = Reshape(x, to) z = Neg(to) }")
    )
    target = ints(2, 3)
    model(normal(6), target)
    target[:] = 9
    assert model(normal(6), ints(2, 3))[1].tolist() == [-2, -3]


def test_sizes_that_keep_changing_are_read_at_each_call(compiled):
    proto = parse("(float[a, 12] x, int64[3] to) => (y) { y = Reshape(x, to) }")
    targets = [(0, 2, 6), (0, 3, -1), (-1, 4, 3), (2, 6, 2), (0, -1, 2), (1, 0, -1), (24, 1, 1)]
    model = assert_like_peer(proto, *({"x": normal(2, 12), "to": ints(*to)} for to in targets))
    assert len(compiled) == 5
    with pytest.raises(tw.InputError):
        model(normal(2, 12), ints(5, 5, 1))


def test_a_range_from_an_input_never_recompiles(compiled):
    proto = parse("(int64 a, int64 b, int64 step) => (y) { y = Range(a, b, step) }")
    triples = [(0, 5, 1), (7, 8, 1), (9, 2, -3), (3, 3, 2), (5, 0, 2), (-4, 5, 4)]
    assert_like_peer(proto, *(dict(zip(("a", "b", "step"), t, strict=True)) for t in triples))
    assert len(compiled) == 1


def test_shapes_that_follow_from_data(compiled):
    proto = parse(
        """(float[n] x) => (kept, padded, cut, tiled) {
            positive = Greater(x, origin)  kept = Compress(x, positive)
            flags = Cast<to=7>(positive)  count = ReduceSum(flags)  less = Sub(count, two)
            pads = Concat<axis=0>(less, count)  padded = Pad(x, pads)
            cut = Slice(x, less, end)  tiled = Tile(kept, count) }""",
        origin=np.float32(0),
        two=ints(2),
        end=ints(-1),
    )
    rows = [[1, -2, 3, 4, -5], [-1, -2, -3], [2, -1, -1, -1]]
    assert_like_peer(proto, *({"x": np.float32(row)} for row in rows))
    assert len(compiled) == 1


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_from_inside_with_symbolic_sizes(mode):
    proto = parse(f'(float[m, n] x) => (y) {{ y = Pad<mode="{mode}">(x, p) }}', p=ints(1, 2, 0, 3))
    model = tw.compile(proto)
    for x in (normal(2, 7), normal(1, 2)):
        np.testing.assert_array_equal(model(x), np.pad(x, [(1, 0), (2, 3)], mode))


def test_a_sequence_longer_than_the_position_table_is_named():
    proto = parse(
        """(float[batch, length, 3] x) => (y) {
            n = Shape<start=1, end=2>(x)  used = Slice(table, zero, n)  y = Add(x, used) }""",
        table=normal(16, 3),
        zero=ints(0),
    )
    model = tw.compile(proto)
    with pytest.raises(tw.InputError, match=r"length is 19, .* needs length <= 16"):
        model(normal(2, 19, 3))
    np.testing.assert_array_equal(model(np.zeros((1, 16, 3), np.float32))[0], normal(16, 3))


def test_a_size_from_data_broadcasts_when_it_is_1():
    proto = parse(
        "(float[4] x, bool[n] keep) => (y) { kept = Compress(x, keep)  y = Sub(kept, x) }"
    )
    calls = (
        {"x": normal(4), "keep": np.array(keep, bool)} for keep in ([1, 1, 1, 1], [0, 0, 1, 0])
    )
    model = assert_like_peer(proto, *calls)
    with pytest.raises(tw.InputError, match="broadcast"):
        model(normal(4), np.array([1, 0, 1, 0], bool))


def test_a_named_size_may_broadcast_against_several_others():
    proto = parse(
        "(float[n] x) => (a, b) { a = Add(x, u)  b = Mul(x, v) }", u=normal(3), v=normal(5)
    )
    assert_like_peer(proto, {"x": normal(1)})
