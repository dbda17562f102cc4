"""The ONNX models that are measured and checked, each exported or downloaded once.

`python -m benchmarks.exports [NAME ...]` makes them ahead of time. They are kept in the user's
cache folder, or in `TENSORWELD_MODELS_DIR`.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

Feeds = dict[str, np.ndarray]

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def models_folder() -> Path:
    default = platformdirs.user_cache_path("tensorweld-models")
    return Path(os.environ.get("TENSORWELD_MODELS_DIR", default))


def made_once(folder_name: str, file: str, write: Callable[[Path], object]) -> Path:
    """The file in a folder of its own. `write` makes it, and any others beside it, if need be."""
    folder = models_folder() / folder_name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            # An export that is interrupted must not look like a finished one.
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (staged := Path(scratch, "model")).mkdir()
                write(staged / file)
                shutil.move(staged, folder)
    return folder / file


@dataclass(frozen=True)
class Download:
    """An ONNX file on the Hugging Face hub."""

    repository: str
    file: str
    feeds: Callable[..., Feeds]

    def path(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, self.file))


@dataclass(frozen=True)
class Shipped:
    """An ONNX file inside one of the libraries in requirements/clients.txt."""

    file: str
    feeds: Callable[..., Feeds]

    def path(self) -> Path:
        from benchmarks.clients.files import libraries

        return libraries() / self.file


@dataclass(frozen=True)
class Export:
    """A torch module to export. `feeds(batch=...)` gives its inputs, in order and by name."""

    name: str
    build: Callable[[], tuple[Any, Callable[..., Feeds]]]
    """Gives the module, and a function from it and the input tensors to the named outputs."""
    feeds: Callable[..., Feeds]
    sizes: Callable[[str], dict[int, str]] = lambda name: {0: "batch"}
    """The symbolic sizes of an input, by axis."""
    dynamo: bool = True
    """Which exporter is used unless `path` is told."""
    torchscript_options: dict[str, Any] = field(default_factory=dict)

    def path(self, dynamo: bool | None = None) -> Path:
        """The exported file: from the torch.export exporter, or else the TorchScript one."""
        dynamo = self.dynamo if dynamo is None else dynamo
        name = f"{self.name}-{'dynamo' if dynamo else 'torchscript'}"
        return made_once(name, "model.onnx", partial(self._export, dynamo=dynamo))

    def _export(self, path: Path, dynamo: bool) -> None:
        import torch

        torch.manual_seed(0)
        module, call = self.build()
        # torch.export takes a size of 1 for a constant, so the example has a batch of 2.
        feeds = self.feeds(batch=2)

        class Flat(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = module

            def run(self, *tensors: Any) -> Feeds:
                return call(self.model, **dict(zip(feeds, tensors, strict=True)))

            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                return tuple(self.run(*tensors).values())

        flat, example = Flat().eval(), tuple(map(torch.from_numpy, feeds.values()))
        sizes = {name: self.sizes(name) for name in feeds}
        options = (
            {"dynamic_shapes": (tuple(sizes.values()),)}
            if dynamo
            else {"dynamic_axes": sizes, "opset_version": 17, **self.torchscript_options}
        )
        with torch.no_grad():
            names = {"input_names": list(feeds), "output_names": list(flat.run(*example))}
            torch.onnx.export(flat, example, path, dynamo=dynamo, **names, **options)


def image_feeds(batch: int = 1, height: int = 224, width: int = 224) -> Feeds:
    pixels = np.random.default_rng(0).standard_normal((batch, 3, height, width), np.float32)
    return {"pixel_values": pixels}


def token_feeds(batch: int = 1, length: int = 64) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def bert_feeds(batch: int = 1, length: int = 128) -> Feeds:
    feeds = token_feeds(batch, length)
    return {**feeds, "token_type_ids": np.zeros_like(feeds["input_ids"])}


def cache_feeds(
    layers: int, heads: int, head_size: int, batch: int = 1, length: int = 1, past: int = 64
) -> Feeds:
    """One step of a decoder, after `past` tokens. A batch gets several new tokens to trace on."""
    length = max(length, 3) if batch > 1 else length
    random = np.random.default_rng(1)
    cache = {
        f"past_key_values.{layer}.{part}": random.standard_normal(
            (batch, heads, past, head_size), np.float32
        )
        for layer in range(layers)
        for part in ("key", "value")
    }
    return {
        "input_ids": token_feeds(batch, length)["input_ids"],
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        **cache,
    }


def token_sizes(name: str) -> dict[int, str]:
    return {0: "batch", 1: "length"}


def cache_sizes(name: str) -> dict[int, str]:
    if name.startswith("past_key_values"):
        return {0: "batch", 2: "past"}
    return {0: "batch", 1: "total" if name == "attention_mask" else "length"}


def pretrained(kind: str, repository: str, output: str, **arguments: Any) -> Callable[[], Any]:
    """The `build` of an `Export`: a transformers model of class `kind`, and one of its outputs."""

    def build() -> tuple[Any, Callable[..., Feeds]]:
        import transformers

        model = getattr(transformers, kind).from_pretrained(repository, dtype="float32")
        return model, lambda model, **inputs: {output: model(**inputs, **arguments)[output]}

    return build


def _decoder(repository: str) -> Callable[[], Any]:
    return pretrained("AutoModelForCausalLM", repository, "logits", use_cache=False)


def _step_with_cache(
    model: Any, input_ids: Any, attention_mask: Any, position_ids: Any, **past: Any
) -> Feeds:
    from transformers import DynamicCache

    cache, tensors = DynamicCache(config=model.config), list(past.values())
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    logits = model(
        input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache
    ).logits
    present = {
        f"present.{number}.{part}": tensor
        for number, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }
    return {"logits": logits, **present}


def _cached_decoder(repository: str) -> Callable[[], Any]:
    return lambda: (_decoder(repository)()[0], _step_with_cache)


def _mobilenet() -> tuple[Any, Callable[..., Feeds]]:
    """MobileNetV2 with random weights, and statistics that keep its activations in range."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(image_feeds(batch=4)["pixel_values"]))
    return model, lambda model, **inputs: {"logits": model(**inputs).logits}


