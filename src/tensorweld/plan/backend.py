"""All that the plan layer asks of a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.pages import map_pages

if TYPE_CHECKING:
    from tensorweld.fusion.partition import Partition
    from tensorweld.kernel.stage import FusedStep
    from tensorweld.plan.layout import HostWork, Part

Progress: TypeAlias = Callable[[int, int], None]
Sizes: TypeAlias = Mapping[str, int]
Entry: TypeAlias = Callable[..., list[Any] | None]
"""Runs on exactly the arrays that it expects (dtypes, shapes, C order), or else gives None."""
BATCH = "#batch"
"""The name of a size in what `Backend.repeat` gives."""


def declining(*arrays: Any) -> None:
    """The entry that takes no call."""


class Stretch(NamedTuple):
    """Work that the device does with no Python in between."""

    code: Any
    """What the back end gave for it."""
    taken: tuple[TensorType, ...]
    made: tuple[TensorType, ...]


class Image(NamedTuple):
    """What the stretches of a plan share."""

    objects: Mapping[str, bytes]
    constants: Sequence[Array] = ()
    """As the kernels read them."""
    recipes: Sequence[Any] = ()
    """How to make each from the graph's constants. Either list is enough."""


class Routine(ABC):
    """A stretch that is ready to run at any sizes, from any number of threads."""

    @abstractmethod
    def run(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        """The values that it makes from those that it takes."""

    def entry(self, sizes: Sizes) -> Entry:
        """A quicker way to run again and again at these sizes."""
        return declining


class Backend(ABC):
    """One is made for each compilation."""

    identity: str | None = None
    """All that its code depends on. Without one, its plans are not stored."""

    @abstractmethod
    def compile(
        self, fused: Partition, steps: Sequence[FusedStep], border: Sequence[Tensor]
    ) -> Any:
        """The code of a stretch. `border` are the tensors that it takes, then those it makes."""

    def join(
        self,
        parts: Sequence[Part],
        types: Sequence[TensorType],
        taken: Sequence[int],
        made: Sequence[int],
        checks: Sequence[Check],
    ) -> Any:
        """The code of one stretch for all these parts, or None if it takes Python to run them.

        `types`, `taken` and `made` go by the values' numbers. `checks` wait for measured sizes.
        """
        return None

    def repeat(self, loop: HostWork) -> Stretch | None:
        """A batch of trips, for a loop whose results' shapes are not known beforehand.

        It takes the trip to stop at, whether to go on, and the body's inputs, and updates the flag
        and the trip's number. It makes the state, and stacks with room for `BATCH` rows.
        """
        return None

    @abstractmethod
    def finish(self, progress: Progress | None) -> Image:
        """Complete all that has been compiled."""

    def rest(self) -> None:  # noqa: B027
        """Stop any work that `compile` has started, whether or not `finish` was reached."""

    @abstractmethod
    def link(self, image: Image) -> tuple[Image, Callable[[Stretch], Routine]]:
        """The image with its constants, and what makes routines of its stretches."""

    @abstractmethod
    def listing(self, fused: Partition, step: FusedStep, form: str) -> str:
        """A step's code, as "llvm", "asm" or "triton"."""

    @abstractmethod
    def on_host(self, value: Any, dtype: DType) -> Array: ...

    def on_device(self, value: Any, dtype: DType) -> Any:
        """The value where kernels read it, so that many calls can do so without a copy."""
        return np.asarray(value, dtype.numpy)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Room to be filled bit by bit. Here it takes no memory before then."""
        pages = map_pages(math.prod(shape) * dtype.itemsize, whole_pages=False)
        return np.ndarray(shape, dtype.numpy, pages)

    def stack(self, rows: Sequence[Any], dtype: DType) -> Any:
        return np.stack(rows)

    @abstractmethod
    def writable(self, value: Any, dtype: DType, copy: bool = False) -> Any:
        """The value itself if kernels can write into it, or else a copy."""

    @abstractmethod
    def copy_into(self, target: Any, buffer: Any, dtype: DType) -> None: ...

    def as_pairs(self, value: Any) -> Any:
        """A view of complex numbers, with their parts along a new last axis."""
        array = np.asarray(value)
        return array[..., None].view(array.real.dtype)

    def as_complex(self, pairs: Any) -> Any:
        return pairs.view(np.result_type(pairs, 1j))[..., 0]

    @abstractmethod
    def seconds(self, action: Callable[[], object]) -> float: ...
