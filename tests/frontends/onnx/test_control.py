"""Branches, loops, sequences and functions."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import run_peer
from tests.frontends.onnx.text import assert_like_peer, host_steps, ints, normal, parse


def test_data_chooses_between_branches_of_different_shapes(compiled):
    proto = parse(
        """(float[n, 3] x) => (y) {
            total = ReduceSum<keepdims=0>(x)  go = Greater(total, zero)  twice = Add(x, x)
            t = If(go) <
                then_branch = a () => (float[?, 3] u) { u = Concat<axis=0>(twice, x) },
                else_branch = b () => (float[?, 3] v) { v = Neg(twice) } >
            y = Abs(t) }""",
        zero=np.float32(0),
    )
    model = assert_like_peer(proto, {"x": abs(normal(2, 3))}, {"x": -abs(normal(5, 3))})
    assert (len(compiled), host_steps(model)) == (1, 1)


def test_a_branch_that_is_not_taken_makes_no_demands():
    proto = parse(
        """(float[n] x, float[m] z) => (y) {
            total = ReduceSum<keepdims=0>(x)  go = Greater(total, zero)
            y = If(go) <
                then_branch = a () => (float[?] u) { u = Add(x, z) },
                else_branch = b () => (float[?] v) { v = Neg(x) } > }""",
        zero=np.float32(0),
    )
    calls = [([-1, -2], 5), ([1, 2], 2), ([3], 4), ([-3], 4), ([5], 4)]
    assert_like_peer(proto, *({"x": np.float32(x), "z": normal(m)} for x, m in calls))


def test_a_branch_on_a_size_is_inlined(compiled):
    proto = parse(
        """(float[n, 3] x) => (y) {
            n = Shape<end=1>(x)  single = Equal(n, one)
            y = If(single) <
                then_branch = a () => (u) { u = Squeeze(x, zero) },
                else_branch = b () => (v) { v = Neg(x) } > }""",
        zero=ints(0),
        one=ints(1),
    )
    model = assert_like_peer(proto, *({"x": normal(n, 3)} for n in (4, 1, 2, 0, 1)))
    assert (len(compiled), host_steps(model)) == (2, 0)


def test_a_flag_among_the_inputs_gets_a_plan_for_each_value(compiled):
    proto = parse(
        """(float[n] x, bool[1] flag) => (y) {
            y = If(flag) <
                then_branch = a () => (float[?] u) { u = Abs(x) },
                else_branch = b () => (float[?] v) { v = Neg(x) } > }"""
    )
    calls = (2, True), (3, False), (3, False), (3, True), (3, True), (3, False), (5, True)
    model = assert_like_peer(proto, *({"x": normal(n), "flag": [flag]} for n, flag in calls))
    assert (len(compiled), host_steps(model)) == (2, 0)


def test_a_loop_whose_state_grows_stops_on_its_own_condition():
    proto = parse(
        """(float[n] x, int64 most, float limit) => (grown, totals) {
            grown, totals = Loop(most, yes, x) <body = b (int64 i, bool on, float[?] s)
                => (bool again, float[?] next, float total) {
                    next = Concat<axis=0>(s, x)  total = ReduceSum<keepdims=0>(next)
                    again = Less(total, limit) } > }""",
        yes=True,
    )
    calls = [(3, 100), (50, 20), (0, 5)]
    x = np.float32([1, 2, 0.5])
    assert_like_peer(proto, *({"x": x, "most": m, "limit": np.float32(cap)} for m, cap in calls))


def test_nested_subgraphs_read_values_from_every_level():
    proto = parse(
        """(float[n, 3] x) => (y) {
            shape = Shape(x)  rows = Gather(shape, first)  start = ReduceMin<keepdims=0>(x, axis)
            y = Loop(rows, yes, start) <body = b (int64 i, bool on, float[3] s)
                => (bool again, float[3] next) {
                    again = Identity(on)  row = Gather(x, i)  head = Gather(row, first)
                    up = Greater(head, zero)
                    next = If(up) <
                        then_branch = t () => (float[3] u) { u = Add(s, row) },
                        else_branch = e () => (float[3] v) { v = Mul(s, start) } > } > }""",
        first=np.int64(0),
        axis=ints(0),
        yes=True,
        zero=np.float32(0),
    )
    assert_like_peer(proto, {"x": normal(7, 3)}, {"x": normal(1, 3)})


@pytest.mark.parametrize("length", ["n", "5"])
def test_a_scan_follows_its_axes_and_directions(length):
    proto = parse(
        f"""(float[3] start, float[3, {length}] x) => (last, all) {{
            last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1],
                scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1],
                body = b (float[3] s, float[3] row) => (float[3] next, float[3] out) {{
                    next = Sub(row, s)  out = Mul(next, row) }} > }}"""
    )
    model = assert_like_peer(proto, {"start": normal(3), "x": normal(3, 5)})
    assert host_steps(model) == 0


def test_a_loop_may_build_a_sequence():
    proto = parse(
        """(float[3, n] x) => (y) {
            rows = SplitToSequence<keepdims=0>(x)  count = SequenceLength(rows)
            none = SequenceEmpty()
            all = Loop(count, yes, none) <body = b (int64 i, bool on, seq(float[?]) s)
                => (bool again, seq(float[?]) next) {
                    again = Identity(on)  row = SequenceAt(rows, i)
                    next = SequenceInsert(s, row, first) } >
            fewer = SequenceErase(all)  y = ConcatFromSequence<axis=1, new_axis=1>(fewer) }""",
        yes=True,
        first=np.int64(0),
    )
    assert host_steps(assert_like_peer(proto, {"x": normal(3, 5)})) == 0


def test_local_functions_pass_their_attributes_down():
    proto = parse(
        """(float[n, 3] x) => (y) { t = my.Outer<slope=0.25>(x)  y = my.Inner(t) }
        <domain: "my", opset_import: ["": 21]>
        Inner <alpha: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }
        <domain: "my", opset_import: ["": 21, "my": 1]>
        Outer <slope> (a) => (b) { t = my.Inner<alpha: float = @slope>(a)  b = Neg(t) }""",
        others=', "my": 1',
    )
    x = normal(5, 3)
    np.testing.assert_array_equal(tw.compile(proto)(x), np.where(x > 0, x * -0.5, x * -0.25))


def test_a_function_that_calls_itself_is_refused():
    proto = parse(
        """(float[3] x) => (y) { y = my.Again(x) }
        <domain: "my", opset_import: ["my": 1]> Again (a) => (b) { b = my.Again(a) }""",
        others=', "my": 1',
    )
    with pytest.raises(tw.UnsupportedError, match="calls itself"):
        tw.compile(proto)


def test_functions_that_expand_without_bound_are_refused_before_they_do():
    header = '<domain: "my", opset_import: ["": 21, "my": 1]>'
    functions = f"{header} F0 (a) => (b) {{ b = Neg(a) }}" + "".join(
        f"{header} F{n + 1} (a) => (b) {{ t = my.F{n}(a)  b = my.F{n}(t) }}" for n in range(28)
    )
    proto = parse(f"(float[3] x) => (y) {{ y = my.F28(x) }} {functions}", others=', "my": 1')
    with pytest.raises(tw.UnsupportedError, match="nodes, over the limit"):
        tw.compile(proto)


def appending(statements, finish, start="none = SequenceEmpty()"):
    """A loop over the rows of `x`, whose body makes `next` of the sequence `s`."""
    return parse(
        f"""(float[n, 3] x) => (y) {{
            shape = Shape(x)  count = Gather(shape, first)  {start}
            all = Loop(count, yes, none) <body = b (int64 i, bool on, seq(float[3]) s)
                => (bool again, seq(float[3]) next) {{
                    again = Identity(on)  row = Gather(x, i)  {statements} }} >
            {finish} }}""",
        yes=True,
        first=np.int64(0),
        last=np.int64(-1),
        zero=np.float32(0),
    )


@pytest.mark.parametrize(
    ("statements", "finish", "start"),
    [
        (
            "t = SequenceInsert(s, row)  u = Neg(row)  next = SequenceInsert(t, u)",
            "fewer = SequenceErase(all, first)  y = ConcatFromSequence<axis=-1, new_axis=1>(fewer)",
            "none = SequenceEmpty()",
        ),
        (
            "t = SequenceAt(s, last)  u = Add(t, row)  next = SequenceInsert(s, u)",
            "y = ConcatFromSequence<axis=0>(all)",
            "none = SplitToSequence<keepdims=0>(x)",
        ),
        (
            """head = Gather(row, first)  up = Greater(head, zero)
            next = If(up) <
                then_branch = t () => (seq(float[3]) u) { u = SequenceInsert(s, row) },
                else_branch = e () => (seq(float[3]) v) { v = Identity(s) } >""",
            "y = SequenceLength(all)",
            "none = SequenceEmpty()",
        ),
    ],
    ids=["appends", "reads", "filters"],
)
def test_one_plan_serves_a_sequence_of_any_length(compiled, statements, finish, start):
    assert_like_peer(
        appending(statements, finish, start), *({"x": normal(n, 3)} for n in (1, 4, 9))
    )
    assert len(compiled) == 1


def test_a_sequence_whose_length_data_decides_can_be_an_output():
    proto = parse(
        """(float[n] x) => (seq(float[n]) all) {
            start = SequenceConstruct(x)
            last, all = Loop(, yes, x, start) <
                body = b (int64 i, bool on, float[n] v, seq(float[n]) s)
                => (bool again, float[n] w, seq(float[n]) next) {
                    w = Add(v, v)  next = SequenceInsert(s, w)
                    total = ReduceSum<keepdims=0>(w)  again = Less(total, limit) } > }""",
        yes=True,
        limit=np.float32(50),
    )
    model = tw.compile(proto)
    for n, count in ((3, 6), (13, 3)):
        found = model(np.ones(n, np.float32))
        np.testing.assert_array_equal(found, [np.full(n, 2.0**k) for k in range(count)])


@pytest.mark.parametrize(
    "squeezing",
    [
        "at = Squeeze(found)",
        """flat = Squeeze(found, zero)  count = Shape(flat)  single = Equal(count, one)
        at = If(single) <then_branch = a () => (u) { u = Squeeze(flat, zero) },
                         else_branch = b () => (v) { v = Identity(flat) } >""",
    ],
    ids=["squeeze", "if"],
)
def test_a_rank_that_depends_on_data_picks_a_variant(compiled, squeezing):
    proto = parse(
        f"""(float[n, 3] x, bool[n] keep) => (y) {{
            found = NonZero(keep)  {squeezing}  y = Gather(x, at) }}""",
        zero=ints(0),
        one=ints(1),
    )
    masks = [1, 0, 1], [0, 1, 0], [0, 0], [1], [1, 1, 1, 0]
    assert_like_peer(proto, *({"x": normal(len(x), 3), "keep": np.bool_(x)} for x in masks))
    assert len(compiled) == 2


@pytest.mark.parametrize("batch", [1, 200])
def test_a_recurrent_layer_needs_no_python_and_survives_saving(tmp_path, batch):
    proto = parse(
        "(float[n, b, 5] x) => (y) { y = LSTM<hidden_size=37>(x, w, r) }",
        w=normal(1, 148, 5) / 4,
        r=normal(1, 148, 37) / 8,
    )
    model, x = tw.compile(proto, shapes={"x": (9, batch, 5)}), normal(11, 1, 5)
    [loop] = [kernel for kernel in model.report().kernels if kernel.inside]
    assert not host_steps(model)
    assert any("matmul" in part.ops for part in loop.inside)
    assert "tanh" in loop.source()
    model.save(tmp_path / "loop.tw")
    [wanted] = run_peer(proto, {"x": x})
    np.testing.assert_allclose(tw.load(tmp_path / "loop.tw")(x), wanted, atol=2e-6)
