"""From import to a model's first result, in a new process with an empty cache."""

from benchmarks.groups.startup import on_model
from benchmarks.workload import OURS, Group, Row

NAMES = {
    "MiniLM": "minilm",
    "ResNet-50": "resnet50",
    "SmolLM2 135M": "smollm2",
    "PP-OCRv6 detector": "detector",
}


def _row(name: str, model: str) -> Row:
    engines = {
        "OpenVINO": on_model(model, "s", "peer_model", "openvino"),
        OURS: on_model(model, "s", "compiled_model"),
    }
    return Row(name, engines, target=4, tolerance=2e-3, unit="s", most_rounds=3)


GROUP = Group(
    "Import to first result: empty cache", [_row(*x) for x in NAMES.items()], target=2, as_cost=True
)
