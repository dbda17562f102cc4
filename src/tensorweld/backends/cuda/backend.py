"""An NVIDIA GPU, as the plan layer sees it."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorweld.backends.cuda.compiler import compile_function
from tensorweld.backends.cuda.device import Buffer, current_device
from tensorweld.backends.cuda.stretch import Launches
from tensorweld.backends.cuda.target import Ceilings, Precision
from tensorweld.backends.cuda.workshop import Workshop, alignment_of
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import symbols_of
from tensorweld.kernel.stage import FusedStep
from tensorweld.plan.backend import Backend, Image, Progress, Routine, Sizes, Stretch
from tensorweld.plan.plan import SHAPES_KEPT
from tensorweld.plan.sizes import evaluator_of
from tensorweld.plan.variants import Variants

_LISTINGS = {"llvm": "llir", "asm": "ptx"}


class _Code(NamedTuple):
    """Tiles are chosen for a call's sizes, so the steps are scheduled as they are bound."""

    workshop: Workshop
    steps: Sequence[FusedStep]
    border: Sequence[Tensor]


class CudaBackend(Backend):
    def __init__(self, exact: bool, allows_tf32: bool) -> None:
        self._device, self._exact = current_device(), exact
        self._precision: Precision = "ieee" if exact else "tf32" if allows_tf32 else "split"
        self._workshops: dict[Graph, Workshop] = {}
        self._last: Partition | None = None

    def _workshop(self, fused: Partition) -> Workshop:
        if fused.graph not in self._workshops:
            self._workshops[fused.graph] = Workshop(
                self._device, fused, self._exact, self._precision
            )
        return self._workshops[fused.graph]

    def compile(
        self, fused: Partition, steps: Sequence[FusedStep], border: Sequence[Tensor]
    ) -> _Code:
        self._last = fused
        return _Code(self._workshop(fused), steps, border)

    def finish(self, progress: Progress | None) -> Image:
        """Compiles the outermost graph's kernels for typical sizes. Its outputs come last."""
        if fused := self._last:
            steps = [step for step in fused.steps if isinstance(step, FusedStep)]
            self._workshop(fused).launches(steps, Ceilings(fused.model.typical), progress)
        return Image({})

    def link(self, image: Image) -> tuple[Image, Callable[[Stretch], Routine]]:
        return image, _CudaRoutine

    def listing(self, fused: Partition, step: FusedStep, form: str) -> str:
        typical, capability = fused.model.typical, self._device.target.capability
        [launches] = self._workshop(fused).launches([step], Ceilings(typical))
        if form == "triton":
            return "\n".join(launch.function.source for launch in launches)
        binaries = (
            compile_function(x.function, alignment_of(x, typical), capability) for x in launches
        )
        return "\n".join(binary.listings[_LISTINGS[form]] for binary in binaries)

    def on_host(self, value: Any, dtype: DType) -> Array:
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value, dtype.numpy)
        return self._device.download(self.on_device(value, dtype), dtype)

    def on_device(self, value: Any, dtype: DType) -> Buffer:
        return self._device.adopt(value, dtype, "An input")

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        return self._device.empty(shape, dtype).zero_()

    def stack(self, rows: Sequence[Any], dtype: DType) -> Buffer:
        return torch.stack([self.on_device(x, dtype) for x in rows])

    def writable(self, value: Any, dtype: DType, copy: bool = False) -> Buffer:
        if isinstance(value, np.ndarray | np.generic):  # `adopt` shares its copies of small arrays.
            return self._device.upload(np.asarray(value, dtype.numpy))
        buffer = self.on_device(value, dtype)
        return buffer.detach().clone() if copy else buffer

    def copy_into(self, target: Any, buffer: Any, dtype: DType) -> None:
        if isinstance(target, np.ndarray):
            target[...] = self._device.download(buffer, dtype)
        else:
            tensor = target if isinstance(target, torch.Tensor) else torch.from_dlpack(target)  # type: ignore[attr-defined]
            tensor.detach().copy_(buffer)

    def as_pairs(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return super().as_pairs(value)
        tensor = value if isinstance(value, torch.Tensor) else torch.from_dlpack(value)  # type: ignore[attr-defined]
        return torch.view_as_real(tensor.detach().resolve_conj())

    def as_complex(self, pairs: Any) -> Any:
        return torch.view_as_complex(pairs)

    def seconds(self, action: Callable[[], object]) -> float:
        return self._device.seconds(action)


class _CudaRoutine(Routine):
    def __init__(self, stretch: Stretch) -> None:
        self._code: _Code = stretch.code
        self._dtypes, shapes = [x.dtype for x in stretch.made], [x.shape for x in stretch.made]
        self._symbols = symbols_of(*itertools.chain(*shapes))
        self._shapes = evaluator_of(shapes, self._symbols)
        self._launches: Variants[Launches] = Variants(SHAPES_KEPT)

    def run(self, arrays: Sequence[Any], sizes: Sizes) -> list[Buffer]:
        (workshop, _, border), device = self._code, self._code.workshop.device
        key = tuple(map(sizes.get, workshop.moving.steady))
        make = partial(Launches, *self._code, sizes)
        launches = self._launches.obtain(key, make, lambda x: x.serves(sizes))
        shapes = self._shapes(*map(sizes.__getitem__, self._symbols))
        taken = [device.adopt(a, x.dtype, x.name) for a, x in zip(arrays, border, strict=False)]
        made = list(map(device.empty, shapes, self._dtypes))
        launches.run(taken + made, sizes)
        return made
