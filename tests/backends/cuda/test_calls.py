"""Calling compiled programs: tensors in and out, replays, host steps and errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import torch

import tensorweld as tw
from tensorweld import pipeline
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import placeholder
from tensorweld.ops import checking
from tests.backends.cuda.helpers import checked, floats


def several_kernels(x, y):
    return (x @ y.T - x.sum(0).max()).T @ x, x + 1


def test_tensors_stay_on_the_device_and_each_call_has_fresh_results(place):
    compiled = tw.jit(several_kernels, device="cuda")
    calls = [[x * n for x in floats((19, 33), (21, 33))] for n in range(1, 6)]
    tensors = [[torch.from_numpy(x).to(place) for x in arrays] for arrays in calls]
    tensors[3][0] = tensors[3][0].T.contiguous().T
    tensors[4][1] = torch.cat([tensors[4][1][:1], tensors[4][1]])[1:]
    for arrays, results in zip(calls, [compiled(*given) for given in tensors], strict=True):
        for found, wanted in zip(results, several_kernels(*arrays), strict=True):
            assert found.device.type == place
            np.testing.assert_allclose(found.cpu(), wanted, atol=1e-5 * np.abs(wanted).max())
    assert len(compiled.compilations) == 1
    assert compiled.verify(*tensors[0])
    assert all(kernel.seconds > 0 for kernel in compiled.profile(*tensors[0]).kernels)


def test_a_model_takes_tensors_or_arrays_and_survives_saving(place, tmp_path):
    x, w = floats((19, 33), (33, 5))
    graph = tw.jit(lambda x: np.tanh(x @ w)).graph(x)
    tw.compile(graph, device="cuda").save(tmp_path / "model.tw")
    model, tensor = tw.load(tmp_path / "model.tw"), torch.from_numpy(x).to(place)
    np.testing.assert_allclose(model(x), np.tanh(x @ w), atol=1e-5)
    np.testing.assert_array_equal(model(tensor).cpu(), model(x))
    with pytest.raises(tw.InputError, match="has dtype float64, but the model takes float32"):
        model(tensor.double())
    with pytest.raises(tw.InputError, match=r"has shape \(3, 33\)"):
        model(tensor[:3])


def test_an_array_needs_no_more_than_dlpacks_two_methods(place):
    class Bare:
        def __init__(self, array):
            tensor = torch.from_numpy(array).to(place)
            self.export, self.device = tensor.__dlpack__, tensor.__dlpack_device__()

        def __dlpack__(self, **options):
            return self.export(**options)

        def __dlpack_device__(self):
            return self.device

    compiled = tw.jit(lambda x: x + 1, device="cuda")
    for x in floats((3, 5), (3, 5), (7,)):
        np.testing.assert_array_equal(compiled(Bare(x)).cpu(), x + 1)
    model = tw.compile(compiled.graph(x), device="cuda")
    np.testing.assert_array_equal(model(Bare(x)).cpu(), x + 1)


def test_a_check_fails_the_call_even_if_its_result_is_not_used(place):
    x = placeholder("x", DType.FLOAT32, ("rows", 7))
    checks = [checking.checked(x, x < 9, "too large"), checking.checked(x, x > -9, "too small")]
    model = tw.compile(Graph([x], [checks[0] + 1], size_sources=checks), device="cuda")
    [good] = floats((5, 7))
    for value, message in (10, "too large"), (-10, "too small"):
        with pytest.raises(tw.InputError, match=f"^{message}.$"):
            model(np.where(np.eye(5, 7, 6), value, good))
        np.testing.assert_array_equal(model(good), good + 1)


def test_a_captured_array_is_read_afresh_at_each_call(place):
    x, scale = floats((5, 7), (7,))
    compiled, tensor = tw.jit(lambda x: x * scale, device="cuda"), torch.from_numpy(x).to(place)
    for step in 0, 0, 1, -1:
        scale[3] += step
        np.testing.assert_array_equal(compiled(tensor).cpu(), x * scale)


def test_sizes_of_zero(place):
    compiled = tw.jit(lambda x, w: (x @ w, x.sum(0), x + 1), device="cuda")
    for rows, depth in (3, 5), (0, 5), (4, 0), (0, 0), (6, 7):
        x, w = np.ones((rows, depth), np.float32), np.ones((depth, 9), np.float32)
        results = compiled(*(torch.from_numpy(array).to(place) for array in (x, w)))
        for found, wanted in zip(results, (x @ w, x.sum(0), x + 1), strict=True):
            np.testing.assert_array_equal(found.cpu(), wanted, strict=True)


def test_a_bad_index_fails_that_call_alone(place):
    table, ids = floats((11, 40))[0], np.int64([[3, -11], [10, 0]])
    compiled = tw.jit(lambda table, ids: (table[ids] @ table.T).sum(0), device="cuda")
    for bad in (11, -12, 2**40):
        with pytest.raises(tw.InputError, match=f"Index {bad} is out of range .* size 11"):
            compiled(table, np.where(ids == 10, bad, ids))
        np.testing.assert_allclose(compiled(table, ids), (table[ids] @ table.T).sum(0), atol=1e-4)


@pytest.mark.parametrize("exact", [False, True])
def test_scatters_with_repeated_indices(place, exact):
    def function(base, ids, updates):
        replaced, summed = base.copy(), base.copy()
        replaced[ids] = updates
        np.add.at(summed, ids, updates)
        return replaced, summed

    base, updates = floats((7, 37), (40, 37))
    checked(function, base, np.random.default_rng(0).integers(-7, 7, 40), updates, exact=exact)


def test_an_onnx_model_with_host_steps_and_a_subgraph(place):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[n] x, bool doubles) => (float[m] y) {
            zero = Sub(x, x)
            positive = Greater(x, zero)
            kept = Compress<axis = 0>(x, positive)
            y = If(doubles) <
                then_branch = a () => (float[m] twice) { twice = Add(kept, kept) },
                else_branch = b () => (float[m] negated) { negated = Neg(kept) }
            >
        }""")
    compiled, [x] = tw.compile(model, device="cuda"), floats((23,))
    np.testing.assert_array_equal(compiled(x, True), 2 * x[x > 0])
    negated = compiled(torch.from_numpy(x[:9]).to(place), False)
    np.testing.assert_array_equal(negated.cpu(), -x[:9][x[:9] > 0])
    assert any(kernel.on_host for kernel in compiled.report().kernels)


