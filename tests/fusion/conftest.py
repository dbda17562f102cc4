import pytest

from tensorweld.fusion import fragments
from tensorweld.fusion.patterns import names


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """What a test registers ends with it."""
    monkeypatch.setattr(fragments, "_registered", fragments._registered)
    monkeypatch.setattr(names, "_registered", dict(names._registered))
