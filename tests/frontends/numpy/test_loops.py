"""Python's loops and branches compile whole, and do what Python does."""

import math
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample


def doubles(*shape, seed=0):
    return sample(*shape, dtype=float, seed=seed)


def copies(args):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in args]


def assert_runs_as_python(function, *calls):
    """The result and the arguments afterwards."""
    jitted = tw.jit(function, whole=True)
    for args in calls:
        ours, theirs = copies(args), copies(args)
        assert_same(jitted(*ours), function(*theirs))
        assert_same(ours, theirs)
    return jitted


def count_of(graph, name):
    return sum(node.op.name == name for node in graph.nodes)


def running_average(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = 0.1 * x[i] + 0.9 * y[i - 1]
    return y


def shifted_by_trace(a):
    total = 0.0
    for i in range(len(a)):
        total += np.tanh(a[i, i])
    return a + total


def forward_substitution(a, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - a[i, :i] @ x[:i]) / (a[i, i] + 20)
    return x


def elimination(a):
    n = a.shape[0]
    for k in range(n):
        a[k, k] += 20
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


def newton(a, tolerance):
    x, error, steps = np.ones_like(a), 1.0, 0
    while error > tolerance:
        new = (x + a / x) / 2
        error = np.abs(new - x).max()
        x = new
        steps += 1
    return x, steps


def first_above(x, limit):
    for i, value in enumerate(x):
        if value < 0:
            continue
        if value > limit:
            return i
    return -1


def until_a_sum(x, y):
    total = np.float64(0)
    for a, b in zip(reversed(x), y):  # noqa: B905
        total += max(a, b) - min(a, b, 0.25) + abs(a)
        if total > 9 and not a > b or total > 100:  # noqa: RUF021
            break
    else:
        total = -total
    return total


def swapped_buffers(u, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1] = (u[:-2] + u[2:]) / 2
        u, v = v, u
    return u.copy()


def checksum(data):
    crc = 0xFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0x8408 if crc & 1 else crc >> 1
    return crc


def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


def normalised(v):
    norm = math.sqrt(float((v * v).sum()))
    if norm == 0:
        return v * 0
    return v / norm


def with_helpers(x):
    total = 0.0
    for row in x:
        total += normalised(row)[0] if 0 < row[0] < 1 else float(int(row[1] * 3))
    return total


def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def counted_down(x, n):
    for k in range(n - 1, -1, -2):
        x[k % 5] += k
    return x


LETTERS = [sample(n, dtype=np.uint8) for n in (13, 17)]
STARTS = np.array([0, 2, 2, 5, 6, 6, 7, 9, 10, 12, 12, 14])
SPARSE = STARTS, sample(14, dtype=np.uint8) % 7, doubles(14), doubles(7)
CASES = {
    running_average: [[doubles(n)] for n in (50, 70, 13)],
    shifted_by_trace: [[doubles(23, 23)]],
    forward_substitution: [[doubles(n, n), doubles(n)] for n in (19, 31)],
    elimination: [[doubles(13, 13)]],
    sparse_product: [SPARSE],
    newton: [[abs(doubles(7)) + 1, tolerance] for tolerance in (1e-3, 1e-12)],
    first_above: [[doubles(30), limit] for limit in (1.0, 9.0)],
    until_a_sum: [[doubles(20) * scale, doubles(23, seed=1) * scale] for scale in (1, 0.01)],
    swapped_buffers: [[doubles(11), steps] for steps in (20, 21, 0)],
    checksum: [LETTERS[:1]],
    edit_distance: [LETTERS],
    normalised: [[doubles(5)], [np.zeros(5)]],
    with_helpers: [[doubles(17, 3)]],
    insertion_sort: [[doubles(29)]],
    counted_down: [[doubles(5), n] for n in (40, 41)],
}


@pytest.mark.parametrize("function", CASES)
def test_it_is_one_graph_that_does_what_python_does(function):
    jitted = assert_runs_as_python(function, *CASES[function])
    graph = jitted.graph(*CASES[function][0])
    assert count_of(graph, "loop") + count_of(graph, "branch") in (1, 2)


def test_the_graph_does_not_grow_with_the_trips():
    small, large = (tw.jit(running_average).graph(doubles(n)) for n in (20, 200_000))
    assert len(small.nodes) == len(large.nodes)


def test_one_compilation_serves_any_number_of_trips():
    jitted = assert_runs_as_python(swapped_buffers, *([doubles(11), n] for n in (20, 35, 100)))
    assert len(jitted.compilations) == 1


def test_short_loops_and_loops_over_objects_unroll():
    def function(x, weights):
        for weight in weights:
            for _ in range(2):
                x = np.tanh(x @ weight)
        return x

    args = doubles(3, 5), [doubles(5, 5, seed=n) for n in range(3)]
    assert not count_of(assert_runs_as_python(function, args).graph(*args), "loop")


def test_an_error_in_an_arm_happens_only_if_that_is_taken():
    def function(x, ids):
        assert x.min() > -9, "too low"
        if x[0] > 5:
            raise ValueError("too high")
        return x[ids[0]] if ids[0] < len(x) else x[0]

    x = doubles(5)
    jitted = assert_runs_as_python(function, (x, np.array([9])), (x, np.array([2])))
    with pytest.raises(ValueError, match="too high"):
        jitted(x + 10, np.array([0]))
    with pytest.raises(AssertionError, match="too low"):
        jitted(x - 20, np.array([0]))


def test_an_index_out_of_range_names_the_line():
    def function(x):
        total = 0.0
        for i in range(len(x)):
            total += x[i + 1]
        return total

    with pytest.raises(IndexError, match=f"test_loops.py:{function.__code__.co_firstlineno + 3}"):
        tw.jit(function, whole=True)(doubles(40))


def test_unrolling_stops_at_the_limit():
    def function(x):
        parts = []
        for i in range(len(x)):
            parts.append(x[i] * 2)
        return np.array(parts)

    with pytest.raises(tw.UnsupportedError, match="past the limit"):
        tw.jit(function, whole=True)(doubles(100_000))


def test_an_integer_that_outgrows_64_bits_is_pythons():
    def function(x):
        product = 1
        for value in x:
            product *= int(value)
        return product

    with pytest.warns(tw.BreakWarning, match="64 bits"):
        assert tw.jit(function)(np.full(30, 1000)) == 1000**30


def echoes(x, y):
    for n in range(len(x) - 4, 0, -1):
        y[n] = x[n] - 0.5 * y[n + 3] + 0.25 * y[n + 1]
        x[n - 1] += y[n + 2] * x[n] * 0.1


def shortest_paths(distance):
    for k in range(len(distance)):
        for i in range(len(distance)):
            for j in range(len(distance)):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])


