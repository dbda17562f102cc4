"""ONNX's back-end interface. Give this module to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from tensorweld.errors import InputError, UnsupportedError
from tensorweld.model import Model, compile

__all__ = ["is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class Prepared(BackendRep):
    """`model` is the compiled `tw.Model`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._names = [x.name for x in model.outputs]
        self._outputs = namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in order, a dict or one array. Outputs go by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) > len(self.model.inputs):
                raise InputError(f"The model takes {len(self.model.inputs)} inputs, not more.")
            inputs = {x.name: array for x, array in zip(self.model.inputs, arrays, strict=False)}
        results = self.model.run(inputs)
        return self._outputs(*(results[name] for name in self._names))


def supports_device(device: str) -> bool:
    return device.partition(":")[0].upper() == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """What is missing for a model is said by `prepare`, with an `UnsupportedError`."""
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
    """Keywords that are options of `tw.compile` are passed on; a test runner's own are not."""
    if not supports_device(device):
        raise UnsupportedError(f"The back end runs on the CPU, not on {device!r}.")
    known = compile.__kwdefaults__ or {}
    return Prepared(compile(model, **{key: kwargs[key] for key in kwargs if key in known}))


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


run = run_model


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, at `opset_version` or else the newest opset."""
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
    opsets = [helper.make_opsetid("", version)]
    opsets += [helper.make_opsetid(node.domain, 1)] if node.domain else []
    graph = helper.make_graph([node], "node", declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=opsets), feeds, device, **kwargs)


def __dir__() -> list[str]:
    return __all__
