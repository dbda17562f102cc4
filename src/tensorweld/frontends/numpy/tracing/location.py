"""The user's line, for origins and for errors."""

import contextlib
import dis
import linecache
import os
import sys
import sysconfig
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

import numpy as np

from tensorweld import errors
from tensorweld.errors import InputError, UnsupportedError, input_error

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (errors, np))
_PLUMBING = (*_LIBRARIES, str(contextlib.__file__))
_RECORDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "calls", "recorder.py")
_BARE_EXCEPT = "PUSH_EXC_INFO", "POP_TOP"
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


def is_plumbing(file: str) -> bool:
    return file.startswith((*INSTALLED, *_PLUMBING))


def is_tried() -> bool:
    """Whether the traced code is inside a `try` that has an `except`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (file := frame.f_code.co_filename) != _RECORDER:
        spans = () if is_plumbing(file) else _tried_spans(frame.f_code)
        if any(start <= frame.f_lasti < end for start, end in spans):
            return True
        frame = frame.f_back
    return False


@lru_cache(1024)
def _tried_spans(code: CodeType) -> list[tuple[int, int]]:
    """A handler of `with` or `finally` passes the exception on, to one that may catch it."""
    steps = list(dis.get_instructions(code))
    pairs = {(a.opname, b.opname) for a, b in pairwise(steps)}
    catches = any(x.opname == "CHECK_EXC_MATCH" for x in steps) or _BARE_EXCEPT in pairs
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [(x.start, x.end) for x in entries if catches]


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
