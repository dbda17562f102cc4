"""Where kernels run: a GPU, or Triton's interpreter. torch provides memory and streams."""

from __future__ import annotations

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton

from tensorweld.backends.cuda import driver
from tensorweld.backends.cuda.compiler import ALIGNMENT, compile_function
from tensorweld.backends.cuda.launch import Function
from tensorweld.backends.cuda.target import Target
from tensorweld.errors import InputError, UnsupportedError
from tensorweld.ir.dtype import Array, DType

Buffer: TypeAlias = torch.Tensor
Frame: TypeAlias = "ctypes.Array[ctypes.c_int64]"
Sender: TypeAlias = Callable[[Collection[int]], None]
"""Queues some launches. It is told which have operands that changed since its last call."""

_TORCH_TYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}
_OLDEST = 80


class Job(NamedTuple):
    """A launch, with its operands as slots of a frame."""

    function: Function
    aligned: tuple[bool, ...]
    slots: tuple[int, ...]
    programs: int


class Device(ABC):
    place: torch.device
    target: Target

    @abstractmethod
    def fits(self, function: Function, aligned: tuple[bool, ...]) -> bool:
        """Compile a function, and say whether there is enough shared memory for it."""

    @abstractmethod
    def sender(self, jobs: Sequence[Job], frame: Frame) -> Sender: ...

    @abstractmethod
    def shared_words(self, count: int) -> Buffer:
        """Zeros that kernels can write and the host can read."""

    @abstractmethod
    def mark(self) -> Callable[[], object]:
        """A function that waits for all that has been queued so far."""

    @abstractmethod
    def seconds(self, action: Callable[[], object]) -> float: ...

    def empty(self, shape: Sequence[int], dtype: DType) -> Buffer:
        return torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self.place)

    def upload(self, array: Array) -> Buffer:
        buffer = self.empty(array.shape, DType.of(array.dtype))
        if array.size:
            host = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
            buffer.view(-1).view(torch.uint8).copy_(torch.from_numpy(host))
        return buffer

    def download(self, buffer: Buffer, dtype: DType) -> Array:
        array = np.empty(buffer.shape, dtype.numpy)
        if array.size:
            host = torch.from_numpy(array.reshape(-1).view(np.uint8))
            host.copy_(buffer.detach().as_strided([array.size], [1]).view(torch.uint8))
        return array

    def adopt(self, value: Any, dtype: DType, name: str) -> Buffer:
        """An array or a tensor as a dense buffer here. One that already is so is not copied."""
        if not isinstance(value, torch.Tensor):
            if isinstance(value, np.ndarray | np.generic):
                return self.upload(np.asarray(value))
            value = torch.from_dlpack(value)  # type: ignore[attr-defined]
        tensor: Buffer = value
        if tensor.dtype is not _TORCH_TYPES[dtype]:
            raise InputError(f"{name!r} has dtype {tensor.dtype}, but should have {dtype}.")
        if tensor.device != self.place:
            raise InputError(f"{name!r} is on {tensor.device}, but the program is on {self.place}.")
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT or tensor.is_neg():
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        return tensor


class Gpu(Device):
    def __init__(self, index: int) -> None:
        card: Any = torch.cuda.get_device_properties(index)
        self.place = torch.device("cuda", index)
        self.target = Target(
            10 * card.major + card.minor,
            card.multi_processor_count,
            card.shared_memory_per_block_optin,
        )
        if self.target.capability < _OLDEST:
            raise UnsupportedError(
                f"device='cuda' needs compute capability 8.0 or later, but the {card.name} has "
                f"{card.major}.{card.minor}."
            )
        self.index, self.context = index, driver.Context(index)

    def fits(self, function: Function, aligned: tuple[bool, ...]) -> bool:
        binary = compile_function(function, aligned, self.target.capability)
        return binary.shared_bytes <= self.target.shared_bytes

    def sender(self, jobs: Sequence[Job], frame: Frame) -> Sender:
        calls = []
        for job in jobs:
            binary = compile_function(job.function, job.aligned, self.target.capability)
            words = [ctypes.addressof(frame) + 8 * slot for slot in job.slots]
            calls.append(driver.Call(self.context.load(binary), binary, job.programs, words))
        return _Queue(self, calls).send

    def shared_words(self, count: int) -> Buffer:
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def mark(self) -> Callable[[], object]:
        event = torch.cuda.current_stream(self.place).record_event()
        return event.synchronize  # type: ignore[no-any-return]

    def seconds(self, action: Callable[[], object]) -> float:
        stream = torch.cuda.current_stream(self.place)
        start, end = (torch.cuda.Event(True) for _ in range(2))  # type: ignore[no-untyped-call]
        # The GPU is kept busy while the host queues the work, so that only the kernels are timed.
        with torch.cuda.device(self.place):
            torch.cuda._sleep(400_000)  # type: ignore[no-untyped-call]
        start.record(stream)
        action()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


class _Queue:
    """Launches one at a time at first, and replays a graph if the same work comes again."""

    def __init__(self, gpu: Gpu, calls: Sequence[driver.Call]) -> None:
        self._gpu, self._calls = gpu, calls
        self._replay: driver.Replay | None = None
        self._is_repeat = False

    def send(self, changed: Collection[int]) -> None:
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(self._gpu.index))
        with self._gpu.context:
            # A graph cannot be launched while the caller records one of its own.
            if self._is_repeat and not torch.cuda.is_current_stream_capturing():
                if self._replay is None:
                    overlapping = self._gpu.target.overlaps_launches
                    self._replay, changed = driver.Replay(self._calls, overlapping), ()
                self._replay.launch(stream, changed)
                return
            self._replay, self._is_repeat = None, len(self._calls) > 1
            for call in self._calls:
                call.launch(stream)


class Interpreter(Device):
    """torch's CPU tensors stand for the device's."""

    place, target = torch.device("cpu"), Target(processors=1)

    def fits(self, function: Function, aligned: tuple[bool, ...]) -> bool:
        return True

    def sender(self, jobs: Sequence[Job], frame: Frame) -> Sender:
        from tensorweld.backends.cuda.interpreter import interpret

        def send(changed: Collection[int]) -> None:
            for job in jobs:
                interpret(job.function, [frame[slot] for slot in job.slots], job.programs)

        return send

    def shared_words(self, count: int) -> Buffer:
        return torch.zeros(count, dtype=torch.int64, device="cpu")

    def mark(self) -> Callable[[], object]:
        return lambda: None

    def seconds(self, action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start


_gpu = cache(Gpu)


def current_device() -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter()
    if not torch.cuda.is_available() or torch.version.cuda is None:
        lacking = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
        raise UnsupportedError(
            f"device='cuda' needs an NVIDIA GPU, but {lacking}. To check the kernels without one, "
            "slowly, set TRITON_INTERPRET=1."
        )
    return _gpu(torch.cuda.current_device())


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
