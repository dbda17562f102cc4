"""What eager mode raises, compiled code raises too.

PYTEST_DONT_REWRITE, since Dynamo reads the bytecode of an `assert`.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tensorweld as tw
from tensorweld.torch import report
from tests.frontends.torch.helpers import assert_same, compiled, no_fallback

TABLE = torch.arange(35.0).reshape(5, 7)
ROWS = TABLE[:3]


def _asserting(i):
    torch._assert_async((i > 0).all(), "all must be positive")
    return TABLE[1:]


def _asserting_alone(i):
    torch._assert_async(i[1])


def _asserting_in_python(i):
    assert (i > 0).all(), "all must be positive"
    return i + 1


def _dividing_in_place(i):
    quotients = torch.full_like(i, 9)
    quotients //= i
    return quotients


# A function of three integers, and values for the middle one that eager mode refuses.
REFUSED = {
    "floor_divide": (lambda i: 7 // i, [0]),
    "remainder": (lambda i: TABLE[:, :3].int() % i.int(), [0]),
    "fmod of bytes": (lambda i: torch.fmod(i.byte() + 5, i.byte()), [0]),
    "truncating": (lambda i: torch.div(i + 5, i[1], rounding_mode="trunc"), [0]),
    "in place": (_dividing_in_place, [0]),
    "quotient not chosen": (lambda i: torch.where(i != 0, 7 // i, 0), [0]),
    "quotient sliced away": (lambda i: (7 // i)[::2], [0]),
    "embedding": (lambda i: F.embedding(i, TABLE), [-1, 5]),
    "embedding sliced away": (lambda i: F.embedding(i, TABLE)[-1] * 2, [-1, 5]),
    "index_select": (lambda i: TABLE.index_select(1, i), [-1, 7]),
    "gather": (lambda i: ROWS.gather(1, i[:, None]), [-1, 7]),
    "subscript": (lambda i: TABLE[i][0] + 1, [-6, 5]),
    "scatter": (lambda i: ROWS.scatter(1, i[:, None], 2.0), [-1, 7]),
    "index_add": (lambda i: TABLE.index_add(0, i, ROWS, alpha=2), [-1, 5]),
    "index_copy": (lambda i: TABLE.index_copy(0, i, ROWS), [-1, 5]),
    "nll_loss": (lambda i: F.nll_loss(ROWS, i), [-1, 7]),
    "one_hot": (lambda i: F.one_hot(i, 5), [-1, 5]),
    "max_unpool": (lambda i: F.max_unpool1d(TABLE[:2, :3], i.expand(2, 3), 2), [-1, 6]),
    "multilabel": (lambda i: F.multilabel_margin_loss(TABLE[0, :5], F.pad(i, (0, 2))), [-2, 5]),
    "masked_scatter": (lambda i: TABLE[0, :3].masked_scatter(i > 2, TABLE[1, :1]), [4]),
    "cross entropy": (lambda i: F.binary_cross_entropy(i / 4, TABLE[0, :3] / 4), [-1, 5]),
    "its target": (lambda i: F.binary_cross_entropy(TABLE[1, :3] / 40, i / 4), [-1, 5]),
    "bernoulli": (lambda i: torch.bernoulli(i / 4) <= 1, [-1, 5]),
    "assertion": (_asserting, [0]),
    "assert": (_asserting_in_python, [0]),
    "assertion alone": (_asserting_alone, [0]),
}


def assert_raises_as_eager(function, ours, *args):
    with pytest.raises((RuntimeError, IndexError, AssertionError)) as eager:
        function(*args)
    with pytest.raises(eager.type) as caught:
        ours(*args)
    assert not isinstance(caught.value, torch._dynamo.exc.TorchDynamoException)


@no_fallback
@pytest.mark.parametrize("name", REFUSED)
def test_data_that_eager_mode_refuses_is_refused(name):
    function, values = REFUSED[name]
    ours, good = compiled(function), torch.tensor([1, 2, 3])
    for value in values:
        assert_raises_as_eager(function, ours, torch.tensor([1, value, 3]))
        assert_same(ours(good), function(good))


@pytest.mark.filterwarnings("ignore::tensorweld.torch.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda i: i**-2,
        lambda i: i // 0,
        lambda i: i.half().masked_fill(i > 1, -1e9),
        lambda i: torch.full_like(i.byte(), 300),
        lambda i: F.pad(i.char(), (1, 1), value=300),
        lambda i: torch.bernoulli(i / 4, 1.5),
        lambda i: (i > 1).abs(),
    ],
)
def test_numbers_and_dtypes_that_eager_mode_refuses_are_refused(function):
    assert_raises_as_eager(function, compiled(function), torch.tensor([1, 2, 3]))


@pytest.mark.parametrize("function", [lambda i, n: i ** (n - 5), lambda i, n: i % (n - 3)])
def test_a_number_that_varies_is_checked_at_each_call(function):
    ours, i = compiled(function, dynamic=True), torch.tensor([1, 2, 3])
    assert_same(ours(i, 7), function(i, 7))
    assert_raises_as_eager(function, ours, i, 3)


def test_checks_outlive_freezing_and_the_split_into_forward_and_backward():
    class Loss(torch.nn.Linear):
        def forward(self, x):
            return F.binary_cross_entropy(super().forward(x), x[:, :1] * 0)

    loss = Loss(7, 1)
    assert_raises_as_eager(loss, compiled(loss), TABLE)
    with torch.no_grad():
        assert_raises_as_eager(loss, compiled(loss, freeze=True), TABLE)


def test_a_failed_call_changes_no_input_and_says_what_failed_where():
    def update(x, i):
        torch._assert_async(x.sum() > 0, "the sum must be positive")
        x //= i

    x = torch.tensor([4, 5, 6])
    with pytest.raises(RuntimeError, match=r"^ZeroDivisionError \(.*test_errors.py:\d+\)") as error:
        compiled(update)(x, torch.tensor([2, 0, 2]))
    assert not isinstance(error.value, IndexError)
    assert x.tolist() == [4, 5, 6]
    with pytest.raises(RuntimeError, match=r"^the sum must be positive"):
        compiled(update)(-x, x)


@pytest.mark.parametrize("function", [lambda i: 7 // i + 1, lambda i: F.embedding(i, TABLE) + 1])
def test_a_check_of_what_is_computed_anyway_needs_no_kernel_of_its_own(function):
    assert len(report(compiled(function), torch.tensor([1, 2, 3])).kernels) == 1


def test_an_exported_program_keeps_its_checks_when_saved(tmp_path):
    class Classes(torch.nn.Module):
        def forward(self, i):
            return F.one_hot(i, 5)[0], (7 // i)[0]

    tw.compile(torch.export.export(Classes(), (torch.tensor([1, 2, 3]),))).save(tmp_path / "m.tw")
    model = tw.load(tmp_path / "m.tw")
    for value, error in [(0, "ZeroDivisionError"), (-1, "negative"), (5, "Index 5")]:
        with pytest.raises(tw.InputError, match=error):
            model(np.array([1, value, 3]))
