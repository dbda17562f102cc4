"""A function with effects does at every call what the plain one does, and says what it costs."""

import contextvars
import os
import random
import warnings
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, note, settings
from hypothesis import strategies as st

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample
from tests.frontends.numpy.loops.programs import function_of

X = sample(7, dtype=float)
quietly = pytest.mark.filterwarnings("ignore::tensorweld.BreakWarning")


def flipping(jit):
    class Model:
        flip, rate, calls = False, 1.0, 0

        @jit
        def step(self, x):
            self.flip, self.rate = not self.flip, self.rate / 2
            self.calls += 1
            self.last = np.tanh(x) * self.rate
            return -self.last if self.flip else self.last + self.calls

    model = Model()
    return [model.step(X) for _ in range(4)], vars(model)


def collecting(jit):
    history, queue, seen = [], deque([1.0, 2.0, 3.0]), {}

    @jit
    def step(x, log):
        history.append((x * queue.popleft()).sum())
        seen["x"], log["count"] = x + 1, len(history)
        return x / len(history)

    log = {}
    return [step(X, log) for _ in range(3)], history, seen, log


def reading_the_outside(jit):
    rate, schedule = contextvars.ContextVar("rate"), iter([1.0, 0.1, 0.01])
    step = jit(lambda x: x * rate.get() + next(schedule) * float(os.environ["TEST_SCALE"]))
    results = []
    for n in range(3):
        rate.set(n)
        os.environ["TEST_SCALE"] = str(n)
        results.append(step(X))
    del os.environ["TEST_SCALE"]
    return results


def drawing(jit):
    np.random.seed(1), random.seed(2)
    rng = np.random.default_rng(3)

    @jit
    def noisy(x):
        return np.sin(x) + rng.normal() + np.random.rand(7) * random.random() + draw()

    def draw():
        return scipy.stats.norm.rvs(size=7)

    return [noisy(X) for _ in range(3)]


def counting_in_a_closure(jit):
    total = 0

    @jit
    def add(x):
        nonlocal total
        total += int((x > 0).sum())
        return x * total

    return [add(X), add(-X), add(X)], total


def catching(jit):
    @jit
    def safe(x, places):
        try:
            with np.errstate(over="raise"):
                return np.exp(x[places] * 100)
        except (IndexError, FloatingPointError) as error:
            return type(error).__name__

    return [safe(X * scale, np.array([at])) for scale, at in ((1, 0), (1, 9), (1e9, X.argmax()))]


def failing_halfway(jit):
    log = []

    @jit
    def step(x):
        x += 1
        log.append("before")
        if x.sum() > 9:
            raise KeyError(f"{x.sum():.2f}")
        log.append("after")

    x = np.zeros(7)
    step(x)
    with pytest.raises(KeyError) as caught:
        step(x)
    return x, log, caught.value.args


def choosing_a_view(jit):
    @jit
    def bump(x):
        a, b = x * 2, np.ones(7)
        v = a[::2] if x.sum() > 0 else b[:4]
        v += 1
        return a, b

    @jit
    def halve(x):
        ones = np.ones(7)
        chosen = x * 2 if x[0] > 0 else ones
        chosen *= 0.5
        return ones, chosen

    return [function(x) for function in (bump, halve) for x in (abs(X), -abs(X))]


def failing_after_a_write(jit):
    @jit
    def grow(x):
        x *= 3
        assert x[0] < 5

    x = np.ones(3)
    grow(x)
    with pytest.raises(AssertionError):
        grow(x)
    return x


def taking_long_lists(jit):
    @jit
    def smooth(x, weights):
        out = [x[0]]
        for value in x[1:]:
            out.append(0.9 * out[-1] + 0.1 * value)
        return np.array(out) * np.array(weights), Counter((x > 0).tolist())[True]

    return [smooth(sample(size, dtype=float), [0.5] * size) for size in (5001, 4003)]


@quietly
@pytest.mark.parametrize(
    "story",
    [
        *(flipping, collecting, reading_the_outside, drawing, counting_in_a_closure, catching),
        *(failing_halfway, choosing_a_view, failing_after_a_write, taking_long_lists),
    ],
)
def test_effects_happen_once_for_each_call(story):
    assert_same(story(tw.jit), story(lambda function: function))


def logged(x):
    h = np.tanh(x * 2 + 1)
    print(f"{h.sum():.3f}")
    print("again")
    return np.exp(h) - h


def test_one_warning_names_the_line_and_the_report_lists_every_break(capsys):
    jitted = tw.jit(logged)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [jitted(X + n) for n in range(3)]
    printed, line = capsys.readouterr(), logged.__code__.co_firstlineno + 2
    assert_same(results, [logged(X + n) for n in range(3)])
    assert printed == capsys.readouterr()
    assert [(x.category, x.filename, x.lineno) for x in caught] == [
        (tw.BreakWarning, __file__, line)
    ]
    report = jitted.report(X)
    assert len(jitted.compilations) == 2 and len(report.kernels) >= 2
    assert all(f"{__file__}:{n}" in str(report.notes) for n in (line, line + 1))


