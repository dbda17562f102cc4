"""What the public modules show of themselves."""

from importlib import import_module

import pytest

HELPERS = {"Any", "Callable", "Mapping", "np", "inspect", "wraps", "import_module", "maps", "ops"}


@pytest.mark.parametrize(
    "name", ["", ".build", ".image", ".nn", ".onnx", ".onnx.backend", ".torch"]
)
def test_a_module_lists_only_names_for_users(name):
    module = import_module(f"tensorweld{name}")
    listed = dir(module)
    assert listed and all(hasattr(module, entry) for entry in listed)
    assert [entry for entry in listed if entry in HELPERS or entry.startswith("_")] == []
