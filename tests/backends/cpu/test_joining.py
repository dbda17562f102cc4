"""Loops and branches in the table of steps, against the reference interpreter."""

import contextlib
import itertools
import random
import signal

import numpy as np
import pytest

from tensorweld import InputError
from tensorweld.backends.cpu.backend import CpuBackend
from tensorweld.ir.checks import SizeMismatch, require_at_most
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, TensorType, as_tensor, constant, placeholder
from tensorweld.ir.size import minimum, symbol
from tensorweld.ops import control, host, indexing, maps, reductions, views
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tensorweld.plan.backend import Backend
from tests.guards import guard_pages

N, TRIPS = symbol("n"), symbol("trips")
LONG = 70_001


@pytest.fixture(autouse=True)
def without_nests(monkeypatch):
    monkeypatch.setattr("tensorweld.fusion.partition.as_nest", lambda *_, **__: None)


def inputs(count, dtype="int64"):
    """Arrays of one length, and one whose length is the number of trips."""
    arrays = [placeholder(f"x{n}", dtype, ("n",)) for n in range(count)]
    return arrays, placeholder("steps", "int64", ("trips",))


def part(x, start, count):
    return views.narrow(x, 0, start, count)


def write(x, start, values):
    return views.place(x, values, [start], [1])


def element(x, position):
    return views.reshape(part(x, position, 1), ())


def choose(condition, then, otherwise):
    drafts = [control.draft([], build) for build in (then, otherwise)]
    captured = list(dict.fromkeys(x for draft in drafts for x in draft.captured))
    arms = dict(zip(("then", "otherwise"), (x.close(captured) for x in drafts), strict=True))
    shapes = tuple(x.shape for x in drafts[0].outputs)
    return list(control.branch.apply(condition, *captured, **arms, shapes=shapes))


def compiled(arrays, steps, outputs, overwrites=(), is_native=True):
    graph = Graph([*arrays, steps], outputs, typical={"n": LONG, "trips": 9})
    executable = compile_graph(graph, Options(), cached=False, overwrites=overwrites)
    assert bool(executable.first.plan.sole_routine) == is_native
    return executable


def assert_agrees(executable, length, trips):
    graph, rng = executable.source, np.random.default_rng(trips)
    arrays = [rng.integers(-99, 99, length).astype(x.dtype.numpy) for x in graph.inputs[:-1]]
    arrays.append(rng.integers(0, length, trips))
    wanted, own = interpret(graph, arrays), [x.copy() for x in arrays]
    overwrites = executable.first.plan.layout.overwrites
    found = [*executable.run(own), *(own[n] for n in overwrites)]
    for n in set(range(len(arrays))) - set(overwrites):
        np.testing.assert_array_equal(own[n], arrays[n])
    for result, expected in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    assert not any(itertools.starmap(np.may_share_memory, itertools.combinations(found, 2)))


def random_statements(rng, state, numbers, names, depth):
    state = list(state)

    def block(state, *more):
        return random_statements(rng, state, [*numbers, *more], names, depth - 1)

    for _ in range(rng.randint(1, 3)):
        target, a, b = rng.randrange(len(state)), rng.choice(state), rng.choice(state)
        at = minimum(sum(numbers) * 3 // 2 + 1, 20)
        match rng.choice(
            ["map", "stencil", "part", "gather", "swap", "alias"] + ["loop", "if"] * 2 * depth
        ):
            case "map":
                state[target] = a * 3 + b
            case "stencil":
                state[target] = write(state[target], 1, part(a, 0, N - 2) + part(a, 2, N - 2) * 3)
            case "part":
                state[target] = write(state[target], at, part(a, at + 1, 7) + 1)
            case "gather":
                state[target] = a + indexing.take(b, maps.abs(element(a, at)) & 15, 0)
            case "swap":
                rng.shuffle(state)
            case "alias":
                state[target] = a
            case "loop":
                trips = rng.choice([TRIPS, TRIPS - 1, 5, *numbers[-1:]])
                state = control.counted_loop(next(names), trips, lambda i, s: block(s, i), state)
            case "if":
                arms = [
                    lambda s=state: block(s),
                    rng.choice([state.copy, lambda s=state: block(s)]),
                ]
                state = choose(maps.less(element(a, at) & 2, 1), *arms)
    return state


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 30))]
)
def test_random_programs(seed, monkeypatch):
    rng, (arrays, steps) = random.Random(seed), inputs(3)
    names = (f"i{n}" for n in itertools.count())
    outputs = control.counted_loop(
        "t",
        TRIPS,
        lambda t, state: random_statements(rng, state, [t], names, 2 - seed % 2),
        random_statements(rng, arrays, [], names, 1),
    )
    if by_python := seed % 4 == 3:
        monkeypatch.setattr(CpuBackend, "join", Backend.join)
    with guard_pages() if seed % 3 == 1 else contextlib.nullcontext():
        executable = compiled(arrays, steps, outputs, range(rng.randint(0, 3), 3), not by_python)
    for length, trips in ((31, 0), (37, 1), (LONG, 2), (1001, 5)):
        assert_agrees(executable, length, trips)


