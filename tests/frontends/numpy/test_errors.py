"""With `whole=True`, what cannot be traced is refused at the user's line, with a remedy."""

import inspect

import numpy as np
import pytest
from scipy import ndimage, special

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample


class Library:
    """It would notice a subclass, so its methods see NumPy's own names and real arrays."""

    table = np.eye(5)

    def __init_subclass__(cls):
        raise TypeError("Library is final")

    def convert(self, x):
        return np.asarray(x)

    def gather(self, x):
        return np.array([x, x])

    def look_up(self, x):
        return self.table[x.argmax(1)]

    def multiply(self, x):
        return self.table.dot(x.T)

    def fill(self, x):
        np.zeros((3, 5))[:] = x

    def fill_one(self, x):
        np.zeros(3)[0] = x[0, 0]

    def accumulate(self, x):
        np.add(x, x, out=np.zeros((3, 5)))


LIBRARY = Library()
UNSUPPORTED = [
    (lambda x: np.linalg.eig(x[:, :3]), "eig"),
    (lambda x: special.jv(1, x), "jv is not supported|jv is a host step"),
    (lambda x: x.tobytes(), "ndarray.tobytes is not supported"),
    (lambda x: np.pad(x, 1, "median"), "mode='median' is not supported"),
    (lambda x: np.sort(x, order="a"), "np.sort with these arguments"),
    (lambda x: [row for row in x if row.sum() > 0], r"`if`.*np\.where"),
    (lambda x: x.dtype.type(x), r"x\.astype"),
    (lambda x: ndimage.label(x), "needs the data of an array"),
    (lambda x: np.apply_along_axis(np.sum, 1, np.tile(x, (99, 1))), "297 times.*axis="),
    (lambda x: x + np.random.rand(5), "numpy.random.rand may have an effect"),
    (lambda x: x + np.random.default_rng().random(5), "default_rng without a seed"),
    (lambda x: print(x), "print may have an effect"),
    (lambda x: x + np.ma.zeros(5), "MaskedArray"),
]
BYPASSING = {
    "convert": "use x itself",
    "gather": "np.stack",
    "look_up": "pass W as an argument",
    "multiply": "W @ x",
    "fill": "np.zeros_like",
    "fill_one": "np.zeros_like",
    "accumulate": "np.zeros_like",
}
INVALID = [
    (lambda x: x + x.T, "must broadcast"),
    (lambda x: x @ x, "inner sizes"),
    (lambda x: x[3], "index 3 is out of range"),
    (lambda x: x[0, 0, 0], "too many indices"),
    (lambda x: x[x], "must be an integer"),
    (lambda x: x.sum(2), "axis 2 is out of range"),
    (lambda x: x.reshape(4, -1), "element count"),
    (lambda x: x[:0].max(), "max over no elements"),
    (lambda x: x & x, "NumPy refuses these dtypes"),
    (lambda x: x.argsort().__iadd__(0.5), "NumPy refuses these dtypes"),
    (lambda x: x.argsort() ** -1, "negative powers"),
]


def last_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + len(lines) - 1}: "


@pytest.mark.parametrize(
    ("function", "message", "kind"),
    [(*row, tw.UnsupportedError) for row in UNSUPPORTED]
    + [(*row, tw.InputError) for row in INVALID],
)
def test_the_error_names_the_line_and_the_remedy(function, message, kind):
    with pytest.raises(kind, match=message) as caught:
        tw.jit(function, whole=True)(sample(3, 5))
    assert str(caught.value).startswith(last_line(function))


@pytest.mark.parametrize("name", BYPASSING)
def test_code_that_passes_dispatch_by_is_refused_with_the_spelling_that_works(name):
    def calls_a_method(x):
        return getattr(LIBRARY, name)(x)

    with pytest.raises(tw.UnsupportedError, match=BYPASSING[name]) as caught:
        tw.jit(calls_a_method, whole=True)(sample(3, 5))
    assert str(caught.value).startswith(last_line(getattr(Library, name)))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.array(["a"]), "dtype <U1"),
        (lambda: np.array([None]), "dtype object"),
        (lambda: np.ma.ones(3), "MaskedArray"),
        (lambda: np.matrix([[1.0]]), "matrix"),
    ],
)
def test_an_argument_that_cannot_be_traced_is_refused(make, message):
    with pytest.raises(tw.UnsupportedError, match=message) as caught:
        tw.jit(lambda x: x + x, whole=True)(make())
    assert str(caught.value).startswith(__file__)


def test_an_index_out_of_range_fails_the_call_and_not_the_next():
    take, x = tw.jit(lambda x, ids: x[ids]), sample(3, 5)
    with pytest.raises(tw.InputError, match="out of range"):
        take(x, np.array([0, 3]))
    assert_same(take(x, np.array([-3, 2])), x[[0, 2]])


@pytest.mark.parametrize(
    "options", [{"thread": 1}, {"threads": 0}, {"static": "y"}, {"static": 0}, {"policy": "x"}]
)
def test_a_bad_option_is_an_input_error(options):
    with pytest.raises(tw.InputError):
        tw.jit(lambda x: x, **options)


def test_a_block_says_what_it_takes():
    x = sample(1, 2, 3)
    with pytest.raises(TypeError, match=r"conv\(x, weight, bias, strides.*'stride'"):
        tw.nn.conv(x, x, stride=2)
    with pytest.raises(tw.InputError, match="relu_add takes an array for y, not None"):
        tw.nn.relu_add(x, None)
