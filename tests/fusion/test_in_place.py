"""Results that are written into their inputs' memory are those of the pure graph."""

import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorweld as tw
from tensorweld import InputError
from tensorweld.fusion import updates
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import placeholder
from tensorweld.ir.size import evaluate
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages

SHAPE = 83, 83


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, shape or SHAPE)


def assert_overwrites(graph, overwrites, arrays, **options):
    executable = compile_graph(graph, Options(**options), overwrites=overwrites)
    wanted, own = interpret(graph, arrays), [array.copy("K") for array in arrays]
    found = [*executable.run(own), *(own[n] for n in overwrites)]
    for result, right in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(result, right, strict=True)
    assert all(np.array_equal(own[n], x) for n, x in enumerate(arrays) if n not in overwrites)
    return executable


def loop_sizes(executable):
    """The points of each loop that runs."""
    steps = executable.first.fused.steps
    return [evaluate(k.stages[-1].points, {}) for step in steps for k in step.kernels]


def row(x, n):
    return views.narrow(x, 0, n, 1)


def with_row(x, n, part):
    return views.place(x, part, [n, 0], [1, 1])


def test_a_write_runs_over_its_part_alone():
    x = placeholder("x", "int64", SHAPE)
    graph = Graph([x], [with_row(x, 5, row(x, 5) + 1)])
    executable = assert_overwrites(graph, [0], [numbers()])
    assert loop_sizes(executable) == [83]
    given = numbers()
    assert executable.verify([given]).ok
    assert executable.profile([given]).kernels[0].bytes_moved < given.nbytes / 8
    np.testing.assert_array_equal(given, numbers())


def test_rows_are_swapped_without_a_pass_over_the_rest():
    x = placeholder("x", "int64", SHAPE)
    first = row(x, 2)
    graph = Graph([x], [with_row(with_row(x, 2, row(x, 70)), 70, first)])
    assert set(loop_sizes(assert_overwrites(graph, [0], [numbers()]))) == {83}


def test_a_write_through_views_of_views_runs_over_its_part_alone():
    x, v = placeholder("x", "int64", (5, *SHAPE)), placeholder("v", "int64", (1, 83))
    plane = views.reshape(row(x, 3), SHAPE)
    turned = views.matrix_transpose(with_row(views.matrix_transpose(plane), 7, v))
    graph = Graph([x, v], [views.place(x, views.reshape(turned, (1, *SHAPE)), [3, 0, 0], [1] * 3)])
    assert loop_sizes(assert_overwrites(graph, [0], [numbers(5, *SHAPE), numbers(1, 83)])) == [83]


def test_an_optimiser_step_is_one_loop():
    p, m, g = (placeholder(name, "int64", SHAPE) for name in "pmg")
    following = 3 * m + g
    graph = Graph([p, m, g], [p - following, following])
    arrays = [numbers(seed=n) for n in range(3)]
    assert loop_sizes(assert_overwrites(graph, [0, 1], arrays)) == [83 * 83]


def test_rows_are_centred_in_one_loop():
    x = placeholder("x", "int64", (301, 259))
    graph = Graph([x], [x - reductions.max(x, [1], keepdims=True)])
    assert len(loop_sizes(assert_overwrites(graph, [0], [numbers(301, 259)]))) == 1


def test_small_matrices_are_read_in_another_order_before_they_are_written():
    x = placeholder("x", "int64", (2001, 3, 3))
    kept = new = x
    for n in range(30):  # Too much work to unroll, which would delay the stores.
        kept, new = (kept ^ n) + x, maps.maximum(new ^ x, x + n)
    graph = Graph([x], [views.matrix_transpose(kept), new])
    assert_overwrites(graph, [0], [numbers(2001, 3, 3)])


def test_a_scatter_into_a_temporary_does_not_copy_it():
    x, at = placeholder("x", "int64", (301, 259)), placeholder("at", "int64", (3, 1))
    ones, totals = views.full((3, 259), 1, x.dtype), reductions.cumsum(x, axis=1)
    graph = Graph([x, at], [indexing.scatter(totals, ones, [at], (None, 1), "add")])
    arrays = [numbers(301, 259), np.array([[4], [300], [4]])]
    assert loop_sizes(assert_overwrites(graph, [], arrays)) == [301 * 259, 3 * 259]


@pytest.mark.parametrize("form", ["scatter", "gather", "part"])
def test_a_write_that_fails_changes_nothing(form):
    x, y = (placeholder(name, "int64", SHAPE) for name in "xy")
    at = placeholder("at", "int64", (83,))
    taken = indexing.take(y, at, 0)
    new = {
        "scatter": indexing.scatter(x, y, [views.reshape(at, (83, 1))], (None, 1)),
        "gather": taken,
        "part": views.place(x, views.narrow(taken, 1, 0, 2), [0, 1], [1, 1]),
    }
    executable = compile_graph(Graph([x, y, at], [new[form]]), Options(), overwrites=[0])
    with pytest.raises(InputError, match="Index 83"):
        executable.run([given := numbers(), numbers(seed=1), np.arange(1, 84)])
    np.testing.assert_array_equal(given, numbers())


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: x.astype(">i8")])
def test_an_array_of_any_layout_is_written(layout):
    x = placeholder("x", "int64", SHAPE)
    executable = compile_graph(Graph([x], [with_row(x, 5, row(x, 6))]), Options(), overwrites=[0])
    given, wanted = layout(numbers()), numbers()
    wanted[5] = wanted[6]
    assert executable.run([given]) == []
    np.testing.assert_array_equal(given, wanted)