@pytest.mark.parametrize("is_conditional", [False, True])
def test_a_time_loop_works_in_the_memory_of_its_arguments(is_conditional):
    def step(t, state):
        def advance():
            return [write(v, 1, part(u, 0, N - 2) - part(u, 2, N - 2))]

        u, v = state
        [new] = (
            choose(maps.less(element(u, t), 50), advance, lambda: [v])
            if is_conditional
            else advance()
        )
        return [new, u]

    arrays, steps = inputs(2)
    executable = compiled(arrays, steps, control.counted_loop("t", TRIPS, step, arrays), (0, 1))
    for trips in (4, 5):
        assert_agrees(executable, LONG, trips)
    plan, given = executable.first.plan, [np.ones(30_001, np.int64) for _ in range(3)]
    sizes = plan.bind([*given[:2], given[2][:5]])
    assert sum(map(max, plan.sole_routine.bind(sizes.values).bays)) < 30_001


def test_state_is_updated_in_place_around_a_host_step_too():
    def step(t, state):
        found = host.nonzero(maps.less(part(state[0], 0, 9), 0), count="found")
        total = reductions.sum(reductions.cumsum(found, 1))
        return [write(state[1], t, views.reshape(total, (1,))), state[0]]

    arrays, steps = inputs(2)
    outputs = control.counted_loop("t", TRIPS, step, [arrays[0] + 1, arrays[1]])
    executable = compiled(
        arrays, steps, [views.reshape(outputs[0], (N, 1)), outputs[1]], (1,), False
    )
    for trips in (0, 3, 4):
        assert_agrees(executable, LONG, trips)


def test_sizes_are_checked_only_in_a_body_that_runs():
    def step(t, state):
        require_at_most(t + 40, N, "the window must fit")
        return [write(state[0], t, part(state[0], 40, N - 40 - TRIPS + 1) * 2)]

    arrays, steps = inputs(1)
    executable = compiled(arrays, steps, control.counted_loop("t", TRIPS, step, arrays))
    assert_agrees(executable, 3, 0)
    assert_agrees(executable, 47, 8)
    with pytest.raises(SizeMismatch, match="n is 3"):
        executable.run([np.ones(3, np.int64), np.ones(1, np.int64)])


def test_a_size_from_data_moves_an_offset_and_is_checked():
    def step(t, state):
        start = host.measure(element(steps, t), names=("start",))
        require_at_most(start.shape[0] + 1, N, "it must lie inside")
        sources.append(start)
        return [state[0] + element(state[0], start.shape[0])]

    (arrays, steps), sources = inputs(1), []
    number, state = Tensor(TensorType(DType.INT64, ())), [Tensor(arrays[0].type)]

    def build():
        sources.append(host.measure(number, names=("t",)))
        return [constant(True), *step(symbol("t"), state)]

    body = control.draft([number, *state], build, sources)
    outputs = control.loop.apply(
        *(as_tensor(TRIPS, None), constant(True), *arrays, *body.captured),
        body=body.close(body.captured),
        carried=1,
        shapes=((N,),),
    )
    executable = compiled(arrays, steps, outputs)
    assert_agrees(executable, 101, 7)
    with pytest.raises(SizeMismatch, match="start is 9"):
        executable.run([np.ones(9, np.int64), np.array([1, 2, 9, 3])])
    with pytest.raises(InputError, match="-2"):
        executable.run([np.ones(9, np.int64), np.array([1, -2])])


def test_a_bad_index_leaves_no_made_up_values_with_the_caller():
    def step(t, state):
        return [views.flip(state[0], 0) + indexing.take(state[0], element(steps, t), 0)]

    arrays, steps = inputs(1)
    executable = compiled(arrays, steps, control.counted_loop("t", TRIPS, step, arrays), (0,))
    for good in (1, 2):
        x = np.ones(LONG, np.int64)
        with pytest.raises(InputError, match="Index 99999"):
            executable.run([x, np.array([0] * good + [99_999, 0])])
        assert set(x) <= {2**trip for trip in range(good + 1)}


@pytest.mark.parametrize("does_work", [False, True])
@pytest.mark.linux
def test_an_endless_loop_stops_at_a_signal(does_work):
    def step(t, state):
        return [state[0] * 3 + 1, state[1]] if does_work else state[::-1]

    def interrupt(*_):
        raise KeyboardInterrupt

    arrays, steps = inputs(2)
    executable = compiled(arrays, steps, control.counted_loop("t", TRIPS * 2**61, step, arrays))
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            executable.run([np.ones(LONG, np.int64), np.ones(LONG, np.int64), np.ones(1, np.int64)])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert_agrees(executable, 5, 0)
