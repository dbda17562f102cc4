"""The errors that users see. Anything else that escapes is a bug in tensorweld."""

from functools import cache
from typing import Any, cast

from tensorweld.printable import printable_lines


class TensorweldError(Exception):
    """Base of every error that tensorweld raises on purpose."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class ModelError(TensorweldError):
    """A file or graph is not valid."""


class BadAxis(ModelError):
    """An operation names an axis that its operand lacks."""


class UnsupportedError(TensorweldError):
    """A valid program needs something that tensorweld lacks."""


class InputError(TensorweldError):
    """An argument does not fit the program, or holds an index that is out of range."""


class BreakWarning(RuntimeWarning):
    """A jitted function cannot be one graph, so Python runs part of it at every call."""


class BadIndex(InputError, IndexError, RuntimeError):
    """An index is out of range. NumPy raises `IndexError`, and torch that or `RuntimeError`."""


class BadValue(InputError, RuntimeError, AssertionError):
    """Data fails a check that the program makes: one of torch's, or an `assert` of its own."""


def input_error(kind: type[Exception], message: str) -> InputError:
    """An `InputError` that is also of the class that the source language raises."""
    return _also(cast("Any", kind))(message)


@cache
def _also(kind: Any) -> type[InputError]:
    # Some of NumPy's classes take other arguments, and make their own text from them.
    methods: dict[str, Any] = {
        "__init__": lambda self, message: BaseException.__init__(self, message),
        "__str__": lambda self: printable_lines(self.args[0]),
        "__reduce__": lambda self: (input_error, (kind, *self.args)),
    }
    return (
        kind if issubclass(kind, InputError) else type(kind.__name__, (InputError, kind), methods)
    )


MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
"""What Python raises when code meets a file whose contents make no sense to it."""