def band_means(x, edges):
    out = np.zeros((len(edges) - 1, 2))
    for n in range(len(out)):
        inside = (x >= edges[n]) & (x < edges[n + 1])
        out[n] = (x * inside).sum() / inside.sum(), out[n - 1, 0] + inside[0]
    return out


def halvings(x):
    for n in range(1, len(x)):
        x[n] += x[n - 1] // 4 + x[n - 1] % 8


def test_what_a_trip_reads_back_from_earlier_ones():
    assert_runs_as_python(echoes, *([doubles(n), doubles(n, seed=1)] for n in (31, 17, 5, 4, 2)))
    # A negative diagonal makes the pivot's own row and column change.
    assert_runs_as_python(shortest_paths, [abs(doubles(13, 13))], [doubles(11, 11) * 1e-9])
    assert_runs_as_python(band_means, [doubles(301), np.linspace(-1, 1, 13)])
    assert_runs_as_python(halvings, [sample(41, dtype=np.int32) * 9])


def test_an_interrupt_stops_an_endless_trip_on_a_worker(tmp_path):
    (script := tmp_path / "endless.py").write_text("""
import signal, numpy as np, tensorweld as tw

@tw.jit(whole=True, threads=2)
def steps_down(x):
    counts = np.zeros(len(x))
    for i in range(len(x)):
        left = x[i]
        while left > 0:
            left, counts[i] = left - 1, counts[i] + 1
    return counts

x = np.full(100_000, 50.0)
steps_down(x)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    steps_down(np.where(np.arange(len(x)) == len(x) // 2 + 9, np.inf, x))
except KeyboardInterrupt:
    print(steps_down(x).mean())
""")
    assert subprocess.check_output([sys.executable, script], text=True, timeout=60) == "50.0\n"
