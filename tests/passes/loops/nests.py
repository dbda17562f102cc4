"""Loops built by hand, and seeded random nests of reads and writes at affine places."""

import itertools
import random

import numpy as np

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor, as_tensor, constant, placeholder
from tensorweld.ir.size import symbol
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.bodies import branch_of, drafted, is_control, loop_of, with_checks

_names = itertools.count()


def loop(trips, step, *initial):
    """The state after `step(i, *state)` for each `i`, with its ranges taken to be inside."""
    name, number = f"i{next(_names)}", Tensor(constant(0, DType.INT64).type)
    state = [Tensor(x.type) for x in initial]

    def build(scope):
        scope.measure(number, name)
        after = step(symbol(name), *state)
        return [constant(True), *([after] if isinstance(after, Tensor) else after)]

    body = drafted([number, *state], build)
    results = loop_of(trips, None, initial, body, [x.shape for x in initial])
    return results[0] if len(results) == 1 else results


def branch(condition, then, otherwise):
    arms = [drafted([], lambda scope, arm=arm: arm()) for arm in (then, otherwise)]
    return branch_of(condition, arms, [x.shape for x in arms[0].outputs])


def at(x, *index):
    return views.reshape(views.strided_slice(x, index, [1] * x.rank, [1] * x.rank), ())


def put(x, index, value):
    return views.place(x, views.reshape(value, [1] * x.rank), index, [1] * x.rank)


def graph_of(inputs, outputs, nonempty=(), **typical):
    guards = [Check(1, size, False, "", "") for size in nonempty]
    return with_checks(Graph(inputs, outputs, typical=typical), guards)


def controls_in(graph):
    found = [node for node in graph.nodes if is_control(node)]
    bodies = [x for node in found for x in node.attrs.values() if isinstance(x, Graph)]
    return found + [node for body in bodies for node in controls_in(body)]


class RandomNest:
    """Every index is inside while `n` and `m` are at most 4. Values stay small whole numbers."""

    SIDE = 40

    def __init__(self, seed, dtype=DType.INT64):
        self.random, self.dtype = random.Random(seed), dtype
        side, sizes = self.SIDE, [symbol("n"), symbol("m")]
        shapes = [(side,), (side, side), (), (side,)]
        self.state = [placeholder(f"x{n}", dtype, shape) for n, shape in enumerate(shapes)]
        self.picks = placeholder("picks", DType.INT64, [side])
        sized = [placeholder(f"of_{size}", dtype, [size]) for size in sizes]
        self.trips = [*sizes, *sizes, 3, sizes[0] - 1]
        outputs = self.nest(self.state, [], depth=self.random.choice([0, 0, 1, 2]))
        nonempty = [size for size in sizes if self.random.random() < 0.7]
        self.least = [int(size in nonempty) for size in sizes]
        self.graph = graph_of([*self.state, self.picks, *sized], outputs, nonempty)

    def arrays(self, seed):
        rng = np.random.default_rng(seed)
        shapes = [x.shape for x in self.state] + [(rng.integers(low, 5),) for low in self.least]
        *state, n, m = (rng.integers(-3, 4, shape).astype(self.dtype.numpy) for shape in shapes)
        return [*state, rng.integers(-3, 3, self.SIDE), n, m]

    def nest(self, state, counters, depth):
        choice = self.random.choice
        ragged = [size for i in counters for size in (i, 4 - i)]
        trips = choice(ragged if ragged and self.random.random() < 0.3 else self.trips)

        def step(i, *state):
            inside = [*counters, i]
            statements = [self.statement] * choice([0, 0, 1] if depth else [1, 1, 2, 3])
            statements += [lambda *args: self.nest(*args, depth - 1)] * bool(depth)
            self.random.shuffle(statements)
            for statement in statements:
                state = statement(list(state), inside)
            return state

        return list(loop(trips, step, *state))

    def position(self, counters):
        choice = self.random.choice
        i, j = choice(counters[-2:]), choice(counters)
        usual = [i, i, i, i + 1, 2, 2 * i, 2 * i + 1, 6 - i, i + 5]
        rare = [i + j, 4 * j + i, i // 2, (i + 1) % 3, j * symbol("m") + i, i + j + 1, i * i]
        return choice(usual if self.random.random() < 0.75 else rare)

    def part(self, x, counters, count):
        """One element, or `count` along some axis."""
        counts, steps = [1] * x.rank, [1] * x.rank
        starts = [self.position(counters) for _ in x.shape]
        if x.rank and count != 1:
            axis = self.random.randrange(x.rank)
            counts[axis], steps[axis] = count, self.random.choice([1, 1, 2, -1])
            starts[axis] += 4 * (steps[axis] < 0)
        return starts, steps, counts

    def read(self, state, counters, count=1):
        x = self.random.choice(state)
        part = views.strided_slice(x, *self.part(x, counters, count))
        return views.reshape(part, [count] if x.rank and count != 1 else [])

    def value(self, state, counters, count=1):
        first, second = (self.read(state, counters, count) for _ in range(2))
        options = [
            lambda: first,
            lambda: first - second,
            lambda: self.tame(first * second),
            lambda: first + maps.cast(as_tensor(self.position(counters), DType.INT64), self.dtype),
            lambda: reductions.sum(self.read(state, counters, 3)),
            lambda: indexing.take(state[-1], at(self.picks, self.position(counters)), 0),
        ]
        return self.random.choice(options)()

    def tame(self, x):
        return maps.minimum(maps.maximum(x, -9), 9)

    def statement(self, state, counters):
        choice, chance = self.random.choice, self.random.random
        # Mostly read what the nest does not write, or nearly every loop would be sequential.
        sources = state if chance() < 0.4 else self.state
        if chance() < 0.2:
            condition = self.value(sources, counters) > 0
            arms = [lambda: self.statement(list(state), counters), lambda: state]
            return list(branch(condition, arms[0], choice(arms)))
        n = self.random.randrange(len(state))
        x = state[n]
        count = choice([1, 1, 1, 2, counters[-1] + 1 if chance() < 0.2 else 3]) if x.rank else 1
        value = self.value(sources, counters, count)
        change = choice(
            [
                lambda old: value,
                lambda old: value,
                lambda old: old + value,
                lambda old: value + old,
                lambda old: old - value,
                lambda old: value - old,
                lambda old: maps.maximum(old, value),
                lambda old: maps.where(old < value, value, old),
                lambda old: maps.where(old < value, old, value),
                lambda old: maps.where(value < 0, old + 1, old),
            ]
        )
        if x.rank == 1 and count == 1 and chance() < 0.2:
            pick = at(self.picks, self.position(counters))
            state[n] = indexing.scatter(x, change(indexing.take(x, pick, 0)), [pick], (None,))
        elif x.rank:
            starts, steps, counts = self.part(x, counters, count)
            old = views.strided_slice(x, starts, steps, counts)
            old = views.reshape(old, [count] * (count != 1))
            new = views.broadcast_to(change(old), old.shape)
            state[n] = views.place(x, views.reshape(new, counts), starts, steps)
        else:
            state[n] = change(x)
        return state
