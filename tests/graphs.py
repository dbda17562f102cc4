"""Seeded random graphs, and the comparison of their native run with the reference."""

import random

import numpy as np

from tensorweld.errors import InputError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind, Op, constant, placeholder
from tensorweld.ir.size import (
    evaluate,
    evaluate_shape,
    maximum,
    minimum,
    provably_nonnegative,
    symbol,
)
from tensorweld.ops import conv, indexing, maps, matmul, reductions, regions, views, windows
from tensorweld.ops.mixing import mix
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph

SIZES = [0, 1, 1, 2, 3, 3, 4, 5, 7, 8, 13, 16, 19, 33, 70]
_MOST_ELEMENTS = 60_000
_EXACT_LIMIT = 64
_INDEX_TYPES = [DType.INT32, DType.INT64] * 2 + [DType.INT8, DType.UINT16, DType.UINT64]
_ON_HOST = Op("on_host", Kind.HOST, lambda x: x.type, np.flip)


def slice_bounds(size, start, stop, step):
    """The first position and the count of a Python slice.

    A symbolic bound counts from the end if it is provably not positive, else from the front.
    """
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def resolve(bound, default):
        """The bound clamped at both ends, at the low one only, and at the high one only."""
        if bound is None:
            return default, default, default
        if bound != 0 and provably_nonnegative(-bound):
            clamped = maximum(bound + size, low)
            return clamped, clamped, bound + size
        clamped = minimum(bound, high)
        return clamped, bound, clamped

    first, *firsts = resolve(start, low if step > 0 else high)
    _, *ends = resolve(stop, high if step > 0 else low)
    # The other two clamps matter only to an empty slice, and would make its size a longer formula.
    distance, stride = (ends[1] - firsts[0], step) if step > 0 else (firsts[1] - ends[0], -step)
    return first, (maximum(distance, 0) + stride - 1) // stride


def small_numbers(rng, dtype, shape):
    """Whole numbers, so that sums of any order are exact and results can be compared exactly."""
    low = -3 if dtype.is_float or dtype.is_signed else 0
    high = 2 if dtype is DType.BOOL else 4
    return rng.integers(low, high, shape).astype(dtype.numpy)


_REALS = [dtype for dtype in DType if not dtype.is_complex]


