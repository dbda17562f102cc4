import pytest

from tensorweld import model, pipeline
from tensorweld.frontends.onnx import program


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that get compiled during the test."""
    graphs = []

    def recording(graph, *args, **kwargs):
        graphs.append(graph)
        return pipeline.compile_graph(graph, *args, **kwargs)

    for module in (model, program):
        monkeypatch.setattr(module, "compile_graph", recording)
    return graphs