@pytest.mark.parametrize("function", [logged, lambda x: np.fft.rfft(x)])
def test_whole_refuses_a_break_or_a_host_step_before_anything_happens(function, capsys):
    with pytest.raises(tw.UnsupportedError, match=__file__):
        tw.jit(function, whole=True)(X)
    assert not capsys.readouterr().out


def test_a_derivative_of_a_function_with_effects(capsys):
    rng, twin, history = np.random.default_rng(0), np.random.default_rng(0), []
    holder = SimpleNamespace(last=None)

    def loss(w, log):
        noise = rng.normal(size=7)
        holder.last = np.asarray(w) * noise
        total = (holder.last**2).sum()
        history.append((len(log), float(total)))
        log.append(total)
        print(f"{total:.3f}")
        return total if total > 0 else -total

    gradient, log = tw.grad(loss), []
    with pytest.warns(tw.BreakWarning, match="traced again") as caught:
        for n in range(3):
            found, noise = gradient(X + n, log), twin.normal(size=7)
            expected = (((X + n) * noise) ** 2).sum()
            assert_same(found, 2 * (X + n) * noise**2)
            assert_same((holder.last, log[n]), ((X + n) * noise, expected))
            assert history[n] == (n, pytest.approx(expected)) and type(history[n][1]) is float
            assert capsys.readouterr().out == f"{expected:.3f}\n"
    assert len(caught) == 1 and len(gradient.compilations) == 1


@quietly
def test_a_pull_back_and_a_tangent_use_the_numbers_that_were_drawn():
    def noisy(x):
        return x * np.random.rand(7)

    y, pull_back = tw.vjp(noisy, X)
    assert_same([pull_back(X), pull_back(2 * X)], [(y,), (2 * y,)])
    assert_same(*tw.jvp(noisy, (X,), (X,)))


def test_no_gradient_is_lost_through_a_library():
    with pytest.raises(tw.UnsupportedError):
        tw.grad(lambda x: scipy.stats.norm.cdf(x).sum() + x.sum())(X)


STATEMENTS = st.sampled_from(
    """\
a = np.tanh(a * s) + b
b = b[::-1] * 0.5 + state.w
a[1:] -= a[:-1] * 0.25
x += np.sin(b)
b[b > 0] *= 0.5
s = float(a.mean())
s = s / 2 + state.count
v = a[::2]
v += 1
v = b[3:]
b = a if a[0] > 0 else b
b = x
a = state.w
a, b = b, a
b = a
state.w -= 0.1 * a
state.w = np.cos(b)
state.w = a
state.count += 1
state.flag = not state.flag
log.append(a.sum())
log.append(b)
log.append(f"{b[0]:.3f}")
a = a + len(log)
b = b + state.rng.normal(size=7)
a = np.fft.irfft(np.fft.rfft(a), 7)
a = helper(b, log)
s = sorted(a.tolist())[2]
assert a[0] < 2.137
return a + b""".splitlines()
)
HEADS = st.sampled_from(
    [
        *("if a.sum() > 0.137:", "if state.flag:", "if len(log) % 2:", "for _ in range(2):"),
        *("for _ in range(12):", "for _ in a[:3]:", "with np.errstate(all='ignore'):"),
    ]
)
BLOCKS = st.recursive(
    STATEMENTS.map(lambda line: [line]),
    lambda inner: st.builds(
        lambda head, body: [head, *(f"    {line}" for block in body for line in block)],
        HEADS,
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
MODULE = """
import numpy as np

def helper(y, log):
    log.append(len(log))
    return np.tanh(y) * 2

def program(x, s, state, log):
    a, b = x * 0.5, np.ones(7)
    v = b[:4]
    {}
    return a + 0, b + 0, v + 0, s
"""


def outcomes(program):
    state = SimpleNamespace(w=np.zeros(7), count=0, flag=False, rng=np.random.default_rng(0))
    x, log, results = X.copy(), [], []
    for s in (0.5, -0.25, 0.75):
        try:
            results.append(program(x, s, state, log))
        except AssertionError:
            results.append("failed")
    return results, x, log, state.w, state.count, state.flag, state.rng.random()


@quietly
@pytest.mark.parametrize("count", [60, pytest.param(900, marks=pytest.mark.slow)])
def test_random_mixtures_of_array_work_state_and_effects(count, tmp_path):
    @settings(max_examples=count)
    @given(st.lists(BLOCKS, min_size=3, max_size=7))
    def check(blocks):
        note(source := MODULE.format("\n    ".join(line for block in blocks for line in block)))
        program = function_of(source, tmp_path)
        assert_same(outcomes(tw.jit(program)), outcomes(program))

    check()
