"""The errors that users see. Anything else that escapes is a bug in tensorweld."""

from tensorweld.printable import printable_lines


class TensorweldError(Exception):
    """Base of every error that tensorweld raises on purpose."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class ModelError(TensorweldError):
    """A file or graph is not valid."""


class UnsupportedError(TensorweldError):
    """A valid program needs something that tensorweld lacks."""


class InputError(TensorweldError):
    """An argument does not fit the program, or holds an index that is out of range."""


class BadIndex(InputError, IndexError, RuntimeError):
    """An index is out of range. NumPy raises `IndexError`, and torch that or `RuntimeError`."""


class BadValue(InputError, RuntimeError, AssertionError):
    """Data fails a check that the program makes: one of torch's, or an `assert` of its own."""


MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
"""What Python raises when code meets a file whose contents make no sense to it."""
