"""What a session's options change in a model as it is read. editing.py makes the changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tensorweld.ir.dtype import Array


@dataclass(frozen=True, eq=False)
class Overrides:
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Named sizes to fix."""
    denoted_sizes: Mapping[str, int] = field(default_factory=dict)
    """The same by denotation, in lower case."""
    initializers: Mapping[str, Array] = field(default_factory=dict)
    files: Mapping[str, Array] = field(default_factory=dict)
    """The bytes of files of external data, by location."""
    folder: str = ""
    """Where the external data of a model without a path lies."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def has_weights(self) -> bool:
        return bool(self.initializers or self.files)

    def folder_for(self, source: object) -> Path | None:
        if isinstance(source, Path):
            return source.parent
        return Path(self.folder) if self.folder else None


NO_OVERRIDES = Overrides()
