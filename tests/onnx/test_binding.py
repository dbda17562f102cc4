"""OrtValue and IOBinding, each used in the same way on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorweld as tw
import tensorweld.onnx as ours
from tests.frontends.onnx.text import normal, parse

on_both = pytest.mark.parametrize("ort", [ours, onnxruntime], ids=["ours", "theirs"])

PLAIN = parse(
    """(float[n, 3] x, float[n, 3] z) => (float[n, 3] y, double[n, 3] wide) {
        y = Sub(x, z)  wide = Cast<to=11>(z) }"""
).SerializeToString()
CACHED = parse(
    """(float[b, new, 80] qkv, float[b, 2, room, 8] keys, float[b, 2, room, 8] values,
        int32[b] ends, int64[b, total] mask)
        => (float[b, new, 48] y, float[b, 2, ?, 8] new_keys, float[b, 2, ?, 8] new_values) {
        length = Shape<start = 1>(mask)
        all = Cast<to = 6>(length)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 6, kv_num_heads = 2>(qkv, , , keys, values, ends, all) }""",
    others=', "com.microsoft": 1',
).SerializeToString()


def by_address(array):
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def bound(ort, **inputs):
    session = ort.InferenceSession(PLAIN)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    return session, binding


@on_both
def test_a_value_shares_its_arrays_memory(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := normal(5, 3))
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name()
    assert facts == ([5, 3], "tensor(float)", onnx.TensorProto.FLOAT, "cpu")
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (x.ctypes.data, 60)
    value.update_inplace(normal(3, 5).T)
    np.testing.assert_array_equal(x, normal(3, 5).T)
    assert ort.OrtValue.from_dlpack(x).data_ptr() == x.ctypes.data
    for kind in (np.int16, onnx.TensorProto.INT16):
        assert ort.OrtValue.ortvalue_from_shape_and_type([2, 0], kind).numpy().dtype == np.int16
    with pytest.raises(RuntimeError):
        value.update_inplace(normal(7))
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(x, "cuda")


@on_both
def test_a_session_takes_and_gives_values(ort):
    x, z, session = normal(5, 3), normal(3, 5).T, ort.InferenceSession(PLAIN)
    feeds = {"x": ort.OrtValue.ortvalue_from_numpy(x), "z": ort.OrtValue.ortvalue_from_numpy(z)}
    np.testing.assert_array_equal(session.run(["y"], feeds)[0], x - z)
    np.testing.assert_array_equal(session.run_with_ort_values(["y"], feeds)[0].numpy(), x - z)


@on_both
def test_outputs_are_written_where_they_are_bound_and_inputs_read_at_each_run(ort):
    x, z, y = normal(5, 3), normal(5, 3) * 3, np.zeros((5, 3), np.float32)
    session, binding = bound(ort, x=x)
    binding.bind_input("z", *by_address(z))
    binding.bind_output("wide")
    binding.bind_output("y", *by_address(y))
    session.run_with_iobinding(binding)
    wide, first = binding.get_outputs()[0].numpy(), binding.copy_outputs_to_cpu()
    x += 1
    z += 2
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, x - z)
    np.testing.assert_array_equal(wide, z.astype(float), strict=True)
    np.testing.assert_array_equal(first[1], normal(5, 3) - normal(5, 3) * 3)


@pytest.mark.parametrize("names", ["z", "xz"])
def test_an_output_may_take_the_place_of_an_input(names):
    x, z = normal(5, 3), normal(5, 3) * 3
    session, binding = bound(ours, x=z if "x" in names else x, z=z)
    binding.bind_output("y", *by_address(z))
    binding.bind_output("wide")
    for _ in range(2):
        before = z.copy()
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(z, (before if "x" in names else x) - before)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[1], before)


def test_an_input_that_overlaps_a_shared_buffer_is_read_before_it_changes():
    whole = normal(1001, 3)
    wanted = whole[:-1] - whole[1:]
    session, binding = bound(ours, x=whole[:-1], z=whole[1:])
    binding.bind_output("y", *by_address(whole[1:]))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(whole[1:], wanted)


@pytest.mark.parametrize("wrong", [np.zeros((4, 3)), np.zeros((5, 3), np.float32)])
def test_nothing_is_written_if_a_buffer_does_not_fit(wrong):
    session, binding = bound(ours, x=normal(5, 3), z=normal(5, 3) * 3)
    binding.bind_output("y", *by_address(y := np.zeros((5, 3), np.float32)))
    binding.bind_output("wide", *by_address(wrong))
    with pytest.raises(RuntimeError, match=r"'wide' is float64 of shape \(5, 3\)"):
        session.run_with_iobinding(binding)
    assert not y.any() and not wrong.any()


def test_bad_bindings_are_refused():
    session, binding = bound(ours)
    frozen = ours.OrtValue.ortvalue_from_numpy(np.frombuffer(bytes(12), np.float32))
    for words, call in {
        "No output is bound": lambda: session.run_with_iobinding(binding),
        "no input 'w'": lambda: binding.bind_cpu_input("w", normal(3)),
        "not the address": lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 3], 0),
        "not a shape": lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1, 3], 0),
        "complex64": lambda: binding.bind_input("x", "cpu", 0, np.complex64, [0, 3], 0),
        "not on 'cuda'": lambda: binding.bind_output("y", "cuda"),
        "read-only": lambda: binding.bind_ortvalue_output("y", frozen),
    }.items():
        with pytest.raises(tw.TensorweldError, match=words):
            call()


def decoded(ort, filler):
    """A prompt whose second sample is padded, then two tokens, on one buffer for each cache."""
    session = ort.InferenceSession(CACHED)
    caches, binding = np.full((2, 2, 2, 11, 8), filler, np.float32), session.io_binding()
    for name, cache in zip(("keys", "values"), caches, strict=True):
        binding.bind_ortvalue_input(name, value := ort.OrtValue.ortvalue_from_numpy(cache))
        binding.bind_ortvalue_output(f"new_{name}", value)
    results = []
    for count, total in ((5, 5), (1, 6), (1, 7)):
        binding.bind_cpu_input("qkv", normal(2, count, 80) * np.float32(total / 7))
        binding.bind_cpu_input("ends", np.int32([total - 1, total - 3]))
        binding.bind_cpu_input("mask", np.ones((2, total), np.int64))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu()[2][:, :3])
    return *results, caches


def test_a_cache_bound_as_past_and_present_gets_only_its_new_rows():
    *wanted, wanted_caches = decoded(onnxruntime, 77)
    *found, caches = decoded(ours, np.nan)
    for y, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(y, expected, atol=2e-6)
    np.testing.assert_array_equal(np.nan_to_num(caches, nan=77), wanted_caches)


@on_both
def test_a_sequence_passes_from_one_session_to_the_next_as_a_value(ort):
    split, join = (
        ort.InferenceSession(parse(text).SerializeToString())
        for text in (
            "(float[2, n] x) => (seq(float[1, n]) parts) { parts = SplitToSequence(x) }",
            "(seq(float[1, n]) parts) => (float[1, ?] y) { y = ConcatFromSequence<axis=1>(parts) }",
        )
    )
    binding = split.io_binding()
    binding.bind_cpu_input("x", x := normal(2, 5))
    binding.bind_output("parts")
    split.run_with_iobinding(binding)
    [parts] = binding.get_outputs()
    assert parts.is_tensor_sequence() and parts.data_type() == split.get_outputs()[0].type
    assert parts.data_type() == join.get_inputs()[0].type == "seq(tensor(float))"
    np.testing.assert_array_equal(join.run(None, {"parts": parts})[0], x.reshape(1, 10))
