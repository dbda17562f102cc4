"""Everyday code in classes, and the names that pass NumPy's dispatch by."""

import abc
import collections
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, assert_same, sample

X = sample(3, 5)
TABLE = sample(7, 5)


class Module(abc.ABC):
    def __call__(self, x):
        return self.forward(np.asarray(x, dtype=np.float32))

    @abc.abstractmethod
    def forward(self, x):
        return np.array([x[0], x[-1]])


class Padded(Module):
    def __init__(self):
        self.weight = sample(5, 7)

    @staticmethod
    def widened(x):
        out = np.zeros((len(x), x.shape[1] + 2), np.float32)
        out[:, 1:-1] = x
        return out

    @property
    def table(self):
        return TABLE

    @classmethod
    def halved(cls, x):
        return np.float32(x) / np.float32(2)

    def forward(self, x):
        assert type(self) is Padded and isinstance(self, Module)
        y = super().forward(x) @ self.weight
        return self.widened(self.halved(y)), self.table[y.argmax(1)]


def test_methods_may_convert_and_fill_arrays():
    model = Padded()
    jitted = assert_matches_numpy(model, X)
    model.weight *= -2
    assert_matches_numpy(model, X, jitted=jitted)
    assert len(jitted.compilations) == 1
    assert_matches_numpy(lambda net, x: net(x), model, X)
    assert type(model) is Padded


@dataclasses.dataclass
class State:
    position: np.ndarray

    def moved(self, step):
        return dataclasses.replace(self, position=self.position + np.asarray(step))


def test_a_record_comes_back_as_its_own_class():
    assert_matches_numpy(lambda state, x: (state, state.moved(x)), State(X), X)


def test_scalar_types_convert_traced_values():
    def convert(x):
        assert x.dtype == np.float32 and np.issubdtype(x.dtype, np.float32)
        assert isinstance(x.sum(), np.float32)
        tiny = np.finfo(np.float32).eps
        return np.float64(x) + tiny, np.int32(x.sum()), np.float32([x[0, 0], 2]), np.uint8(3)

    assert_matches_numpy(convert, X)


class Picky:
    def scale(self, x, factor):
        return x * factor if type(x) is np.ndarray and type(factor) is int else -x


def test_type_answers_as_it_does_untraced():
    picky = Picky()
    for factor in (2, 2.5):
        assert_matches_numpy(lambda x, k: x * (type(k) is int), X, factor)
        assert_matches_numpy(lambda x, k: picky.scale(x, k), X, factor)


CHANGES = {
    "a class made by exec": ("class C: k = 2\nf = lambda x: x * C.k", "C.k = 3"),
    "a method's global": (
        "class C:\n def m(self, x): return x * (w + 1)\nc = C()\nf = lambda x: c.m(x)",
        "w += 1",
    ),
    "a constructor's global": (
        "class C:\n def __init__(self): self.k = w * 2\nf = lambda x: x * C().k",
        "w += 1",
    ),
    "a dict that is its own attributes": (
        "class C(dict):\n def __init__(self, **items):\n  super().__init__(items)\n"
        "  self.__dict__ = self\nc = C(w=w)\nf = lambda x: x * (c.w + 1)",
        "w += 1",
    ),
    "an attribute of a list": (
        "class C(list): pass\nc = C([1])\nc.k = 2\nf = lambda x: x * c.k",
        "c.k = 3",
    ),
    "a delegating object": (
        "class C:\n def __getattr__(self, name): return self.items[name]\n"
        "c = C()\nc.items = {'w': w}\nf = lambda x: x * (c.w + 1)",
        "w += 1",
    ),
    "UserDict": ("c = collections.UserDict(w=w)\nf = lambda x: x * (c['w'] + 1)", "w += 1"),
    "a proxy": ("c = types.MappingProxyType({'w': w})\nf = lambda x: x * (c['w'] + 1)", "w += 1"),
}


@pytest.mark.parametrize(("source", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_through(source, change):
    scope = {"w": sample(5), "collections": collections, "types": types}
    exec(source, scope)
    jitted = assert_matches_numpy(scope["f"], X)
    exec(change, scope)
    assert_matches_numpy(scope["f"], X, jitted=jitted)


def test_an_object_is_left_as_it_was_when_a_store_is_refused():
    class Relu:
        def __init__(self):
            self.mask = None

        @tw.jit(whole=True)
        def forward(self, x):
            self.mask, self.input = x > 0, x
            return x * self.mask

    layer = Relu()
    with pytest.raises(tw.UnsupportedError, match="changes 'mask'"):
        layer.forward(X)
    assert vars(layer) == {"mask": None}


def test_a_refusal_that_the_function_catches_is_still_raised():
    def forgiving(x):
        try:
            return x * len(x.tobytes())
        except Exception:
            return x

    with pytest.raises(tw.UnsupportedError, match="tobytes cannot be compiled"):
        tw.jit(forgiving, whole=True)(X)


class Scale:
    shift = 1

    def __init__(self, parent=None):
        self.weight, self.parent = sample(5), parent

    def __call__(self, x):
        return x * self.weight + self.shift


class Stack:
    def __init__(self):
        self.first, self.rest, self.options = Scale(self), [Scale()], {"gain": 2}

    def plain(self, x):
        for layer in (self.first, *self.rest):
            x = layer(x)
        return x * self.options.get("gain", 7)

    forward = tw.jit(plain)


def test_repeated_calls_of_a_method_see_each_change(monkeypatch):
    net = Stack()
    for change in (
        lambda: None,
        lambda: setattr(net.first, "weight", sample(5, seed=1)),
        lambda: setattr(net, "first", Scale()),
        lambda: net.rest.append(Scale()),
        lambda: net.options.update(other=net.options.pop("gain")),
        lambda: monkeypatch.setattr(Scale, "shift", 4),
        lambda: setattr(net.first, "shift", 9),
    ):
        change()
        for _ in range(2):
            assert_same(net.forward(X), net.plain(X))


def test_a_method_keeps_neither_its_object_nor_the_weights_alive():
    net = Stack()
    net.forward(X)
    references = weakref.ref(net), weakref.ref(net.first.weight)
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]