def test_a_node_name_does_not_reach_the_source(place):
    x = placeholder("x\nraise SystemExit", DType.FLOAT32, ["n'); import os #", 3])
    model = tw.compile(tw.Graph([x], [x * 2]), device="cuda")
    np.testing.assert_array_equal(model(np.ones((5, 3), np.float32)), 2)
    source = model.report().kernels[0].source("triton")
    assert "raise" not in source
    assert "import" not in source


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(tw.UnsupportedError, match=r"needs an NVIDIA GPU.*TRITON_INTERPRET=1"):
        tw.jit(np.negative, device="cuda")(np.ones(3))


def test_without_the_extra_it_says_so(monkeypatch):
    monkeypatch.setattr(pipeline, "find_spec", lambda name: None if name == "triton" else name)
    with pytest.raises(tw.UnsupportedError, match=r"needs triton.*`cuda` extra"):
        tw.jit(np.negative, device="cuda")(np.ones(3))


@pytest.mark.gpu
def test_threads_streams_and_the_callers_own_graph():
    compiled = tw.jit(several_kernels, device="cuda")
    x, y = (torch.from_numpy(array).cuda() for array in floats((190, 330), (210, 330)))
    wanted = [compiled(x * n, y)[0] for n in range(4)]
    torch.cuda.synchronize()

    def work(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(compiled(x * n, y)[0], wanted[n]) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x, y)[0]
    x *= 3
    graph.replay()
    assert torch.equal(result, wanted[3])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_call_that_needs_the_host_refuses_to_be_recorded():
    table, ids = torch.randn(11, 40, device="cuda"), torch.tensor([3, 5], device="cuda")
    gather, scale = tw.jit(lambda x, i: x[i], device="cuda"), tw.jit(np.multiply, device="cuda")
    for call, reason in [
        (lambda: gather(table, ids), "check of its indices"),
        (lambda: scale(table, np.ones(40, np.float32)), "is on the host"),
    ]:
        wanted = call()
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(tw.UnsupportedError) as error:
            call()
        assert reason in str(error.value)
        assert torch.equal(call(), wanted)


@pytest.mark.gpu
def test_queued_replays_each_keep_their_own_addresses():
    compiled = tw.jit(several_kernels, device="cuda")
    x, y = (torch.randint(-3, 4, (n, 33), device="cuda").float() for n in (190, 210))
    inputs = [x.roll(n, 0) + n % 2 for n in range(100)]
    compiled(x, y)
    torch.cuda._sleep(10**8)  # So that every call is queued before the first one runs.
    for given, found in zip(inputs, [compiled(x, y)[0] for x in inputs], strict=True):
        wanted = several_kernels(given.cpu().numpy(), y.cpu().numpy())[0]
        np.testing.assert_array_equal(found.cpu(), wanted)


@pytest.mark.gpu
def test_cupy_arrays_pass_through_dlpack():
    cupy = pytest.importorskip("cupy")
    result = tw.jit(lambda x: x * 2, device="cuda")(cupy.arange(5))
    assert cupy.from_dlpack(result).tolist() == [0, 2, 4, 6, 8]


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = torch.randint(0, 100, (2**16 + 3, 2**15 + 1), dtype=torch.uint8, device="cuda")
    flipped, peaks = tw.jit(lambda x: (x[::-1] + 1, x[:, -9:].max(1)), device="cuda")(x)
    assert torch.equal(flipped, x.flip(0) + 1)
    assert torch.equal(peaks, x[:, -9:].amax(1))


@pytest.mark.gpu
def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(tw.InputError, match="is on cpu, but the program is on cuda:0"):
        tw.jit(np.negative, device="cuda")(torch.ones(3))
