"""A decoder of Llama's shape with random weights, spelled as GenAI's builder spells one."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BLOCK = 32
_STANDARD = "Add Cast Gather MatMul Mul ReduceSum Shape Sigmoid SimplifiedLayerNormalization Sub"


class Llama(NamedTuple):
    """The defaults are SmolLM2-135M's."""

    layers: int = 30
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    key_heads: int = 3
    vocabulary: int = 49152
    context: int = 2048

    @property
    def head(self) -> int:
        return self.width // self.heads

    def weights(self, dtype: str = "float32") -> dict[str, np.ndarray]:
        """A matrix has a row for each output."""
        rng, width = np.random.default_rng(0), self.width
        each = {
            "qkv": (width + 2 * self.key_heads * self.head, width),
            "out": (width, width),
            "gate": (self.hidden, width),
            "up": (self.hidden, width),
            "down": (width, self.hidden),
        }
        shapes = {f"{name}{n}": shape for n in range(self.layers) for name, shape in each.items()}
        shapes["words"] = self.vocabulary, width
        arrays = {k: rng.standard_normal(s, np.float32) * s[1] ** -0.5 for k, s in shapes.items()}
        arrays |= {f"norm{n}": rng.uniform(0.5, 1.5, width) for n in range(2 * self.layers + 1)}
        angles = np.outer(np.arange(self.context), 1e4 ** -(np.arange(0, self.head, 2) / self.head))
        arrays |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        return {name: x.astype(dtype) for name, x in arrays.items()}

    def onnx(self, dtype: str = "float32", bits: int = 0, level: int = 0) -> onnx.ModelProto:
        """With `bits`, its matrices are codes, and `level` is their products' `accuracy_level`."""
        weights, nodes = self.weights(dtype), []
        constants = {"one": np.array(1), "ones": np.array([1])}
        constants |= {
            name: x for name, x in weights.items() if name.startswith(("norm", "cos", "sin"))
        }

        def apply(op: str, *inputs: str, outputs: Any = None, **attributes: Any) -> Any:
            domain = "" if op in _STANDARD.split() else "com.microsoft"
            names = outputs or [f"{op}{len(nodes)}"]
            nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
            return names[0]

        def linear(x: str, name: str, outputs: Any = None) -> str:
            if not bits:
                constants[f"{name}.T"] = weights[name].T
                return apply("MatMul", x, f"{name}.T", outputs=outputs)
            constants[f"{name}.codes"], constants[f"{name}.scales"] = _coded(weights[name], bits)
            form = dict(zip("NK", weights[name].shape, strict=True), bits=bits, block_size=_BLOCK)
            operands = x, f"{name}.codes", f"{name}.scales"
            return apply("MatMulNBits", *operands, outputs=outputs, accuracy_level=level, **form)

        def norm(x: str, number: int) -> str:
            return apply("SimplifiedLayerNormalization", x, f"norm{number}", epsilon=1e-5, axis=-1)

        seen = apply("ReduceSum", "attention_mask", "ones", keepdims=0)
        last = apply("Cast", apply("Sub", seen, "ones"), to=onnx.TensorProto.INT32)
        total = apply("Gather", apply("Shape", "attention_mask"), "one")
        total = apply("Cast", total, to=onnx.TensorProto.INT32)
        constants["words"] = weights["words"]
        x, caches = apply("Gather", "words", "input_ids"), []
        for n in range(self.layers):
            caches += (own := [f"{n}.key", f"{n}.value"])
            mixed = apply(
                "GroupQueryAttention",
                *(linear(norm(x, 2 * n), f"qkv{n}"), "", ""),
                *(*(f"past_key_values.{name}" for name in own), last, total, "cos", "sin"),
                outputs=[f"mixed{n}", *(f"present.{name}" for name in own)],
                num_heads=self.heads,
                kv_num_heads=self.key_heads,
                do_rotary=1,
            )
            x = apply("Add", x, linear(mixed, f"out{n}"))
            normed = norm(x, 2 * n + 1)
            gate, up = linear(normed, f"gate{n}"), linear(normed, f"up{n}")
            gated = apply("Mul", apply("Mul", gate, apply("Sigmoid", gate)), up)
            x = apply("Add", x, linear(gated, f"down{n}"))
        linear(norm(x, 2 * self.layers), "words", ["logits"])

        def typed(name: str, dtype: str, *shape: int | str) -> onnx.ValueInfoProto:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element, ["batch", *shape])

        inputs = [typed("input_ids", "int64", "length"), typed("attention_mask", "int64", "total")]
        outputs = [typed("logits", dtype, "length", self.vocabulary)]
        for name in caches:
            inputs.append(
                typed(f"past_key_values.{name}", dtype, self.key_heads, "past", self.head)
            )
            outputs.append(typed(f"present.{name}", dtype, self.key_heads, "total", self.head))
        tensors = [numpy_helper.from_array(x, name) for name, x in constants.items()]
        graph = helper.make_graph(nodes, "llama", inputs, outputs, tensors)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _coded(matrix: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    blocks, middle = matrix.reshape(len(matrix), -1, _BLOCK), 1 << bits - 1
    scales = np.abs(blocks).max(-1) / (middle - 1)
    codes = (np.rint(blocks / scales[..., None]) + middle).astype(np.uint8)
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, scales
