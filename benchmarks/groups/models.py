"""Real ONNX models, beside ONNX Runtime and OpenVINO."""

from benchmarks.exports import MODELS, OCR
from benchmarks.onnx_engines import model_row
from benchmarks.workload import Group, Work

# A step for one token reads each weight once: six layers of 12 x 768 x 768, and the vocabulary.
_DISTILGPT2_WEIGHTS = 6 * 12 * 768 * 768 + 50257 * 768
_LONG = {"batch": 2, "length": 512}

GROUP = Group(
    "ONNX models",
    [
        model_row("MiniLM 1x16", MODELS["minilm"], {"length": 16}, target=1.1),
        model_row("MiniLM 1x128", MODELS["minilm"], {}, target=1.1),
        model_row("MiniLM 8x128", MODELS["minilm"], {"batch": 8}, target=1.1),
        model_row("DINOv2 small 1x3x224x224", MODELS["dinov2"], {}, target=1.1),
        model_row("distilgpt2 1x64", MODELS["distilgpt2"], {}, target=1.1),
        model_row("SmolLM2 135M 1x64", MODELS["smollm2"], {}, target=1.1),
        model_row(
            "distilgpt2, one token after 64",
            MODELS["distilgpt2-cache"],
            {},
            target=1.1,
            in_mean=False,
            work=lambda: Work(2 * _DISTILGPT2_WEIGHTS, 4 * _DISTILGPT2_WEIGHTS),
        ),
        # One value rounded the other way changes a dynamic scale, and everything after it, so
        # engines differ from each other by about as much as each does from the float model.
        model_row(
            "MiniLM int8 1x128",
            MODELS["minilm-int8"],
            {},
            target=1.0,
            in_mean=False,
            tolerance=0.25,
            work=None,
        ),
        model_row("ResNet-50 1x3x224x224", MODELS["resnet50"], {}, target=1.3, in_mean=False),
        model_row("MobileNetV2 1x3x224x224", MODELS["mobilenetv2"], {}, target=1.3, in_mean=False),
        model_row("MiniLM 2x512", MODELS["minilm"], _LONG, target=1.3, in_mean=False),
        *(
            # The detector's output is all but 0 on noise, which makes its rounding look large.
            model_row(f"PP-OCRv6 {name}", x, {}, target=1.6, in_mean=False, tolerance=2e-3)
            for name, x in OCR.items()
        ),
    ],
    target=1.25,
)
