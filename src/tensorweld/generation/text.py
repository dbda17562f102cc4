"""Between text and token ids: a model's tokenizer, its chat template and its end tokens."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.generation.folder import ModelFolder

try:
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream
except ImportError as error:
    raise UnsupportedError(
        f"Generating text needs tokenizers and jinja2 ({error}). Install the generate extra: "
        'pip install "tensorweld[generate]", or ".[generate]" in a clone.'
    ) from None

# transformers' own tag, which marks the assistant's words for training and prints them unchanged.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class TextCodec:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        if (definition := folder.text("tokenizer.json")) is None:
            raise ModelError(
                f"There is no tokenizer.json beside {folder.model!r}. Copy the model's own there."
            )
        try:
            self._tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing more particular.
            raise ModelError(f"tokenizer.json is not a valid tokenizer: {error}") from None
        # A file saved after training may still ask for these, and a prompt must stay whole.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config = folder.settings("tokenizer_config.json")
        self._special: dict[str, str] = {}
        for settings in (folder.settings("special_tokens_map.json"), self._config):
            for name, value in settings.items():
                token = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(token, str):
                    self._special[name] = token

    def end_tokens(self) -> set[int]:
        """Every id that one of the model's files says ends an answer."""
        ends = [self._tokenizer.token_to_id(self._special.get("eos_token", ""))]
        for name in ("generation_config.json", "genai_config.json", "config.json"):
            settings = self._folder.settings(name)
            section = settings["model"] if isinstance(settings.get("model"), dict) else settings
            ids = section.get("eos_token_id")
            ends += ids if isinstance(ids, list) else [ids]
        return {token for token in ends if type(token) is int and token >= 0}

    def encode(self, prompt: str, system: str | None = None, raw: bool = False) -> list[int]:
        """The prompt as a user's turn in a chat, unless it is `raw` or there is no template."""
        template = None if raw else self._template()
        if template is not None:
            turns = {"system": system, "user": prompt}
            prompt = self._render(
                template, [{"role": k, "content": v} for k, v in turns.items() if v is not None]
            )
        elif system is not None:
            why = "a raw prompt uses none" if raw else "this model has none"
            raise InputError(f"A system prompt needs a chat template, and {why}.")
        if re.search("[\ud800-\udfff]", prompt):
            raise InputError("The prompt is not valid UTF-8 text.")
        # A template spells out the start token itself.
        return list(self._tokenizer.encode(prompt, add_special_tokens=template is None).ids)

    def decode(self, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
        """The text in pieces of whole characters. A token's spacing may depend on the prompt."""
        stream, held = DecodeStream(skip_special_tokens=True), []
        for token in prompt:
            stream.step(self._tokenizer, token)
        for token in tokens:
            held.append(token)
            if piece := stream.step(self._tokenizer, token):
                held.clear()
                yield piece
        if rest := self._tokenizer.decode(held):  # The answer was cut off inside a character.
            yield rest

    def _template(self) -> str | None:
        match self._folder.text("chat_template.jinja") or self._config.get("chat_template"):
            case None | "":
                return None
            case str(template):
                return template
            case list(several):
                for entry in several:
                    match entry:
                        case {"name": "default", "template": str(template)}:
                            return template
        raise ModelError("tokenizer_config.json has no default chat template. Use --raw.")

    def _render(self, template: str, messages: list[dict[str, str]]) -> str:
        """With the settings and the functions that transformers gives a template."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        try:
            return sandbox.from_string(_GENERATION_TAG.sub(r"\1with\2", template)).render(
                self._special,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ModelError(f"The chat template failed: {error}. --raw leaves it out.") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
