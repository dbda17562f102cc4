"""Whole models in the disk cache. An entry is a saved file, which also lists its sources."""

import contextlib
import importlib.util
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorweld.cache import store as cache
from tensorweld.cache.plans import circumstances
from tensorweld.errors import TensorweldError
from tensorweld.formats.container import Writer
from tensorweld.formats.fingerprints import SourceFiles, are_current
from tensorweld.model import saved
from tensorweld.options import Options, report_wanted
from tensorweld.pipeline import backend_for

_LARGE = 32 << 20
_TURN_SECONDS, _TURNS_SKIPPED = 0.01, 20
_writers: weakref.WeakValueDictionary[str, threading.Thread] = weakref.WeakValueDictionary()


class PlanSlot:
    """The place in the cache for one source, compiled in one way.

    Only a file has one, since an entry holds the weights. It is named after the file's path, so
    that a new version replaces the old.
    """

    def __init__(self, source: object, options: Options, *settings: object) -> None:
        self._threads = options.threads
        self._entry: cache.Entry | None = None
        if isinstance(source, Path) and _may_skip_compiling(options):
            how = replace(options, threads=None), *settings
            versions = circumstances(backend_for(options)), _libraries()
            self._key = str(source.absolute()), how, *versions
            self._entry = cache.Entry(cache.PLANS, *self._key)

    def __bool__(self) -> bool:
        return self._entry is not None

    def restore(self) -> saved.Parts | None:
        if self._entry:
            if (writer := _writers.get(repr(self._key))) and writer.is_alive():
                writer.join()
            with contextlib.suppress(TensorweldError, OSError), self._entry.open() as stored:
                file = saved.SavedFile(stored, "The cached plan", self._threads)
                sources = file.reader.document("sources") if file.reader.has("sources") else None
                if sources is not None and are_current(sources) and (parts := file.restored()):
                    return replace(parts, origin=(self._key, json.dumps(sources)))
        return None

    def keep(self, parts: saved.Parts, files: SourceFiles) -> saved.Parts:
        """`files` are those that the parts were read from."""
        nbytes, is_kept = _size_of(files), parts.executable and _may_skip_compiling(parts.options)
        # An entry holds the weights both as they came and as they are packed.
        if not (self._entry and is_kept and files.on_disk and 2 * nbytes < cache.capacity()):
            return parts
        write = partial(_write, self._entry, parts, files)
        if nbytes < _LARGE:
            write(lambda: None)
        else:
            # Python waits for it at exit. The first result need not.
            writer = threading.Thread(target=lambda: write(_Deference()), daemon=False)
            _writers[repr(self._key)] = writer
            writer.start()
        return replace(parts, origin=(self._key, json.dumps(files.fingerprints)))


class _Deference:
    """Holds its thread to a small share of the time while the process's others are busy.

    A call's threads wait for each other, so one that loses its core doubles the call's time.
    """

    def __init__(self) -> None:
        self._last = self._clocks()

    @staticmethod
    def _clocks() -> tuple[float, float]:
        return (own := time.thread_time()), time.process_time() - own

    def __call__(self) -> None:
        if (own := self._clocks()[0] - self._last[0]) < _TURN_SECONDS:
            return
        for _ in range(round(own / _TURN_SECONDS * _TURNS_SKIPPED)):
            before, self._last = self._last, self._clocks()
            if self._last[1] - before[1] < _TURN_SECONDS / 10:
                break
            time.sleep(_TURN_SECONDS)


def _write(
    entry: cache.Entry, parts: saved.Parts, files: SourceFiles, pause: Callable[[], None]
) -> None:
    with contextlib.suppress(TensorweldError, OSError), entry.writing() as file:
        writer = Writer(file, pause)
        writer.add_document("sources", files.fingerprints)
        saved.write(parts, writer)


def _size_of(files: SourceFiles) -> float:
    with contextlib.suppress(OSError):
        return sum(map(os.path.getsize, files.fingerprints))
    return math.inf


def _libraries() -> list[str]:
    """The version of what defines the operators, without importing it."""
    onnx = importlib.util.find_spec("onnx")
    installed = Path(onnx.origin).parents[1].glob("onnx-*") if onnx and onnx.origin else ()
    return sorted(path.name for path in installed)


def _may_skip_compiling(options: Options) -> bool:
    watched = options.verbose or report_wanted()
    return bool(backend_for(options).identity) and not options.passes and not watched
