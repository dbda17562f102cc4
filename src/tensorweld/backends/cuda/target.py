"""What the schedules need to know about a GPU, and about the sizes of a call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensorweld.ir.size import Size

WARP = 32

Precision: TypeAlias = Literal["ieee", "split", "tf32"]
"""How float32 is multiplied: by FMA, as three bfloat16 parts on the tensor cores, or rounded."""


@dataclass(frozen=True)
class Target:
    """The defaults are an H100's."""

    capability: int = 90
    processors: int = 132
    shared_bytes: int = 227 << 10
    precision: Precision = "ieee"
    exact: bool = False
    """No online softmax, and no atomic sums of floats."""

    @property
    def overlaps_launches(self) -> bool:
        """A kernel can be set up while the one before it runs, and then wait for that one."""
        return self.capability >= 90


def power_of_two(number: int) -> int:
    """The smallest that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def rounded(value: int) -> int:
    return ((value > 0) - (value < 0)) * power_of_two(abs(value))


class Ceilings:
    """A call's symbolic sizes, known only up to a power of two.

    It remembers what it was asked, so code that was made with it serves every call that would
    have given the same answers.
    """

    def __init__(self, value_of: Callable[[Size], int]) -> None:
        self.value_of = value_of
        self.answers: dict[Size, int] = {}

    def __call__(self, size: Size) -> int:
        return max(self._signed(size), 0)

    def magnitude(self, size: Size) -> int:
        return abs(self._signed(size))

    def _signed(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return self.answers.setdefault(size, rounded(self.value_of(size)))

    def hold_for(self, value_of: Callable[[Size], int]) -> bool:
        return all(rounded(value_of(size)) == known for size, known in self.answers.items())
