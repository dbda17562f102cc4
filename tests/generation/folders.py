"""A tiny chat model's folder. Its tokens are the 256 bytes, then a few special ones."""

import json

import onnx
from tokenizers import Tokenizer, decoders, models, processors

from tests.generation.decoders import decoder

START, END, USER, SYSTEM, ASSISTANT = range(256, 261)
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% generation %}<{{ message.role }}>{{ message.content }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""


def write_folder(folder, model="model.onnx", **settings):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<s>", "</s>", "<user>", "<system>", "<assistant>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    tokenizer.enable_truncation(3)
    (folder / model).parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    config = json.dumps({**tokens, "chat_template": TEMPLATE, **settings})
    (folder / "tokenizer_config.json").write_text(config)
    onnx.save(decoder("grouped"), folder / model)
    return str(folder)
