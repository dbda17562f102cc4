"""Where kernels run: a GPU, or Triton's interpreter. torch provides memory and streams."""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import triton

from tensorweld.backends.cuda.compiler import ALIGNMENT, compile_function
from tensorweld.backends.cuda.launch import Function
from tensorweld.backends.cuda.runtime import driver
from tensorweld.backends.cuda.target import Target, power_of_two
from tensorweld.errors import InputError, UnsupportedError
from tensorweld.ir.dtype import Array, DType

Buffer: TypeAlias = torch.Tensor
Frame: TypeAlias = "ctypes.Array[ctypes.c_int64]"
Sender: TypeAlias = Callable[[Collection[int]], None]
"""Queues some launches. It is told which have operands that changed since its last call."""

_TORCH_TYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}
_OLDEST = 80
_TENSOR_MEMORY_COLUMNS = 512
_MOST_ARENA_BYTES_KEPT = 1 << 26
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 512, 1 << 14


class Job(NamedTuple):
    """A launch, with its operands and the number of its programs as slots of a frame."""

    function: Function
    aligned: tuple[bool, ...]
    slots: tuple[int, ...]
    programs: int


class _Arena(threading.local):
    stream = 0
    buffer: Buffer | None = None


class Device(ABC):
    place: torch.device
    target: Target

    def __init__(self) -> None:
        # A copy to the device waits for the stream, which costs more than a small call's kernels.
        self._remembered = lru_cache(_MOST_REMEMBERED)(self._upload_bytes)
        self._arena = _Arena()
        self.uploads = weakref.WeakValueDictionary[int, Buffer]()
        """By address."""

    def forget(self) -> None:
        """Give torch back the memory that is kept between calls."""
        self._arena = _Arena()
        self._remembered.cache_clear()

    @abstractmethod
    def fits(self, function: Function, aligned: tuple[bool, ...]) -> bool:
        """Compile a function, and say whether there is enough shared and tensor memory."""

    @abstractmethod
    def sender(self, jobs: Sequence[Job], frame: Frame, awaited: int) -> Sender:
        """It returns once the first `awaited` jobs have finished, while the rest run on."""

    @abstractmethod
    def shared_words(self, count: int) -> Buffer:
        """Zeros that kernels can write and the host can read."""

    @abstractmethod
    def stream(self) -> int:
        """The handle of the queue that this thread's work goes to."""

    @abstractmethod
    def is_recording(self) -> bool:
        """Is the caller capturing a CUDA graph of its own?"""

    @abstractmethod
    def seconds(self, action: Callable[[], object]) -> float: ...

    def empty(self, shape: Sequence[int], dtype: DType) -> Buffer:
        return torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self.place)

    def arena(self, nbytes: int) -> Buffer:
        """Scratch for one call. A small one stays, since a new address costs more than its kernels.

        What one thread queues on one stream runs in order, so all of that can share it.
        """
        if nbytes > _MOST_ARENA_BYTES_KEPT or self.is_recording():
            return self.empty([nbytes], DType.UINT8)
        stream, kept = self.stream(), self._arena
        if kept.buffer is None or kept.stream != stream or kept.buffer.nbytes < nbytes:
            kept.stream, kept.buffer = stream, self.empty([power_of_two(nbytes)], DType.UINT8)
        return kept.buffer

    def upload(self, array: Array) -> Buffer:
        buffer = self.empty(array.shape, DType.of(array.dtype))
        if array.size:
            host = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
            buffer.view(-1).view(torch.uint8).copy_(torch.from_numpy(host))
            self.uploads[buffer.data_ptr()] = buffer
        return buffer

    def download(self, buffer: Buffer, dtype: DType) -> Array:
        array = np.empty(buffer.shape, dtype.numpy)
        if array.size:
            host = torch.from_numpy(array.reshape(-1).view(np.uint8))
            host.copy_(buffer.detach().as_strided([array.size], [1]).view(torch.uint8))
        return array

    def _brought_over(self, array: Array, name: str) -> Buffer:
        if not array.size:
            return self.upload(array)
        if self.is_recording():
            raise UnsupportedError(
                f"{name!r} is on the host, so this call cannot be recorded in a CUDA graph. "
                "Pass it as a CUDA tensor."
            )
        if array.nbytes > _MOST_REMEMBERED_BYTES:
            return self.upload(array)
        return self._remembered(array.tobytes(), array.dtype, array.shape, self.stream())

    def _upload_bytes(self, data: bytes, dtype: Any, shape: tuple[int, ...], stream: int) -> Buffer:
        """Each `stream` has its own copy, since torch reuses freed memory in a stream's order."""
        return self.upload(np.frombuffer(data, dtype).reshape(shape))

    def adopt(self, value: Any, dtype: DType, name: str) -> Buffer:
        """An array or a tensor as a dense buffer here. One that already is so is not copied."""
        if not isinstance(value, torch.Tensor):
            if isinstance(value, np.ndarray | np.generic):
                return self._brought_over(np.asarray(value, dtype.numpy), name)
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
        super().__init__()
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
        is_narrow = binary.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS
        return is_narrow and binary.shared_bytes <= self.target.shared_bytes

    def sender(self, jobs: Sequence[Job], frame: Frame, awaited: int) -> Sender:
        calls = []
        for job in jobs:
            binary = compile_function(job.function, job.aligned, self.target.capability)
            programs, *words = (ctypes.addressof(frame) + 8 * n for n in (job.programs, *job.slots))
            calls.append(driver.Call(self.context.load(binary), binary, programs, words))
        queue = _Queue(self, calls, frame, awaited)
        weakref.finalize(queue, self.forget)
        return queue.send

    def shared_words(self, count: int) -> Buffer:
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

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
    def __init__(self, gpu: Gpu, calls: Sequence[driver.Call], frame: Frame, awaited: int) -> None:
        self._gpu, self._streams = gpu, set[int | None]()
        self._weights = [gpu.uploads[word] for word in frame if word in gpu.uploads]
        with gpu.context:
            self._chain = driver.Chain(calls, awaited, gpu.target.overlaps_launches)

    def send(self, changed: Collection[int]) -> None:
        stream, is_recording = ctypes.c_void_p(self._gpu.stream()), self._gpu.is_recording()
        if stream.value not in self._streams:
            # Otherwise torch could reuse a freed program's weights while this stream reads them.
            self._streams.add(stream.value)
            for buffer in self._weights:
                buffer.record_stream(torch.cuda.current_stream(self._gpu.place))
        with self._gpu.context:
            self._chain.launch(stream, changed, is_recording)


class Interpreter(Device):
    """torch's CPU tensors stand for the device's."""

    place, target = torch.device("cpu"), Target(processors=1)

    def fits(self, function: Function, aligned: tuple[bool, ...]) -> bool:
        return True

    def sender(self, jobs: Sequence[Job], frame: Frame, awaited: int) -> Sender:
        from tensorweld.backends.cuda.runtime.interpreter import interpret

        def send(changed: Collection[int]) -> None:
            for job in jobs:
                interpret(job.function, [frame[slot] for slot in job.slots], frame[job.programs])

        return send

    def shared_words(self, count: int) -> Buffer:
        return torch.zeros(count, dtype=torch.int64, device="cpu")

    def stream(self) -> int:
        return 0

    def is_recording(self) -> bool:
        return False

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
