"""A language model's files, in a folder or in a repository on the Hugging Face hub."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from tensorweld.errors import InputError, ModelError
from tensorweld.model import hub

_SUFFIXES = (".onnx", ".tw")
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")


class ModelFolder:
    """`address` is a folder, a repository or a model's file. `choice` names one of several."""

    def __init__(self, address: str, choice: str | None = None) -> None:
        self._address = address
        if address.startswith(hub.SCHEME):
            owner, repository, *inner = [*address.removeprefix(hub.SCHEME).split("/"), ""]
            self._repository = f"{hub.SCHEME}{owner}/{repository}"
            self._listed = hub.files(self._repository)
            given = PurePosixPath(*inner)
        elif Path(address).exists():
            self._repository, given = "", PurePosixPath(Path(address).absolute())
        else:
            raise InputError(
                f"There is no folder or file {address!r}. A repository on the Hugging Face hub "
                "is written hf://owner/repo."
            )
        if choice and self._has(given):
            raise InputError(f"{address!r} is a file already, so there is none to choose.")
        self._model = given if self._has(given) else self._choose(given, choice)
        # Repositories keep the tokenizer at the top, and ONNX files in a folder below.
        top = self._model.parent if self._has(given) else given
        top = top.parent if top.name == "onnx" else top
        self._homes = [x for x in self._model.parents if self._repository or x.is_relative_to(top)]

    @property
    def model(self) -> str:
        """The path or address of the file to compile."""
        return f"{self._repository}/{self._model}" if self._repository else str(self._model)

    def text(self, name: str) -> str | None:
        """The file of this name that is nearest to the model."""
        found = next((home / name for home in self._homes if self._has(home / name)), None)
        if found is None:
            return None
        path = hub.fetch(f"{self._repository}/{found}") if self._repository else Path(found)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise ModelError(f"{name} of {self._address!r} is not UTF-8 text: {error}") from None

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        try:
            found = {} if (text := self.text(name)) is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name} of {self._address!r} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ModelError(f"{name} of {self._address!r} does not hold a JSON object.")
        return found

    def _has(self, file: PurePosixPath) -> bool:
        return str(file) in self._listed if self._repository else Path(file).is_file()

    def _choose(self, folder: PurePosixPath, choice: str | None) -> PurePosixPath:
        files = map(PurePosixPath, self._listed if self._repository else Path(folder).rglob("*"))
        models = sorted(
            x.relative_to(folder)
            for x in files
            if x.suffix in _SUFFIXES and x.is_relative_to(folder) and self._has(x)
        )
        if not models:
            raise ModelError(
                f"{self._address!r} has no ONNX file. Export the model first, with ONNX Runtime "
                "GenAI's builder or with optimum."
            )
        for name in [choice] if choice else _USUAL_NAMES:
            named = [x for x in models if str(x) == name]
            if len(named := named or [x for x in models if name in (x.name, x.stem)]) == 1:
                return folder / named[0]
        if len(models) == 1 and not choice:
            return folder / models[0]
        fault = f"no one model called {choice!r}" if choice else "several models"
        raise InputError(
            f"{self._address!r} has {fault}. Give --file one of: {', '.join(map(str, models))}."
        )
