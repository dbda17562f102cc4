"""Rows that run an ONNX file, and each engine at its best on one."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.workload import OURS, Call, Row, Work

if TYPE_CHECKING:
    from benchmarks.exports import Download, Export, Feeds


def _threads() -> int:
    return len(os.sched_getaffinity(0))


def onnx_runtime(path: Path | str, feeds: "Feeds", sizes: dict[str, int] | None = None) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = _threads()
    options.log_severity_level = 3
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, feeds)


def _onnx_runtime_for_shapes(path: Path, feeds: "Feeds") -> Call:
    import onnx

    sizes = {
        axis.dim_param: size
        for value in onnx.load(path, load_external_data=False).graph.input
        if value.name in feeds
        for axis, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        )
        if axis.dim_param
    }
    return onnx_runtime(path, feeds, sizes)


def openvino(path: Path | str, feeds: "Feeds", precision: str = "f32") -> Call:
    sys.modules["openvino_telemetry"] = None  # Makes its import fail, which openvino allows for.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": _threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    return partial(core.compile_model(model, "CPU", settings), feeds)


def model_row(name: str, source: "Download | Export", sizes: dict[str, int], **fields: Any) -> Row:
    """Every engine is told the shapes: the peers compile for them, and we take them as hints."""
    counted = {}

    def ours(path: Path, feeds: "Feeds") -> Call:
        import tensorweld as tw

        model = tw.compile(path, shapes={name: array.shape for name, array in feeds.items()})
        counted["flops"] = sum(kernel.flops for kernel in model.report().kernels)
        return partial(model.run, feeds)

    def work() -> Work:
        # Neither the file's size nor the kernels' traffic is a floor on what a model must read.
        return Work(counted["flops"], 0)

    def on_source(engine: Callable[[Path, "Feeds"], Call]) -> Callable[[], Call]:
        return lambda: engine(source.path(), source.feeds(**sizes))

    engines = {"ONNX Runtime": _onnx_runtime_for_shapes, "OpenVINO": openvino, OURS: ours}
    prepared = {name: on_source(engine) for name, engine in engines.items()}
    return Row(name, prepared, setup=source.path, **{"work": work, **fields})
