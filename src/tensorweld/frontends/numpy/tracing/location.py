"""The user's line, for origins and for errors."""

import contextlib
import linecache
import os
import sys
import sysconfig
from types import FrameType

import numpy as np

from tensorweld import errors
from tensorweld.errors import InputError, UnsupportedError, input_error

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (errors, np))
_PLUMBING = (*_LIBRARIES, str(contextlib.__file__))
_RECORDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "calls", "recorder.py")
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def user_line() -> str:
    """`file:line` of the innermost frame that is neither tensorweld's nor NumPy's.

    Another library's frames are passed over too, if the traced code has any that are not installed.
    """
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    caller: FrameType | None = frame
    while caller and (file := caller.f_code.co_filename) != _RECORDER:
        if not file.startswith((*INSTALLED, *_PLUMBING)):
            frame = caller
            break
        caller = caller.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def source_at(origin: str) -> str:
    file, _, line = origin.rpartition(":")
    return linecache.getline(file, int(line)).strip()


def located(message: str, origin: str | None = None) -> str:
    origin = origin or user_line()
    source = source_at(origin)
    return f"{origin}: {message}" + (f"\n    {source}" if source else "")


def unsupported(message: str, origin: str | None = None) -> UnsupportedError:
    return UnsupportedError(located(message, origin))


def invalid(
    message: str, origin: str | None = None, kind: type[Exception] = ValueError
) -> InputError:
    """`kind` is what NumPy raises."""
    return input_error(kind, located(message, origin))
