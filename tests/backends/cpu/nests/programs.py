"""Seeded random graphs of loops, branches and writes, in integers so that they are exact."""

import itertools
import random

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor, TensorType, as_tensor, constant, placeholder
from tensorweld.ir.size import maximum, minimum, provably_at_most, symbol
from tensorweld.ops import control, host, indexing, maps, matmul, reductions, views

N, INT64 = symbol("n"), DType.INT64


def part(x, starts, shape):
    return views.strided_slice(x, starts, [1] * x.rank, shape)


def put(x, value, starts):
    return views.place(x, value, starts, [1] * x.rank)


class Program:
    """Its state is two square matrices, two vectors and a number. Each index is below `n`."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), itertools.count()
        shapes = [(N, N), (N, N), (N,), (N,), ()]
        inputs = [placeholder(f"x{n}", INT64, shape) for n, shape in enumerate(shapes)]
        self.fixed, self.sources = inputs[1], []
        state = self.block(self.loop(self.block(inputs, [], 0, 0), [], 2), [], 1, 0)
        self.overwrites = sorted(self.random.sample(range(4), self.random.randint(0, 3)))
        returned = [x for n, x in enumerate(state) if n not in self.overwrites]
        outputs = [*returned, *(state[n] for n in self.overwrites)]
        typical = {"n": self.random.choice([9, 9, 170])}
        self.graph = Graph(inputs, outputs, size_sources=self.sources, typical=typical)

    def arrays(self, n):
        rng = np.random.default_rng(n)
        return [np.asarray(rng.integers(-9, 9, (n,) * x.rank)) for x in self.graph.inputs]

    def block(self, state, indices, depth, fewest=1):
        for _ in range(self.random.randint(fewest, 3)):
            if depth and self.random.random() < 0.4:
                state = self.random.choice([self.loop, self.loop, self.branch])(
                    state, indices, depth - 1
                )
            else:
                state = self.statement(list(state), indices)
        return state

    def subgraph(self, parameters, build):
        outer, self.sources = self.sources, []
        draft = control.draft(parameters, build, self.sources)
        self.sources = outer
        return draft

    def measured(self, x):
        self.sources.append(host.measure(x, names=(name := f"i{next(self.names)}",)))
        return symbol(name)

    def loop(self, state, indices, depth):
        first = self.random.choice([0, 0, 1, self.index(indices), self.index(indices) + 1])
        first = 0 if provably_at_most(N, first) else first
        trips = maximum(self.random.choice([N, N, self.index(indices)]) - first, 0)
        number, inner = Tensor(TensorType(INT64, ())), [Tensor(x.type) for x in state]
        kept = {n for n in range(5) if self.random.random() < 0.45}
        carried = [n for n in range(5) if n not in kept] or [0]

        def build():
            i = first + self.measured(number)
            i = N - 1 - i if self.random.random() < 0.2 else i
            before = [inner[n] if n in carried else x for n, x in enumerate(state)]
            after = self.block(before, [*indices, i, i], depth)
            going = self.condition(after, [i]) if self.random.random() < 0.15 else constant(True)
            return [going, *(after[n] for n in carried)]

        body = self.subgraph([number, *(inner[n] for n in carried)], build)
        results = control.loop.apply(
            as_tensor(trips, INT64),
            constant(True),
            *(state[n] for n in carried),
            *body.captured,
            body=body.close(body.captured),
            carried=len(carried),
            shapes=tuple(state[n].shape for n in carried),
        )
        return [results[carried.index(n)] if n in carried else x for n, x in enumerate(state)]

    def branch(self, state, indices, depth):
        condition = self.condition(state, indices)
        arms = [self.subgraph([], lambda n=n: self.block(state, indices, depth, n)) for n in (1, 0)]
        captured = list(dict.fromkeys(x for arm in arms for x in arm.captured))
        then, otherwise = (arm.close(captured) for arm in arms)
        shapes = tuple(x.shape for x in state)
        return control.branch.apply(
            condition, *captured, then=then, otherwise=otherwise, shapes=shapes
        )

    def condition(self, state, indices):
        return maps.not_equal(self.scalar(state, indices) & 3, 0)

    def index(self, indices):
        i = self.random.choice(indices[-3:] or [0, N - 1])
        return self.random.choice([i] * 5 + [0, N - 1, maximum(i - 1, 0), minimum(i + 1, N - 1)])

    def data_index(self, state, indices):
        return maps.fmod(self.scalar(state, indices), N)

    def scalar(self, state, indices):
        matrix, vector = self.random.choice(state[:2]), self.random.choice(state[2:4])
        i, j = self.index(indices), self.index(indices)
        match self.random.randrange(9):
            case 0:
                return state[4]
            case 1:
                return reductions.sum(self.vector(state, indices, self.span(state, indices)[1]))
            case 2:
                return indexing.take(vector, self.data_index(state, indices), 0)
            case 3:
                return (
                    self.scalar(state, indices) * 3
                    + self.scalar(state, indices)
                    + as_tensor(i, INT64)
                )
            case 4 | 5:
                return views.reshape(part(vector, [i], [1]), ())
        return views.reshape(part(matrix, [i, j], [1, 1]), ())

    def span(self, state, indices):
        i = self.index(indices)
        if self.random.random() < 0.1:
            i = self.measured(maps.abs(self.data_index(state, indices)))
        return self.random.choice([(0, N), (0, N), (0, i), (i, N - i), (i + 1, N - i - 1)])

    def vector(self, state, indices, count):
        matrix = self.random.choice([*state[:2], self.fixed])
        i, start = self.index(indices), self.random.choice([0, N - count])
        match self.random.randrange(10):
            case 0:
                return views.reshape(part(matrix, [start, i], [count, 1]), [count])
            case 1 | 2:
                return views.reshape(part(matrix, [i, start], [1, count]), [count])
            case 3:
                return self.vector(state, indices, count) * self.scalar(state, indices)
            case 4 | 5:
                return self.vector(state, indices, count) - self.vector(state, indices, count)
            case 6:
                block = part(matrix, [start, 0], [count, N])
                block = self.random.choice([block, views.flip(block, 1)])
                return matmul.matmul(block, self.random.choice(state[2:4]))
            case 7:
                how = self.random.choice([reductions.cumsum, indexing.sort, views.flip])
                return how(self.vector(state, indices, count), 0)
        return part(self.random.choice(state[2:4]), [start], [count])

    def statement(self, state, indices):
        m, v = self.random.randrange(2), self.random.randrange(2, 4)
        i, j = self.index(indices), self.index(indices)
        start, count = self.span(state, indices)
        scalar, vector = self.scalar(state, indices), self.vector(state, indices, count)
        match self.random.randrange(13):
            case 0:
                state[4] = state[4] + scalar
            case 1:
                state[m], state[1 - m] = state[1 - m], state[m]
            case 2:
                state[v], state[5 - v] = self.vector(state, indices, N), state[v]
            case 3:
                state[v] = put(state[v], vector, [start])
            case 4:
                state[v] = put(state[v], views.reshape(scalar, [1]), [i])
            case 5:
                state[m] = put(state[m], views.reshape(vector, [count, 1]), [start, j])
            case 6 | 7:
                state[m] = put(state[m], views.reshape(vector, [1, count]), [i, start])
            case 8:
                column, row = part(state[m], [0, j], [N, 1]), part(state[m], [i, 0], [1, N])
                state[m] = maps.minimum(state[m], column + row)
            case 9:
                where, how = self.data_index(state, indices), self.random.choice(["add", "replace"])
                state[m] = indexing.scatter(state[m], vector, [where], (None, 0), how)
            case 10:
                places = maps.fmod(self.vector(state, indices, count), N)
                state[v] = indexing.scatter(state[v], vector, [places], (None,), "add")
            case _:
                state[m] = put(state[m], views.reshape(scalar, [1, 1]), [i, j])
        return state
