"""`install`, after which `import onnxruntime` gives `tensorweld.onnx`."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from tensorweld.errors import TensorweldError

_NAME = "onnxruntime"
_STAND_IN = str(Path(__file__).with_name("stand_in"))
_TOOLS = "datasets", "quantization", "tools", "transformers"
"""ONNX Runtime's packages that rewrite files in Python, and run them through a session."""


class TooLate(TensorweldError, RuntimeError):
    """Somebody may already hold the real package's classes."""


def install() -> None:
    """Make `import onnxruntime` give this package, whether or not the real one is installed."""
    ours = sys.modules["tensorweld.onnx"]
    if sys.modules.get(_NAME) not in (None, ours):
        raise TooLate(
            "onnxruntime has already been imported, so it is too late to take its place. Call "
            "tensorweld.onnx.install() before importing the libraries that use it, or run the "
            "program with `tensorweld exec`."
        )
    sys.modules[_NAME] = ours
    if _STAND_IN not in sys.path:
        # It holds a version for importlib.metadata, and multiprocessing hands the path on.
        sys.path.insert(0, _STAND_IN)
    if not any(isinstance(finder, _Submodules) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Submodules())


class _Submodules:
    """Takes the tools from the real package if that is installed, and all else from ours."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != _NAME or not inner:
            return None
        if inner in _TOOLS:
            real = PathFinder.find_spec(_NAME, [x for x in sys.path if x != _STAND_IN])
            if real and real.origin and real.submodule_search_locations:
                path = real.submodule_search_locations
        return PathFinder.find_spec(name, path)
