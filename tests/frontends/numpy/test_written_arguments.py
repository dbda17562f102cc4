"""Writes to arguments and to captured arrays, which leave memory as NumPy leaves it."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample


def assert_writes_as_numpy(function, cut, *buffers, jitted=None):
    """`cut` makes the arguments out of the buffers, all of whose bytes are compared."""
    jitted = jitted or tw.jit(function)
    ours, theirs = copy.deepcopy(buffers), copy.deepcopy(buffers)
    for _ in range(2):  # The second call takes the shortcuts.
        assert_same(jitted(*cut(*ours)), function(*cut(*theirs)), exact=True)
        assert_same(ours, theirs, exact=True)
    return jitted


def whole(*buffers):
    return buffers


def frozen(x):
    view = x.view()
    view.flags.writeable = False
    return view


def every_way(u, v):
    before = u.copy()
    u[1:-1, 1:] = u[:-2, :-1] + u[2:, 1:]
    inner = u.T[1:]
    inner -= 0.5 * v[0, 0]
    inner[0, ::2] = 3
    np.multiply(u, v, out=v, where=u > 0)
    np.copyto(v[0], u[1])
    np.add.at(u, ([0, 0, 2], 1), v[1, :3])
    np.fill_diagonal(u, v[2, :2])
    np.put(u, [7, -1, 7], [1, 2])
    v.put([-4, 99], 6, mode="clip")
    np.put(v, [-4, 99], u[0, :2], mode="wrap")
    np.putmask(v, v < -1, [4, 5, 6])
    np.put_along_axis(v, u.argmin(1)[:, None], -9, 1)
    v[1, 1] = np.inf
    np.nan_to_num(v, copy=False, posinf=8)
    v[2].sort()
    u[3].fill(2)
    return before, inner * 2


@pytest.mark.parametrize(
    "cut",
    [
        lambda a, b: (a[:5], b[:5]),
        lambda a, b: (a.T, b.T),
        lambda a, b: (a[-2::-2, 1:], b[1::2, :0:-1]),
    ],
    ids=["dense", "transposed", "strided"],
)
def test_every_way_to_write(cut):
    assert_writes_as_numpy(every_way, cut, sample(11, 7), sample(11, 7, seed=1))


def step(p, g, rate=0.25):
    p -= rate * g


def test_a_byte_swapped_array_is_written_in_its_own_order():
    swapped = sample(3, 5).astype(">f4")
    jitted = assert_writes_as_numpy(step, whole, swapped, swapped * 2)
    assert_writes_as_numpy(step, lambda a: (a[1:], a[:-1]), swapped, jitted=jitted)
    assert jitted.verify(swapped, swapped.copy())


def test_sizes_and_numbers_change_without_a_compilation_each():
    def sweep(u, row, value):
        u[1:-1] = 0.5 * (u[:-2] + u[2:])
        u[row] = value

    jitted = tw.jit(sweep)
    for size in (5, 9, 14, 8):
        cut = lambda u, size=size: (u, size // 2, size / 4)  # noqa: E731
        assert_writes_as_numpy(sweep, cut, sample(size, 3), jitted=jitted)
    assert len(jitted.compilations) == 2


def test_a_written_argument_is_returned_as_itself():
    inner = tw.jit(lambda x, out: np.negative(x, out=out))
    outer = tw.jit(lambda x, out: {"out": inner(x + 1, out), "x": x})
    x, out = sample(3, 5), sample(5, 3).T
    for _ in range(2):
        assert inner(x, out) is out
        result = outer(x, out)
        assert result["out"] is out
        assert result["x"] is not x
        assert_same(out, -(x + 1))


def test_attributes_items_and_variables_are_updated():
    def trainer():
        class Layer:
            def __init__(self):
                self.w, self.count = sample(3, 5), np.zeros((), int)

            def update(self, g):
                self.w -= g
                self.count += 1

        layer, table, total = Layer(), {"b": sample(5)}, np.zeros(5, np.float32)
        scope = {"np": np, "W": sample(3, 5, seed=2)}
        exec(
            "def decay(g):\n global W\n W -= np.asarray(g)\n return W[0] * 2",
            scope,
        )
        decay = scope["decay"]

        def train(params, g):
            nonlocal total
            layer.update(g)
            for name in params:
                params[name] -= layer.w
            table["b"] *= 0.5
            total += decay(g) + table["b"]
            return total + layer.count

        return train, lambda: (vars(layer), table, total, scope["W"])

    (ours, our_state), (theirs, their_state) = trainer(), trainer()
    jitted, total = tw.jit(ours), our_state()[2]
    our_params, their_params = {"w": sample(3, 5)}, {"w": sample(3, 5)}
    for seed in range(3):
        g = sample(3, 5, seed=seed)
        assert_same(jitted(our_params, g), theirs(their_params, g))
        assert_same((our_state(), our_params), (their_state(), their_params))
    assert our_state()[2] is total
    assert len(jitted.compilations) == 1


def test_an_argument_may_be_a_view_of_a_captured_array():
    def run(wrap):
        box = SimpleNamespace(w=sample(7))

        @wrap
        def function(x):
            box.w[1:] += 1
            return x * 2

        return [function(x) for x in (box.w, sample(7), box.w[::-1], box.w, box.w[2:5])], box.w

    assert_same(run(tw.jit), run(lambda function: function))


def test_an_array_that_a_class_holds_is_not_written_behind_its_back():
    class Table:
        values = sample(5)

    def function(x):
        x += 1
        return x + Table.values

    jitted = assert_writes_as_numpy(function, whole, sample(5))
    with pytest.warns(tw.BreakWarning, match=r"values.*through a class"):
        assert_same(jitted(Table.values), (sample(5) + 1) * 2)
    assert_same(Table.values, sample(5) + 1)


def test_a_read_only_array_fails_the_call_before_any_write():
    @tw.jit
    def both(a, b):
        a += 1
        b.T[0] = 2

    a, b = sample(3, 5), sample(3, 5)
    for _ in range(2):
        before = a.copy(), b.copy()
        with pytest.raises(ValueError, match="read-only"):
            both(a, frozen(b))
        assert_same((a, b), before)
        both(a, b)
        both(a, b)


@pytest.mark.filterwarnings("ignore::tensorweld.BreakWarning")
def test_a_function_may_catch_the_error_for_a_read_only_array():
    def careful(x):
        try:
            x += 1
        except ValueError:
            return -x
        return x * 2

    jitted = tw.jit(careful)
    for cut in (frozen, np.asarray, frozen):
        assert_writes_as_numpy(careful, lambda x, cut=cut: [cut(x)], sample(5), jitted=jitted)


def exchange(a, b):
    a[1:] += b[:-1]
    b *= 2
    return a - b


def test_overlapping_arguments_compile_once_for_any_offsets():
    jitted, buffer = tw.jit(exchange), sample(23)
    for first, second in [(0, 9), (3, 3), (0, 1), (5, 2), (1, 7), (12, 2), (4, 4)]:
        cut = lambda x, i=first, j=second: (x[i : i + 7], x[j : j + 7])  # noqa: E731
        assert_writes_as_numpy(exchange, cut, buffer, jitted=jitted)
    assert len(jitted.compilations) == 3
    for size in (9, 12, 10):
        cut = lambda x, size=size: (x[:size], x[2 : size + 2])  # noqa: E731
        assert_writes_as_numpy(exchange, cut, buffer, jitted=jitted)
    assert len(jitted.compilations) == 4


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: (x, x, x),
        lambda x: (x[:, :5], x[:, :5].T, frozen(x[:, :5])),
        lambda x: (x[:, 0], x[:, 1], x[:, 2]),
        lambda x: (x[:, 0], x[::-1, 0], x[:, 2]),
        lambda x: (x[1:], x[:-1], np.broadcast_to(x[2], (4, 7))),
        lambda x: (x[0], x[1], frozen(x[1]).view(np.int32)),
        lambda x: (x[0, :3], x[0, 3:6], x[0, 2, ...]),
    ],
)
def test_overlaps_of_every_kind(cut):
    def function(a, b, c):
        return exchange(a, b), c + 1, a is b

    assert_writes_as_numpy(function, cut, sample(5, 7))


def test_overlaps_that_are_not_element_for_element_are_refused():
    jitted, x = tw.jit(step, whole=True), sample(8)
    jitted(x[1:], x[:-1])
    before = x.copy()
    for other in (x.view(np.float16)[:7], x.view(np.uint8)[2:30].view(np.float32)):
        with pytest.raises(tw.UnsupportedError, match="'p' and 'g' share memory"):
            jitted(x[1:], other)
    jitted(sample(14)[::2], x[1:])
    with pytest.raises(tw.UnsupportedError, match="may overlap one another"):
        jitted(np.lib.stride_tricks.as_strided(x, (7,), (0,)), sample(7))
    assert_same(x, before)


def test_looking_at_a_function_changes_nothing():
    jitted, x = tw.jit(exchange), sample(9)
    for args in [(x[:4], x[5:]), (x[1:], x[:-1])]:
        assert jitted.verify(*args)
        assert jitted.report(*args).kernels
        assert jitted.profile(*args).kernels
    graph = jitted.graph(x[1:], x[:-1])
    assert graph.output_names == ("output_0", "new_a", "new_b")
    a, b = x[1:].copy(), x[:-1].copy()
    assert_same(list(tw.compile(graph)(a, b)), [exchange(a, b), a, b])
    assert_same(x, sample(9))


def test_a_gradient_keeps_the_writes_to_what_it_is_not_taken_by():
    def loss(w, average):
        average += w
        return (average * w).sum()

    w, average = sample(5), sample(5, seed=1)
    expected = average + 2 * w, average + w
    assert_same((tw.grad(loss)(w, average), average), expected)
    for attempt in (lambda: tw.grad(loss, 1)(w, average), lambda: tw.grad(loss)(w, w)):
        with pytest.raises(tw.UnsupportedError, match="an argument that is differentiated"):
            attempt()
    with pytest.raises(tw.UnsupportedError, match="runs its function twice"):
        tw.vjp(lambda w: loss(w, average), w)
    with pytest.raises(tw.UnsupportedError, match="writes to an array that it captures"):
        tw.custom_op(lambda w: loss(w, average))(w)
    assert_same((w, average), (sample(5), expected[1]))


def test_a_training_step_updates_what_it_has_differentiated():
    @tw.jit
    def train(w, x):
        w -= 0.25 * tw.grad(lambda w: (w * w * x).sum())(w)

    w, x = sample(3, 5), sample(5)
    expected = w - 0.5 * w * x
    train(w, x)
    assert_same(w, expected)


@st.composite
def cuts(draw, shape, within):
    """A function that takes a view of this shape from a matrix of the shape `within`."""
    flips = draw(st.booleans()) and shape[0] <= within[1] and shape[1] <= within[0]
    key = []
    for count, size in zip(shape, within[::-1] if flips else within, strict=True):
        gap = draw(st.integers(1, min(2, (size - 1) // max(count - 1, 1)) or 1))
        first = draw(st.integers(0, size - 1 - gap * (count - 1)))
        key.append(slice(first, first + gap * (count - 1) + 1, gap))
    order = draw(st.sampled_from([1, 1, -1]))
    return lambda x: (x.T if flips else x)[tuple(key)][::order]


WRITES = [
    lambda a, b: a.__setitem__(..., b),
    lambda a, b: a.__iadd__(b),
    lambda a, b: np.subtract(b, a, out=a, where=b > 0),
    lambda a, b: a.__setitem__([-1, 0], b[0] * 3),
    lambda a, b: np.add.at(a, [0, 0], b[-1].copy()),
    lambda a, b: a.sort(0),
]


@settings(max_examples=12, derandomize=True)
@given(st.data())
def test_random_writes_to_views_of_overlapping_arguments(data):
    shapes = (4, 5), (3, 4), (4, 5)
    statements = []
    for _ in range(data.draw(st.integers(1, 4))):
        part = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 4)))
        target, source = data.draw(st.tuples(st.integers(0, 2), st.integers(0, 2)))
        views = [data.draw(cuts(part, shapes[n])) for n in (target, source)]
        statements.append((data.draw(st.sampled_from(WRITES)), target, source, *views))

    def program(*args):
        seen = []
        for write, target, source, written, read in statements:
            write(written(args[target]), read(args[source]))
            seen.append(args[source] + 0)
        return seen

    jitted = tw.jit(program)
    for _ in range(2):
        arguments = [data.draw(cuts(shape, (7, 9))) for shape in shapes]
        cut = lambda x, arguments=arguments: [view(x) for view in arguments]  # noqa: E731
        assert_writes_as_numpy(program, cut, sample(7, 9, dtype=np.int32), jitted=jitted)
