"""A sign of life from a long compilation."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_QUIET_SECONDS, _TICK_SECONDS = 2.0, 0.5
_is_shown = ContextVar("is_shown", default=False)


def _is_watched(stream: TextIO | None) -> bool:
    with suppress(AttributeError, ValueError):
        return stream is not None and ("ipykernel" in type(stream).__module__ or stream.isatty())
    return False


@contextmanager
def showing_time(is_wanted: bool = True) -> Iterator[None]:
    """A long wait gets a line in a terminal or a notebook, which is wiped when it ends."""
    stream, start, done = sys.stderr, time.monotonic(), threading.Event()

    def show() -> None:
        line = ""
        with suppress(OSError, ValueError):
            while not done.wait(_TICK_SECONDS if line else _QUIET_SECONDS):
                line = f"tensorweld is compiling: {time.monotonic() - start:.0f} s"
                print(f"\r{line}", end="", file=stream, flush=True)
            if line:
                print(f"\r{' ' * len(line)}\r", end="", file=stream, flush=True)

    is_new = is_wanted and not _is_shown.get() and _is_watched(stream)
    thread, token = threading.Thread(target=show, daemon=True), _is_shown.set(True)
    if is_new:
        thread.start()
    try:
        yield
    finally:
        _is_shown.reset(token)
        done.set()
        if is_new:
            thread.join()
