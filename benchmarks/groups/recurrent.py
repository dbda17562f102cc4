"""Small recurrent networks on one sequence, where each step is a few microseconds of work."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.exports import Export, Feeds, made_once
from benchmarks.onnx_engines import model_row
from benchmarks.workload import Group, Row

# As tf2onnx writes it: a counter and a test in the body, and the weights passed on as state.
_LOOP = """<ir_version: 10, opset_import: ["": 21]>
lstm (float[steps, batch, {features}] x) => (float[steps, batch, {hidden}] y) {{
    shape = Shape(x)  steps = Gather(shape, zero)  batch = Shape<start=1, end=2>(x)
    size = Concat<axis=0>(batch, hidden)  empty = ConstantOfShape(size)  go = Less(zero, steps)
    t, h, c, w2, u2, b2, y = Loop(most, go, zero, empty, empty, w, u, b) <body = step (
        int64 trip, bool on, int64 t0, float[batch, {hidden}] h0, float[batch, {hidden}] c0,
        float[{features}, {gates}] w0, float[{hidden}, {gates}] u0, float[{gates}] b0
    ) => (
        bool again, int64 t1, float[batch, {hidden}] h1, float[batch, {hidden}] c1,
        float[{features}, {gates}] w1, float[{hidden}, {gates}] u1, float[{gates}] b1,
        float[batch, {hidden}] row
    ) {{
        item = Gather(x, t0)  outer = MatMul(item, w0)  inner = MatMul(h0, u0)
        both = Add(outer, inner)  z = Add(both, b0)
        zi, zf, zc, zo = Split<axis=1, num_outputs=4>(z)
        write = Sigmoid(zi)  keep = Sigmoid(zf)  new = Tanh(zc)  read = Sigmoid(zo)
        kept = Mul(keep, c0)  written = Mul(write, new)  c1 = Add(kept, written)
        shown = Tanh(c1)  h1 = Mul(read, shown)  row = Identity(h1)
        t1 = Add(t0, one)  again = Less(t1, steps)
        w1 = Identity(w0)  u1 = Identity(u0)  b1 = Identity(b0) }} > }}"""


@dataclass(frozen=True)
class _Sizes:
    steps: int
    features: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.features} to {self.hidden}, {self.steps} steps"

    def feeds(self, batch: int = 1) -> Feeds:
        shape = self.steps, batch, self.features
        return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


class _Loop(_Sizes):
    def path(self) -> Path:
        return made_once(f"lstm-loop-{self.features}-{self.hidden}", "model.onnx", self._write)

    def _write(self, path: Path) -> None:
        import onnx

        gates, random = 4 * self.hidden, np.random.default_rng(1)
        model = onnx.parser.parse_model(_LOOP.format(**vars(self), gates=gates))
        shapes = {"w": (self.features, gates), "u": (self.hidden, gates), "b": (gates,)}
        values = {"zero": 0, "one": 1, "most": 2**31 - 1, "hidden": [self.hidden]}
        values |= {name: np.float32(random.normal(0, 0.1, x)) for name, x in shapes.items()}
        for name, value in values.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        onnx.save(model, path)


def _layer_row(kind: str, sizes: _Sizes) -> Row:
    def build():
        import torch

        layer = getattr(torch.nn, kind)(sizes.features, sizes.hidden)
        return layer, lambda model, x: {"y": model(x)[0]}

    name, axes = f"{kind}-{sizes.features}-{sizes.hidden}", {0: "steps", 1: "batch"}
    export = Export(name, build, sizes.feeds, lambda _: axes, dynamo=False)
    return model_row(f"{kind} {sizes}", export, {}, target=1.2)


def _loop_row(loop: _Loop) -> Row:
    return model_row(f"LSTM as a Loop {loop}", loop, {}, target=1.2)


GROUP = Group(
    "Recurrent networks on one sequence",
    [
        _layer_row("LSTM", _Sizes(100, 64, 128)),
        _layer_row("LSTM", _Sizes(301, 23, 37)),
        _layer_row("GRU", _Sizes(100, 64, 128)),
        _layer_row("GRU", _Sizes(301, 23, 37)),
        _loop_row(_Loop(100, 64, 128)),
        _loop_row(_Loop(301, 23, 37)),
    ],
)
