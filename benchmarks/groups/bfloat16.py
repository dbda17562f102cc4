"""Products in bfloat16, beside OpenVINO's. Without a unit for them, both multiply in float32."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.exports import MODELS
from benchmarks.onnx_engines import onnx_runtime, openvino
from benchmarks.workload import OURS, Call, Group, Reading, Row

_ROWS = {
    "MiniLM 8x128": ("minilm", {"batch": 8}),
    "DINOv2 small 1x3x224x224": ("dinov2", {}),
    "ResNet-50 1x3x224x224": ("resnet50", {}),
}


def _ours(path, feeds) -> Call:
    import tensorweld as tw

    shapes = {name: array.shape for name, array in feeds.items()}
    return partial(tw.compile(path, shapes=shapes, precision="bfloat16").run, feeds)


_ENGINES = {"OpenVINO": partial(openvino, precision="bf16"), OURS: _ours}


def _timed(engine: Callable[..., Call], model: str, sizes: dict[str, int]) -> Call:
    return engine(MODELS[model].path(), MODELS[model].feeds(**sizes))


def _error(engine: Callable[..., Call], model: str, sizes: dict[str, int]) -> Call:
    """Of the first output, as a share of the float32 result's norm."""
    found = next(iter(_timed(engine, model, sizes)().values()))
    wanted = _timed(onnx_runtime, model, sizes)()[0]
    return partial(Reading, float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)), found)


def _row(
    name: str, measure: Callable[..., Call], model: str, sizes: dict[str, int], **fields
) -> Row:
    engines = {key: partial(measure, engine, model, sizes) for key, engine in _ENGINES.items()}
    return Row(name, engines, target=1.0, tolerance=0.25, setup=MODELS[model].path, **fields)


GROUP = Group(
    "ONNX models in bfloat16",
    [
        *(_row(name, _timed, *x) for name, x in _ROWS.items()),
        *(
            _row(f"{name}: error", _error, *x, unit="of the norm", in_mean=False, most_rounds=1)
            for name, x in _ROWS.items()
        ),
    ],
    target=1.2,
)
