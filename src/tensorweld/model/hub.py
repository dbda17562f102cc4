"""Files from the Hugging Face hub, by the hub's own hf:// addresses."""

import contextlib
import posixpath
from pathlib import Path
from typing import Any

from tensorweld.errors import ModelError

SCHEME = "hf://"


def fetch(address: str, sibling: str = "") -> Path:
    """Download a file, or the one at the relative path `sibling` from it, to the hub's cache."""
    from huggingface_hub import hf_hub_download, parse_hf_uri

    advice = f"{address!r} should look like hf://owner/repo/file.onnx."
    try:
        place = parse_hf_uri(address)
    except ValueError as error:
        raise ModelError(f"{advice} {error}") from None
    if not (file := place.path_in_repo) or not place.is_repo:
        raise ModelError(advice)
    if sibling:
        file = posixpath.normpath(posixpath.join(posixpath.dirname(file), sibling))
    kind: dict[str, Any] = {} if place.type == "model" else {"repo_type": place.type}
    try:
        return Path(hf_hub_download(place.id, file, revision=place.revision, **kind))
    except Exception as error:  # The hub's client raises its own kinds and its HTTP library's.
        reason = " ".join(str(error).split())
        raise ModelError(
            f"The Hugging Face hub did not give {file!r} of {place.id}: {reason}"
        ) from error


def files(address: str) -> list[str]:
    """The paths in hf://owner/repo. Offline, those that were downloaded before."""
    import huggingface_hub as client

    repository, _, revision = address.removeprefix(SCHEME).partition("@")
    if not all(parts := repository.split("/")) or len(parts) != 2:
        raise ModelError(f"{address!r} should look like hf://owner/repo.")
    try:
        return client.list_repo_files(repository, revision=revision or None)
    except Exception as error:
        with contextlib.suppress(Exception):
            kept = client.snapshot_download(
                repository, revision=revision or None, local_files_only=True, allow_patterns=[]
            )
            return [str(path.relative_to(kept)) for path in Path(kept).rglob("*") if path.is_file()]
        reason = " ".join(str(error).split())
        raise ModelError(f"The Hugging Face hub did not list {repository}: {reason}") from error
