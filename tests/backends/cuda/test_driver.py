"""The launches that reach the driver, seen by a stand-in that has its C prototypes."""

import ctypes
import itertools
import weakref
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_uint, c_uint64
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorweld.backends.cuda import device
from tensorweld.backends.cuda.compiler import Binary
from tensorweld.backends.cuda.device import Gpu, Job
from tensorweld.backends.cuda.runtime import driver
from tensorweld.errors import TensorweldError

P, OUT, STREAM = ctypes.c_void_p, POINTER(ctypes.c_void_p), 2**40 + 7


class Node(ctypes.Structure):
    _fields_ = (("function", P), ("sizes", c_uint * 7), ("operands", POINTER(POINTER(c_int64))))


class FakeDriver:
    """Like the real one, it copies a node's operands when it is told of them."""

    def __init__(self):
        self.ran, self.nodes, self.edges, self.replays = [], {}, [], 0
        self.destroyed, self.marked = [], None
        handles = itertools.count(2**40)

        def make(out, *_):
            out[0] = next(handles)

        def describe(_, handle, node):
            self.nodes[handle] = node[0].sizes[0], node[0].operands[0][0]

        def add(out, graph, _, count, node):
            make(out)
            describe(graph, out[0], node)

        def launch(function, programs, *rest):
            assert rest[-3] == STREAM
            self.ran.append((programs, rest[-2][0][0]))

        def replay(graph, stream):
            self.replays += stream == STREAM
            for handle, node in self.nodes.items():
                self.ran += [node, "mark"] if handle == self.marked else [node]

        def add_mark(out, graph, after, count, event):
            make(out)
            [self.marked] = after[:count]

        def link(graph, first, second, edge, count):
            self.edges.append((second[0] - first[0], edge and ctypes.string_at(edge, 3)))

        def nothing(*_):
            pass

        for name, (action, *types) in {
            "cuDeviceGet": (nothing, P, c_int),
            "cuDevicePrimaryCtxRetain": (make, OUT, c_int),
            "cuCtxPushCurrent_v2": (nothing, P),
            "cuCtxPopCurrent_v2": (nothing, P),
            "cuModuleLoadData": (make, OUT, P),
            "cuModuleGetFunction": (make, OUT, P, P),
            "cuFuncSetAttribute": (nothing, P, c_int, c_int),
            "cuLaunchKernel": (launch, P, *[c_uint] * 7, P, POINTER(POINTER(c_int64)), P),
            "cuGraphCreate": (make, OUT, c_uint),
            "cuGraphAddKernelNode": (add, OUT, P, P, c_size_t, POINTER(Node)),
            "cuGraphAddEventRecordNode": (add_mark, OUT, P, OUT, c_size_t, P),
            "cuGraphAddDependencies": (lambda *x: link(*x[:3], None, x[3]), P, OUT, OUT, c_size_t),
            "cuGraphAddDependencies_v2": (link, P, OUT, OUT, P, c_size_t),
            "cuGraphInstantiateWithFlags": (make, OUT, P, c_uint64),
            "cuGraphExecKernelNodeSetParams": (describe, P, P, POINTER(Node)),
            "cuGraphLaunch": (replay, P, P),
            "cuGraphDestroy": (nothing, P),
            "cuGraphExecDestroy": (self.destroyed.append, P),
            "cuEventCreate": (make, OUT, c_uint),
            "cuEventRecord": (lambda event, stream: self.ran.append("mark"), P, P),
            "cuEventSynchronize": (lambda event: self.ran.append("wait"), P),
            "cuEventDestroy_v2": (nothing, P),
            "cuGetErrorString": (nothing, c_int, P),
        }.items():
            setattr(self, name, _exported(action, types))


def _exported(action, types):
    """Without argument types on the calling side, as a function of a real library has none."""
    callback = CFUNCTYPE(c_int, *types)(lambda *arguments: action(*arguments) or 0)
    function = ctypes.cast(callback, CFUNCTYPE(c_int))
    function.argtypes = None
    return function


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDriver()
    card = SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=1 << 17
    )
    monkeypatch.setattr(driver, "_driver", lambda: fake)
    monkeypatch.setattr(driver, "_retired", [])
    monkeypatch.setattr(device, "compile_function", lambda *_: Binary(b"cubin", 0, 128, {}))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    return fake


def test_a_repeated_call_replays_a_graph_with_its_own_addresses_and_programs(fake):
    frame = (c_int64 * 4)(10, 20, 5, 6)
    send = Gpu(0).sender([Job(None, (), (1,), 2), Job(None, (), (0,), 3)], frame, 0)
    send([0, 1])
    frame[0] = 2**45
    send([1])
    frame[1:3] = 21, 7
    send([0])
    assert fake.ran == [(5, 20), (6, 10), (5, 20), (6, 2**45), (7, 21), (6, 2**45)]
    assert (fake.replays, fake.edges) == (2, [(1, b"\1\0\1")])


def test_a_driver_without_kinds_of_edge_gets_plain_ones(fake):
    del fake.cuGraphAddDependencies_v2
    send = Gpu(0).sender([Job(None, (), (0,), 1)] * 2, (c_int64 * 2)(10, 1), 0)
    send([0])
    send([])
    assert (fake.replays, fake.edges) == (1, [(1, None)])


def test_the_host_waits_for_the_first_launches_of_one_graph_once_all_are_queued(fake):
    frame = (c_int64 * 4)(10, 20, 30, 1)
    send = Gpu(0).sender([Job(None, (), (n,), 3) for n in range(3)], frame, 1)
    for frame[2] in (31, 32, 33):
        fake.ran.clear()
        send([2])
        assert fake.ran == [(1, 10), "mark", (1, 20), (1, frame[2]), "wait"]
    assert fake.replays == 2


def test_no_graph_is_launched_or_destroyed_while_the_caller_records(fake, monkeypatch):
    send = Gpu(0).sender([Job(None, (), (0,), 0)] * 2, (c_int64 * 1)(), 0)
    seen = []
    for recording in False, False, True, False:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda now=recording: now)
        send([])
        seen.append((fake.replays, len(fake.destroyed)))
    assert seen == [(0, 0), (1, 0), (1, 0), (2, 1)]


def test_weights_are_lent_to_each_stream_and_scratch_goes_with_the_program(fake, monkeypatch):
    lent, gpu = [], Gpu(0)
    gpu.place = torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: STREAM)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, at: lent.append((x.tolist(), at)))
    weights, _other = gpu.upload(np.int32([3, 5])), gpu.upload(np.int32([7]))
    send = gpu.sender([Job(None, (), (0,), 1)], (c_int64 * 2)(weights.data_ptr(), 9), 0)
    send([])
    send([])
    assert lent == [([3, 5], STREAM)]
    arena = weakref.ref(gpu.arena(300))
    assert gpu.arena(200) is arena()
    del send
    assert arena() is None


@pytest.mark.parametrize(("columns", "fits"), [(512, True), (768, False)])
def test_a_kernel_must_fit_in_tensor_memory(fake, monkeypatch, columns, fits):
    monkeypatch.setattr(device, "compile_function", lambda *_: Binary(b"", 0, 128, {}, columns))
    assert Gpu(0).fits(None, ()) == fits


def test_a_refusal_is_an_error(fake):
    fake.cuDeviceGet = lambda *_: 101
    with pytest.raises(TensorweldError, match="refused cuDeviceGet"):
        Gpu(0)
