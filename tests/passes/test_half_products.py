"""16-bit weights stay narrow, and a GPU's products get 16-bit operands."""

import ml_dtypes
import numpy as np
import pytest

from tensorweld.frontends.onnx.demands import Assumptions
from tensorweld.frontends.onnx.importer import import_graph
from tensorweld.frontends.onnx.loader import load_model
from tensorweld.ir.dtype import DType
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind
from tensorweld.options import Options
from tensorweld.passes.runner import run_passes
from tensorweld.pipeline import built_in_passes
from tests.backends.cpu.test_other_targets import pretend
from tests.frontends.onnx.text import ints, normal, parse

IDS = ints(3, 70, 5, 3, 11)
TIED = """(int64[5] ids) => (y) {
    e = Gather(table, ids)  h = Tanh(e)  turned = Transpose(table)  logits = MatMul(h, turned)
    image = Reshape(logits, planes)  c = Conv(image, kernel)
    u = ConvTranspose<strides=[2, 2]>(c, up)  y = MatMul(left, u) }"""


def passed(proto, shapes, **options):
    source = import_graph(load_model(proto), Assumptions(shapes, shapes))
    return source, run_passes(source, built_in_passes(Options(**options)))


def tied(dtype, **options):
    shapes = {"table": (91, 67), "kernel": (37, 5, 5, 7), "up": (37, 11, 4, 4), "left": (601, 8)}
    weights = {name: (normal(*shape) / 4).astype(dtype) for name, shape in shapes.items()}
    return passed(parse(TIED, planes=ints(1, 5, 7, 13), **weights), {"ids": (5,)}, **options)


def operand_types(graph):
    products = [node for node in graph.nodes if node.op.kind is Kind.CONTRACT]
    return {x.dtype for node in products for x in node.inputs}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("options", [{}, {"device": "cuda", "exact": True}], ids=str)
def test_weights_stay_narrow_and_no_bit_changes(dtype, options, monkeypatch):
    pretend(monkeypatch, 32)
    source, graph = tied(dtype, **options)
    constants = [x for node in graph.nodes for x in node.inputs if x.value is not None]
    assert {x.dtype for x in constants if x.size > 100} == {DType.of(dtype)}
    np.testing.assert_array_equal(interpret(graph, [IDS])[0], interpret(source, [IDS])[0])


def test_weights_that_the_file_casts_to_float32_stay_narrow():
    text = """(int64[5] ids) => (y) {
        table = Cast<to=1>(w)  e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"""
    source, graph = passed(parse(text, w=np.float16(normal(91, 67))), {"ids": (5,)})
    constants = [x for node in graph.nodes for x in node.inputs if x.value is not None]
    assert {x.dtype for x in constants} == {DType.FLOAT16}
    np.testing.assert_array_equal(interpret(graph, [IDS])[0], interpret(source, [IDS])[0])


def test_a_processor_with_a_unit_multiplies_in_bfloat16(monkeypatch):
    pretend(monkeypatch, 32, "vdpbf16ps")
    assert operand_types(tied(ml_dtypes.bfloat16)[1]) == {DType.BFLOAT16}
    assert DType.FLOAT32 in operand_types(tied(ml_dtypes.bfloat16, exact=True)[1])
    assert DType.FLOAT32 in operand_types(tied(np.float16)[1])


def test_a_gpu_multiplies_in_the_declared_type():
    source, graph = tied(np.float16, device="cuda")
    assert operand_types(graph) == {DType.FLOAT16}
    [got], [wanted] = interpret(graph, [IDS]), interpret(source, [IDS])
    np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max())


def test_a_gpu_does_not_round_what_the_file_cast_to_float32():
    text = """(float16[5, 37] x) => (y) {
        h = Tanh(x)  a = Cast<to=1>(h)  b = Cast<to=1>(w)  y = MatMul(a, b) }"""
    proto = parse(text, w=normal(37, 19).astype(np.float16))
    assert operand_types(passed(proto, {"x": (5, 37)}, device="cuda")[1]) == {DType.FLOAT32}