_resnet = pretrained("AutoModelForImageClassification", "microsoft/resnet-50", "logits")
_dinov2 = pretrained("AutoModel", "facebook/dinov2-small", "last_hidden_state")

_EXPORTS = (
    Export("resnet50", _resnet, image_feeds),
    Export(
        "resnet50-batchnorm",
        _resnet,
        image_feeds,
        dynamo=False,
        torchscript_options={"do_constant_folding": False},
    ),
    Export("mobilenetv2", _mobilenet, image_feeds),
    Export("dinov2", _dinov2, image_feeds),
    Export("distilgpt2", _decoder(DISTILGPT2), token_feeds, token_sizes),
    Export(
        "distilgpt2-cache",
        _cached_decoder(DISTILGPT2),
        partial(cache_feeds, 6, 12, 64),
        cache_sizes,
    ),
    Export("smollm2", _decoder(SMOLLM2), token_feeds, token_sizes),
    Export("smollm2-cache", _cached_decoder(SMOLLM2), partial(cache_feeds, 30, 3, 64), cache_sizes),
)


def _page_feeds(batch: int, height: int, width: int) -> Feeds:
    return {"x": next(iter(image_feeds(batch, height, width).values()))}


_OCR = "rapidocr/models/PP-OCRv6_{}_small.onnx"
OCR = {
    "detector": Shipped(_OCR.format("det"), partial(_page_feeds, 1, 640, 480)),
    "recogniser": Shipped(_OCR.format("rec"), partial(_page_feeds, 4, 48, 320)),
}

MODELS: dict[str, Download | Export] = {
    "minilm": Download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", bert_feeds),
    "minilm-int8": Download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", bert_feeds),
    **{export.name: export for export in _EXPORTS},
}

if __name__ == "__main__":
    for wanted in sys.argv[1:] or MODELS:
        print(wanted, MODELS[wanted].path(), flush=True)
