"""Whole models in the disk cache. An entry is a saved file, which also lists its sources."""

import contextlib
import hashlib
import importlib.util
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorweld.backends.cpu.runtime import guards
from tensorweld.cache import store as cache
from tensorweld.errors import TensorweldError
from tensorweld.formats import plan_format
from tensorweld.formats.container import Writer
from tensorweld.model import saved
from tensorweld.options import Options
from tensorweld.pipeline import report_wanted


class PlanSlot:
    """The place in the cache for one source, compiled in one way.

    A file's entry is named after its path, so that a new version replaces the old.
    """

    def __init__(self, source: object, options: Options, *settings: object) -> None:
        self._threads = options.threads
        self._entry: cache.Entry | None = None
        self._sources: dict[str, str] = {}
        if not _may_skip_compiling(options):
            return
        if isinstance(source, bytes):
            identity = hashlib.sha256(source).hexdigest()
        elif isinstance(source, Path) and os.path.isfile(source):
            identity = str(source.absolute())
        else:
            return
        how = replace(options, threads=None), *settings
        self._entry = cache.Entry(cache.PLANS, identity, how, plan_format.build(), _libraries())
        self.also_depends_on([identity] if isinstance(source, Path) else [])

    def also_depends_on(self, paths: Iterable[str]) -> None:
        try:
            self._sources |= {os.path.abspath(x): cache.fingerprint(Path(x)) for x in paths}
        except OSError:
            self._entry = None

    def restore(self) -> saved.Parts | None:
        if self._entry is None:
            return None
        with contextlib.suppress(TensorweldError, OSError):
            file = saved.SavedFile(self._entry.path, self._threads)
            sources = file.reader.document("sources") if file.reader.has("sources") else None
            if sources is not None and all(
                cache.fingerprint(Path(path)) == then for path, then in sources.items()
            ):
                self._entry.mark_used()
                return file.restored()
        return None

    def keep(self, parts: saved.Parts) -> saved.Parts:
        if self._entry and parts.executable and _may_skip_compiling(parts.options) and self._fits():
            with contextlib.suppress(TensorweldError, OSError), self._entry.writing() as file:
                writer = Writer(file)
                writer.add_document("sources", self._sources)
                saved.write(parts, writer)
        return parts

    def _fits(self) -> bool:
        """An entry holds the weights both as they came and as they are packed."""
        with contextlib.suppress(OSError):
            return 2 * sum(map(os.path.getsize, self._sources)) < cache.capacity()
        return False


def _libraries() -> list[str]:
    """The versions of what folds constants and defines operators, without importing onnx."""
    onnx = importlib.util.find_spec("onnx")
    installed = Path(onnx.origin).parents[1].glob("onnx-*") if onnx and onnx.origin else ()
    return [np.__version__, *sorted(path.name for path in installed)]


def _may_skip_compiling(options: Options) -> bool:
    watched = options.verbose or report_wanted() or guards.GUARDING.get()
    return options.device == "cpu" and not options.passes and not watched
