"""Whether anybody else could have put something in the cache, whose native code gets run."""

from contextlib import suppress
from pathlib import Path

from tensorweld.system import host


def exposed_part(folder: Path) -> Path | None:
    """The first on the way to a resolved folder that others control. The rest need not exist."""
    with suppress(OSError):
        for part in (*reversed(folder.parents), folder):
            if host.is_exposed(part, is_parent=part != folder):
                return part
    return None


def make_private(folder: Path) -> None:
    """`mkdir` would give the parents the usual mode."""
    if not folder.is_dir() and folder != folder.parent:
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
