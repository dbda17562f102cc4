"""Files from the Hugging Face hub, as hf://owner/repo/path or hf://owner/repo@revision/path."""

import posixpath
from pathlib import Path

from tensorweld.errors import ModelError

SCHEME = "hf://"


def fetch(address: str, sibling: str = "") -> Path:
    """Download a file, or the one at the relative path `sibling` from it, to the hub's cache."""
    from huggingface_hub import hf_hub_download

    parts = address.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ModelError(f"{address!r} should look like hf://owner/repo/file.onnx.")
    owner, (repository, _, revision), file = parts[0], parts[1].partition("@"), parts[2]
    if sibling:
        file = posixpath.normpath(posixpath.join(posixpath.dirname(file), sibling))
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except Exception as error:  # The hub's client raises its own kinds and its HTTP library's.
        reason = " ".join(str(error).split())
        raise ModelError(
            f"The Hugging Face hub did not give {file!r} of {owner}/{repository}: {reason}"
        ) from error
