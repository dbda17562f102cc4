"""Small ONNX models, and a way to run a script in a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).parents[2]

DENSE = """
dense (float[batch, 5] x) => (float[batch, 7] y) {
    product = MatMul(x, weights)
    active = Tanh(product)
    y = Softmax(active)
}"""

RESHAPE = """
reshape (float[n] x, int64[2] shape) => (float[rows, columns] y) {
    flat = Neg(x)
    y = Reshape(flat, shape)
}"""

LOOP = """
halving (int64 trips, float[n] x) => (float[n] y) <bool going = {1}, float half = {0.5}> {
    y = Loop(trips, going, x) <body = step (int64 i, bool c, float[n] a) => (bool d, float[n] b) {
        d = Identity(c)
        b = Mul(a, half)
    }>
}"""

LOOKUP = """
lookup (int64[batch, length] ids) => (float[batch, 2] y, int64[2, count] where)
<int64[1] one = {1}, int64[1] three = {3}, int64[1] last = {-1}> {
    rows = Gather(weights, ids)
    part = Slice(rows, one, three, last)
    y = ReduceSum <keepdims = 0> (part, one)
    where = NonZero(ids)
}"""

CONV = """
conv (float[batch, 1, 9, 11] x) => (float[batch, 1, rows, columns] y)
<int64[4] shape = {1, 1, 5, 7}> {
    kernel = Reshape(weights, shape)
    sums = Conv <pads = [1, 2, 1, 0], strides = [1, 2]> (x, kernel)
    pooled = MaxPool <kernel_shape = [2, 2]> (sums)
    both = Concat <axis = 3> (pooled, pooled)
    y = Transpose <perm = [0, 1, 3, 2]> (both)
}"""


def weights(seed=0):
    return np.random.default_rng(seed).normal(size=(5, 7)).astype(np.float32)


def proto(text=DENSE, seed=0):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]>{text}')
    if "weights" in text:
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights(seed), "weights"))
    return model


def rows(count):
    return np.sin(np.arange(count * 5, dtype=np.float32)).reshape(count, 5)


CASES = {
    "dense": (DENSE, {"x": rows(3)}),
    "no general plan": (RESHAPE, {"x": rows(3).ravel(), "shape": np.array([5, 3])}),
    "loop": (LOOP, {"trips": np.array(3), "x": rows(1)[0]}),
    "host step": (LOOKUP, {"ids": np.array([[1, 0, 4], [0, 2, 2]])}),
    "conv": (CONV, {"x": rows(99).reshape(5, 1, 9, 11)}),
}


def dense_in_numpy(x, seed=0):
    e = np.exp(np.tanh(x.astype(np.float64) @ weights(seed)))
    return e / e.sum(-1, keepdims=True)


def run_script(script, *arguments, timeout=120, **environment):
    prelude = "import os, sys\nimport numpy as np\nimport tensorweld as tw\n"
    return subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}", **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def output_of(script, *arguments, **settings):
    done = run_script(script, *arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
