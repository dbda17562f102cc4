"""Short stacks of other families' layers, with random weights, at sizes that fit no vector."""

from functools import partial
from typing import Any

from benchmarks.exports import Export, image_feeds, token_feeds, token_sizes
from benchmarks.onnx_engines import model_row
from benchmarks.workload import Group, Row


def _layers(kind: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    family = getattr(transformers, kind)
    return (
        family(family.config_class(**settings)),
        lambda model, **inputs: {"hidden": model(**inputs).last_hidden_state},
    )


def _text_row(name: str, kind: str, batch: int, length: int, **settings: Any) -> Row:
    build = partial(_layers, kind, {"vocab_size": 20011, "use_cache": False, **settings})
    export = Export(f"odd-{kind}", build, partial(token_feeds, length=length), token_sizes)
    return model_row(f"{name} {batch}x{length}", export, {"batch": batch}, target=1.0)


def _image_row(name: str, kind: str, height: int, width: int, **settings: Any) -> Row:
    feeds = partial(image_feeds, height=height, width=width)
    export = Export(f"odd-{kind}", partial(_layers, kind, settings), feeds)
    return model_row(f"{name} 1x3x{height}x{width}", export, {}, target=1.0)


GROUP = Group(
    "Other models at odd sizes",
    [
        _text_row(
            "ELECTRA of width 300",
            "ElectraModel",
            3,
            77,
            embedding_size=130,
            hidden_size=300,
            num_attention_heads=6,
            intermediate_size=1100,
            num_hidden_layers=3,
        ),
        _text_row(
            "T5 encoder of width 438",
            "T5EncoderModel",
            2,
            101,
            d_model=438,
            d_kv=73,
            num_heads=6,
            d_ff=1150,
            num_layers=2,
            feed_forward_proj="gated-gelu",
        ),
        _text_row(
            "Qwen2 of width 420",
            "Qwen2Model",
            1,
            93,
            hidden_size=420,
            num_attention_heads=6,
            num_key_value_heads=2,
            intermediate_size=1131,
            num_hidden_layers=3,
        ),
        _image_row(
            "ViT of width 330",
            "ViTModel",
            182,
            238,
            image_size=(182, 238),
            patch_size=14,
            hidden_size=330,
            num_attention_heads=5,
            intermediate_size=1210,
            num_hidden_layers=3,
        ),
        _image_row(
            "ConvNeXt of widths 50 to 390",
            "ConvNextModel",
            203,
            171,
            hidden_sizes=[50, 100, 198, 390],
            depths=[1, 1, 2, 1],
            layer_scale_init_value=0.5,
        ),
        _image_row(
            "basic ResNet of widths 45 to 330",
            "ResNetModel",
            203,
            171,
            layer_type="basic",
            embedding_size=45,
            hidden_sizes=[45, 90, 170, 330],
            depths=[2, 2, 2, 1],
        ),
        _text_row(
            "DistilBERT of width 350",
            "DistilBertModel",
            2,
            59,
            dim=350,
            n_heads=7,
            hidden_dim=1301,
            n_layers=3,
        ),
        _text_row(
            "GPT-NeoX of width 500",
            "GPTNeoXModel",
            1,
            151,
            hidden_size=500,
            num_attention_heads=5,
            rotary_pct=0.2,
            intermediate_size=1500,
            num_hidden_layers=2,
        ),
        _text_row(
            "MPNet of width 270",
            "MPNetModel",
            5,
            43,
            hidden_size=270,
            num_attention_heads=6,
            intermediate_size=1085,
            num_hidden_layers=3,
        ),
        _image_row(
            "SegFormer of widths 30 to 210",
            "SegformerModel",
            203,
            171,
            hidden_sizes=[30, 70, 150, 210],
            num_attention_heads=[1, 2, 5, 7],
            depths=[1, 1, 2, 1],
        ),
        _image_row(
            "MobileNetV1 of widths 22 to 716", "MobileNetV1Model", 203, 171, depth_multiplier=0.7
        ),
        _image_row(
            "PoolFormer of widths 45 to 350",
            "PoolFormerModel",
            203,
            171,
            hidden_sizes=[45, 101, 203, 350],
            depths=[1, 1, 2, 1],
            layer_scale_init_value=0.5,
        ),
    ],
    target=1.15,
)
