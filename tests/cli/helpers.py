"""A small model with an embedding table, for the tests of the command line."""

import numpy as np
import onnx

TABLE = np.linspace(-1, 1, 15, dtype=np.float32).reshape(3, 5)
WEIGHTS = np.cos(np.arange(35, dtype=np.float32)).reshape(5, 7)

# The output's name is one that np.savez cannot write.
_TEXT = """
<ir_version: 10, opset_import: ["": 17]>
model (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 7] file)
<int64[1] last = {2}> {
    rows = Gather(table, ids)
    product = MatMul(rows, weights)
    active = Tanh(product)
    kept = Cast<to = 1>(mask)
    column = Unsqueeze(kept, last)
    file = Mul(active, column)
}
"""


def write_model(path):
    model = onnx.parser.parse_model(_TEXT)
    for name, array in (("table", TABLE), ("weights", WEIGHTS)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