def random_writes(rng, side):
    """Versions of three square arrays, each made from any earlier ones."""
    inputs = [placeholder(name, "int64", (side, side)) for name in "abc"]
    latest, versions = list(inputs), list(inputs)

    def any_value():
        x = rng.choice(latest if rng.random() < 0.8 else versions)
        match rng.randrange(8):
            case 0:
                return views.matrix_transpose(x)
            case 1:
                return views.flip(x, rng.randrange(2))
            case 2:
                return x - reductions.sum(x, [rng.randrange(2)], keepdims=True)
            case 3:
                return x + any_value()
            case 4:
                return x @ rng.choice(latest)
        return x + 1 if rng.random() < 0.5 else x

    def window(counts, steps):
        starts = [
            rng.randint(0, side - 1 - (n - 1) * abs(s)) for n, s in zip(counts, steps, strict=True)
        ]
        return [x if s > 0 else side - 1 - x for x, s in zip(starts, steps, strict=True)]

    for _ in range(rng.randint(1, 5)):
        x = latest[n := rng.randrange(3)]
        kind = rng.randrange(5)
        if kind == 0:
            new = any_value()
        elif kind == 1:
            at = maps.abs(views.narrow(rng.choice(latest), 1, 0, 1)) & 3
            new = indexing.scatter(x, any_value(), [at], (None, 1), rng.choice(["add", "replace"]))
        else:
            steps = [rng.choice([1, 1, 1, 2, -1]) for _ in range(2)]
            counts = [
                rng.choice([1, rng.randint(1, side // abs(s)), side // abs(s)]) for s in steps
            ]
            here, there = window(counts, steps), window(counts, steps)
            part = views.strided_slice(any_value(), there, steps, counts)
            part = part + views.strided_slice(x, here, steps, counts) if kind == 2 else part
            new = views.place(x, part, here, steps)
        latest[n] = new
        versions.append(new)
    overwrites = [n for n in range(3) if latest[n] is not inputs[n]]
    returned = [any_value() for _ in range(rng.randrange(2))]
    return Graph(inputs, [*returned, *(latest[n] for n in overwrites)]), overwrites


def check_random_writes(rng, side, guarded=False, **options):
    graph, overwrites = random_writes(rng, side)
    with (
        pytest.MonkeyPatch.context() as patch,
        guard_pages() if guarded else contextlib.nullcontext(),
    ):
        patch.setattr(updates, "SMALLEST_UPDATED", rng.choice([0, 0, 1 << 30]))
        arrays = [numbers(side, side, seed=n) for n in range(3)]
        assert_overwrites(graph, overwrites, arrays, **options)


@settings(max_examples=25)
@given(st.randoms(note_method_calls=False, use_true_random=True), st.sampled_from([5, 19, 271]))
def test_random_writes_give_the_pure_graphs_values(rng, side):
    check_random_writes(rng, side, guarded=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_more_random_writes(seed):
    check_random_writes(random.Random(seed), (5, 19, 271)[seed % 3], fuse=seed % 10 > 0)


def jacobi(u):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) // 4


def lopsided(u):
    u[3:, 1:] -= u[:-3, :-1] + u[2:-1, 1:]


def every_other_row(u):
    u[2:-3:2] = u[:-5:2] - u[5::2][: len(u[2:-3:2])]


def backwards(u):
    v = u[::-1]
    v[1:, ::-1] += v[:-1]


def along_rows(u):
    u[:, 1:] -= u[:, :-1]


def mirrored(u):
    u[1:] = u[:-1][::-1] + u[1:]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "stencil", [jacobi, lopsided, every_other_row, backwards, along_rows, mirrored]
)
def test_a_large_stencil_reads_only_old_values(stencil, order):
    with guard_pages():
        jitted = tw.jit(stencil, threads=3)
        for shape in (613, 601), (647, 599), (14, 9), (35, 1001):
            found = np.array(numbers(*shape), order=order)
            stencil(wanted := found.copy())
            jitted(found)
            np.testing.assert_array_equal(found, wanted)


def test_a_large_stencil_has_no_copy_of_its_array():
    executable, _ = tw.jit(jacobi).prepared((u := numbers(1201, 601),), {})
    [part] = executable.first.plan.layout.parts
    assert sum(map(max, part.work.code.bays)) < u.nbytes / 8