class RandomGraph:
    """Grows a graph by applying random ops to values that it already has."""

    def __init__(self, seed, steps=10):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.symbols = {name: self.random.choice(SIZES) for name in "ab"}
        self.dtype = self.random.choice([DType.FLOAT32] * 8 + _REALS)
        self.inputs, self.arrays, self.indexed = [], [], {}
        self.values = [self.fresh([self.size() for _ in range(self.random.randint(0, 4))])]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        moves += [self.move_binary] * 3 + [self.move_reduce, self.move_matmul]
        for _ in range(steps):
            result = self.random.choice(moves)(self.pick())
            if result is not None and self.value_of(result.size) <= _MOST_ELEMENTS:
                self.values.append(result)
        outputs = [self.values[-1], *self.random.choices(self.values, k=self.random.randint(0, 2))]
        sizes = placeholder("sizes", DType.BOOL, ["a", "b"])
        self.graph = Graph([*self.inputs, sizes], outputs)
        self.arrays.append(np.zeros(list(self.symbols.values()), bool))

    def at_other_sizes(self):
        """Inputs for other values of the symbols, or None if the graph does not take them."""
        symbols = {name: self.random.choice(SIZES) for name in self.symbols}
        if not all(check.holds(symbols) for check in self.graph.checks):
            return None
        if any(evaluate(x.size, symbols) > _MOST_ELEMENTS * 5 for x in self.values + self.inputs):
            return None
        arrays = []
        for x in self.graph.inputs:
            shape = evaluate_shape(x.shape, symbols)
            if x in self.indexed:
                arrays.append(self.index_array(x.dtype, evaluate(self.indexed[x], symbols), shape))
            else:
                arrays.append(small_numbers(self.rng, x.dtype, shape))
        return arrays

    def value_of(self, size):
        return evaluate(size, self.symbols)

    def size(self):
        return self.random.choice([*SIZES, *SIZES[1:], *map(symbol, "aabb")])

    def pick(self):
        return self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)

    def fresh(self, shape, dtype=None, array=None):
        dtype, shape = dtype or self.dtype, list(shape)
        while (
            np.prod([self.value_of(size) for size in shape]) > _MOST_ELEMENTS * 5
            and not self.inputs
        ):
            shape.pop()
        if array is None:
            array = small_numbers(self.rng, dtype, [self.value_of(size) for size in shape])
        if self.inputs and all(isinstance(n, int) for n in shape) and self.random.random() < 0.4:
            return constant(array)
        self.inputs.append(placeholder(f"x{len(self.inputs)}", dtype, shape))
        self.arrays.append(array)
        return self.inputs[-1]

    def partner(self, x):
        def fits(y):
            pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
            return y.dtype is x.dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.random.random() < 0.6:
            return self.random.choice([y for y in self.values if fits(y)])
        shape = [size if self.random.random() < 0.7 else 1 for size in x.shape]
        return self.fresh(shape[self.random.randint(0, x.rank) :], x.dtype)

    def tame(self, x):
        """Keep magnitudes where every float type, and every sum of them, is exact."""
        if not x.dtype.is_float:
            return x
        return maps.maximum(maps.minimum(x, _EXACT_LIMIT // 8), -_EXACT_LIMIT // 8)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def move_binary(self, x):
        ops = [maps.maximum, maps.minimum]
        ops += [] if x.dtype is DType.BOOL else [maps.add, maps.sub, maps.mul, maps.fmod]
        ops += [] if x.dtype.is_float else [maps.and_, maps.or_, maps.xor]
        ops += [maps.quotient, maps.shift_left, maps.shift_right] if x.dtype.is_integer else []
        return self.tame(self.random.choice(ops)(x, self.partner(x)))

    def move_where(self, x):
        y = self.partner(x)
        test = self.random.choice([maps.less, maps.less_equal, maps.equal, maps.not_equal])
        return maps.where(test(x, y), y, x)

    def move_cast(self, x):
        dtype = self.random.choice(_REALS)
        if x.dtype.is_float and dtype.is_integer:  # NaN and negative values have no fixed result.
            x = maps.where(x > 0, x, 0)
        return self.tame(maps.cast(x, dtype))

    def move_reduce(self, x):
        axes = [axis for axis in range(x.rank) if self.random.random() < 0.45]
        how = self.random.choice([reductions.max, reductions.min] + [reductions.sum] * 2)
        how = reductions.max if x.dtype is DType.BOOL else how
        return self.tame(how(x, axes, keepdims=self.random.random() < 0.6))

    def move_matmul(self, x):
        if x.rank < 2 or x.dtype is DType.BOOL:
            return None
        batch = [size if self.random.random() < 0.7 else 1 for size in x.shape[:-2]]
        batch = batch if self.random.random() < 0.4 else []
        if self.random.random() < 0.25:
            return self.tame(x @ views.matrix_transpose(x))
        if self.random.random() < 0.3:
            right = views.matrix_transpose(self.fresh([*batch, self.size(), x.shape[-1]], x.dtype))
        else:
            right = self.fresh([*batch, x.shape[-1], self.size()], x.dtype)
        return matmul.widening_matmul(x, right) if x.dtype is DType.INT16 else self.tame(x @ right)

    def move_transpose(self, x):
        return views.transpose(x, self.random.sample(range(x.rank), x.rank))

    def move_reshape(self, x):
        shape = list(x.shape)
        if x.rank > 1 and self.random.random() < 0.7:
            at = self.random.randrange(x.rank - 1)
            pair = shape[at : at + 2]
            shape[at : at + 2] = self.random.choice([[pair[0] * pair[1]], pair[::-1]])
        elif x.rank and isinstance(size := shape[at := self.axis(x)], int):
            factor = self.random.choice([n for n in (1, 2, 3, 4, 5, 8) if size % n == 0])
            shape[at : at + 1] = size // factor, factor
        return views.reshape(x, shape)

    def move_broadcast(self, x):
        return views.broadcast_to(x, [self.size() if size == 1 else size for size in (1, *x.shape)])

    def move_slice(self, x):
        if not x.rank:
            return None
        axis, step = self.axis(x), self.random.choice([1, 1, 2, 3, 7, -1, -2])
        start, stop = self.random.choices([None, None, 0, 1, 3, -1, -4, 20], k=2)
        return views.narrow(x, axis, *slice_bounds(x.shape[axis], start, stop, step), step)

    def move_pad(self, x):
        return views.pad(x, [self.random.choices([0, 0, 0, 1, 3], k=2) for _ in x.shape], 1)

    def move_concat(self, x):
        alike = [y for y in self.values if y.type == x.type]
        parts = [x, *self.random.choices(alike, k=self.random.randint(1, 3))]
        if x.rank and self.random.random() < 0.7:
            return views.concat(parts, self.axis(x))
        return views.stack(parts, self.random.randint(0, x.rank))

    def index_array(self, dtype, size, shape):
        size = min(max(size, 1), dtype.highest)
        return self.rng.integers(-size * dtype.is_signed, size, shape).astype(dtype.numpy)

    def indices(self, size, shape):
        dtype = self.random.choice(_INDEX_TYPES)
        array = self.index_array(dtype, self.value_of(size), [self.value_of(n) for n in shape])
        self.indexed[index := self.fresh(shape, dtype, array)] = size
        return index

    def move_take(self, x):
        if not x.rank or not self.value_of(x.shape[axis := self.axis(x)]):
            return None
        if self.random.random() < 0.3:
            return indexing.take_along_axis(x, self.indices(x.shape[axis], x.shape), axis)
        index = self.indices(x.shape[axis], [self.size()])
        return indexing.take(x, index, axis, clamp=self.random.random() < 0.3)

    def move_position(self, x):
        if not x.rank:
            return None
        return reductions.argmax(x, self.axis(x), keepdims=self.random.random() < 0.5)

    def move_place(self, x):
        if not x.rank:
            return None
        axis, step = self.axis(x), self.random.choice([1, 2, 3, -1, -2])
        start, count = slice_bounds(x.shape[axis], self.random.choice([None, 1, -2]), None, step)
        part = self.fresh([count if n == axis else size for n, size in enumerate(x.shape)], x.dtype)
        starts = [start if n == axis else 0 for n in range(x.rank)]
        return views.place(x, part, starts, [step if n == axis else 1 for n in range(x.rank)])

    def sliding(self, sizes):
        """Arguments for windows that fit these sizes: kernel, strides, pads and dilations."""
        kernel, strides, dilations = (
            self.random.choices(among, k=len(sizes))
            for among in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
        )
        pads = [
            (self.random.randint(0, 2), max(windows.span(taps, dilation) - self.value_of(size), 1))
            for size, taps, dilation in zip(sizes, kernel, dilations, strict=True)
        ]
        return kernel, strides, pads, dilations

    def move_window(self, x):
        if not 0 < x.rank < 5 or x.dtype is DType.BOOL:
            return None
        sizes = x.shape[-self.random.randint(1, 2) :]
        sliding = windows.Sliding.over(sizes, *self.sliding(sizes))
        taps = windows.window(x, sliding, fill=1)
        if self.random.random() < 0.3:
            return self.tame(windows.overlap_add(taps, sliding, sizes))
        return reductions.max(taps, range(x.rank, taps.rank)) if x.rank > 2 else taps

    def move_conv(self, x):
        if x.rank not in (3, 4) or x.dtype is DType.BOOL or x.shape[1] not in SIZES[1:]:
            return None
        groups = self.random.choice([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
        kernel, *geometry = self.sliding(x.shape[2:])
        outputs = groups * self.random.choice([1, 2, 5, 19][: 4 if groups < 3 else 2])
        weight = self.fresh([outputs, x.shape[1] // groups, *kernel], x.dtype)
        return self.tame(conv.conv(x, weight, None, *geometry, groups))

    def move_mix(self, x):
        if not x.rank or x.dtype.widened is not x.dtype or not x.dtype.is_float:
            return None
        if (count := x.shape[axis := self.axis(x)]) not in range(1, 6):
            return None
        rows = self.rng.integers(-2, 3, (self.random.randint(1, 4), count)).astype(float)
        return self.tame(mix(x, matrix=tuple(map(tuple, rows.tolist())), axis=axis))

    def move_border(self, x):
        if self.random.random() < 0.5:
            return _ON_HOST(x)
        with regions.lowering_blocks(regions.FusionPolicy.DIRECT):
            return regions.block(lambda x, y: self.move_reduce(maps.maximum(x, y)))(
                x, self.partner(x)
            )

    def move_scatter(self, x):
        if not x.rank or not self.value_of(x.shape[axis := self.axis(x)]):
            return None
        shape = [self.size() if other == axis else size for other, size in enumerate(x.shape)]
        index, updates = self.indices(x.shape[axis], shape), self.fresh(shape, x.dtype)
        how = self.random.choice(["replace", "add", "maximum"])
        return self.tame(
            indexing.scatter(x, updates, [index], indexing.along_axis(x.rank, axis), how)
        )

    def move_order(self, x):
        if not x.rank or x.dtype is DType.BOOL:
            return None
        return self.tame(self.random.choice([reductions.cumsum, indexing.sort])(x, self.axis(x)))


def assert_same(found, wanted):
    for got, expected in zip(found, wanted, strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        wide = np.float64 if DType.of(got.dtype).is_float else got.dtype
        np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


def assert_runs_exactly(graph, arrays, **options):
    """The native run has the reference's very values. Gives the executable."""
    executable = compile_graph(graph, Options(**options))
    assert_same(executable.run(arrays), interpret(graph, arrays))
    return executable


def assert_right_at_several_sizes(case, **options):
    """One compilation serves the sizes that the graph was grown for, and others."""
    executable = assert_runs_exactly(case.graph, case.arrays, **options)
    for arrays in filter(None, (case.at_other_sizes() for _ in range(3))):
        try:
            wanted = interpret(case.graph, arrays)
        except InputError:  # A constant index outgrew its axis.
            continue
        assert_same(executable.run(arrays), wanted)
