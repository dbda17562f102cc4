"""The few calls of NVIDIA's driver that load cubins, launch them and replay launches.

torch's CUDA graphs fix every address, so inputs and outputs would have to be copied. The driver
lets the addresses in a graph be changed between replays.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_int64, c_size_t, c_uint, c_ulonglong, c_void_p
from functools import cache
from typing import Any

from tensorweld.backends.cuda.compiler import Binary
from tensorweld.backends.cuda.launch import ENTRY
from tensorweld.errors import TensorweldError

_MAX_DYNAMIC_SHARED_BYTES = 8
_EVENT_WITHOUT_TIMING = 2
# A CUgraphEdgeData: the port that it leaves, the port that it enters, and its type.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1]).ljust(8, b"\0")
# Triton adds parameters for scratch memory, which these kernels do not use.
_NULL, _SPARE_PARAMETERS = c_void_p(), 4

_retired: list[tuple[str, c_void_p]] = []


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise TensorweldError(f"The GPU's driver refused {name}: {(text.value or b'').decode()}.")


def _made_by(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def _retire_with(owner: object, destructor: str, handle: c_void_p) -> None:
    """An owner can go at any time, but to destroy a graph spoils a capture that is under way."""
    weakref.finalize(owner, _retired.append, (destructor, handle))


def _destroy_retired() -> None:
    with suppress(IndexError):
        while True:
            call(*_retired.pop())


class Context:
    """Makes a GPU's context, the one that torch uses, this thread's for the length of a block."""

    def __init__(self, index: int) -> None:
        device = c_int()
        call("cuDeviceGet", byref(device), index)
        self._handle, self._left = _made_by("cuDevicePrimaryCtxRetain", device), byref(c_void_p())
        self._functions: dict[bytes, c_void_p] = {}

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._handle)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", self._left)

    def load(self, binary: Binary) -> c_void_p:
        if binary.cubin not in self._functions:
            with self:
                module = _made_by("cuModuleLoadData", binary.cubin)
                function = _made_by("cuModuleGetFunction", module, ENTRY.encode())
                call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
            self._functions[binary.cubin] = function
        return self._functions[binary.cubin]


class _NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("operands", c_void_p),
        ("extra", c_void_p),
    )


class Call:
    """A launch. Whenever it is made, it reads its size and its operands at these addresses."""

    def __init__(
        self, function: c_void_p, binary: Binary, programs: int, words: Sequence[int]
    ) -> None:
        addresses = [*words, *[ctypes.addressof(_NULL)] * _SPARE_PARAMETERS]
        self._operands = (c_void_p * len(addresses))(*addresses)
        self._programs, self._function = c_int64.from_address(programs), function
        self._rest = 1, 1, binary.threads, 1, 1, binary.shared_bytes
        operands, block = ctypes.addressof(self._operands), (binary.threads, 1, 1)
        self._node = _NodeParameters(function, (1, 1, 1), block, binary.shared_bytes, operands)

    def node(self) -> Any:
        self._node.grid[0] = self._programs.value
        return byref(self._node)

    def launch(self, stream: c_void_p) -> None:
        head = self._function, self._programs.value, *self._rest
        call("cuLaunchKernel", *head, stream, self._operands, None)


class Chain:
    """Calls that are launched one at a time at first, and as one graph when they come again."""

    def __init__(self, calls: Sequence[Call], awaited: int, overlapping: bool) -> None:
        """The host waits for the first `awaited`, while the rest run on.

        If `overlapping`, each kernel starts early, and must itself wait for the one before.
        """
        self.calls, self.awaited, self.overlapping = calls, awaited, overlapping
        self.event, self._is_repeat = Event() if awaited else None, False
        self._graph: _Graph | None = None

    def launch(self, stream: c_void_p, changed: Iterable[int], is_recording: bool) -> None:
        """A graph cannot be launched while the caller `is_recording` one of its own."""
        if is_recording or not self._is_repeat:
            self._graph, self._is_repeat = None, len(self.calls) > 1
            for count, each in enumerate(self.calls, 1):
                each.launch(stream)
                if self.event and count == self.awaited:
                    call("cuEventRecord", self.event.handle, stream)
        else:
            if self._graph is None:
                self._graph, changed = _Graph(self), ()
            self._graph.launch(stream, changed)
        if self.event:
            call("cuEventSynchronize", self.event.handle)


class _Graph:
    """Calls as a CUDA graph, which runs them in order for the cost of one launch."""

    def __init__(self, chain: Chain) -> None:
        _destroy_retired()
        graph, self._calls = _made_by("cuGraphCreate", 0), chain.calls
        self._nodes = [
            _made_by("cuGraphAddKernelNode", graph, None, c_size_t(0), x.node())
            for x in chain.calls
        ]
        # Edges have had kinds since CUDA 12.3.
        overlaps = chain.overlapping and hasattr(_driver(), "cuGraphAddDependencies_v2")
        version, edge = ("_v2", [_PROGRAMMATIC_EDGE]) if overlaps else ("", [])
        for pair in itertools.pairwise(self._nodes):
            call(f"cuGraphAddDependencies{version}", graph, *map(byref, pair), *edge, c_size_t(1))
        if chain.event:
            after = byref(self._nodes[chain.awaited - 1]), c_size_t(1)
            _made_by("cuGraphAddEventRecordNode", graph, *after, chain.event.handle)
        self._graph = _made_by("cuGraphInstantiateWithFlags", graph, c_ulonglong(0))
        _retire_with(self, "cuGraphDestroy", graph)
        _retire_with(self, "cuGraphExecDestroy", self._graph)

    def launch(self, stream: c_void_p, changed: Iterable[int]) -> None:
        """`changed` are the calls whose operands are not those of the last replay."""
        for n in changed:
            node = self._calls[n].node()
            call("cuGraphExecKernelNodeSetParams", self._graph, self._nodes[n], node)
        call("cuGraphLaunch", self._graph, stream)


class Event:
    """A point in a stream that the host can wait for."""

    def __init__(self) -> None:
        self.handle = _made_by("cuEventCreate", _EVENT_WITHOUT_TIMING)
        _retire_with(self, "cuEventDestroy_v2", self.handle)
