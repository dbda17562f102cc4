import numpy as np
import onnx
import pytest

from tensorweld.frontends.onnx.loader import load_model
from tensorweld.frontends.onnx.positions import positions_in_tables

SIZES = {"words": (301, 6), "table": (37, 6), "longer": (53, 6), "causal": (1, 1, 29, 29)}


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Gather(words, input_ids)", None),
        ("y = Gather(table, two)", None),
        ("y = Gather(table, places)", 37),
        ("shifted = Add(places, two)  y = Gather(table, shifted)", 35),
        ("y = Slice(causal, two, length, two)", 29),
        ("y = RotaryEmbedding(x, table, table, places)", 37),
        (
            """cos = If(flag) <
                then_branch = a () => (float[?,?] one) { one = Identity(table) },
                else_branch = b () => (float[?,?] other) { other = Identity(longer) }>
            y = com.microsoft.RotaryEmbedding(x, places, cos, cos)""",
            53,
        ),
    ],
)
def test_a_table_is_one_of_positions_if_the_tokens_do_not_choose_its_rows(body, wanted):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        m (int64[1, n] input_ids, int64[1, n] places, float[1, n, 12] x, bool flag) => (float[] y)
        <int64[1] two = {{2}}> {{ length = Shape<start = 1>(input_ids)  {body} }}""")
    for name, shape in SIZES.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    assert positions_in_tables(load_model(model).graph) == wanted
