"""A state gives what ONNX Runtime does when its outputs are fed back by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorweld as tw
from tensorweld.ir.node import placeholder
from tensorweld.ir.size import evaluate
from tensorweld.ops import views

WIDTH, HEADS, DEPTH, WORDS = 48, 2, 8, 29
CACHE = f"[batch, {HEADS}, past, {DEPTH}]"
GROWN = f"[batch, {HEADS}, total, {DEPTH}]"
SIGNATURE = f"""g (int64[batch, n] ids, int64[batch, total] mask,
    T{CACHE} "past_key_values.0.key", T{CACHE} "past_key_values.0.value")
    => (T[batch, n, {WORDS}] logits, T{GROWN} "present.0.key", T{GROWN} "present.0.value")"""
GROUPED = """{
    x = Gather(table, ids)
    qkv = MatMul(x, packed)
    one = Constant<value_ints = [1]>()
    seen = ReduceSum<keepdims = 0>(mask, one)
    less = Sub(seen, one)
    ends = Cast<to = 6>(less)
    length = Shape<start = 1>(mask)
    all = Cast<to = 6>(length)
    y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 6, kv_num_heads = 2>
        (qkv, , , "past_key_values.0.key", "past_key_values.0.value", ends, all)
    logits = MatMul(y, head) }"""
CONCATENATED = """{
    x = Gather(table, ids)
    split = Constant<value_ints = [0, 0, 6, 8]>()
    heads = Reshape(x, split)
    turned = Transpose<perm = [0, 2, 1, 3]>(heads)
    q, k, v = Split<axis = 1, num_outputs = 3>(turned)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
    across = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
    scores = MatMul(q, across)
    shares = Softmax(scores)
    y = MatMul(shares, "present.0.value")
    back = Transpose<perm = [0, 2, 1, 3]>(y)
    merge = Constant<value_ints = [0, 0, 16]>()
    merged = Reshape(back, merge)
    raw = MatMul(merged, narrow)
    logits = Tanh(raw) }"""
RECURRENT = """g (float[?, 5] x, float[2, ?, 5] state) => (float[?, 5] y, float[?, ?, ?] stateN) {
    mixed = Add(state, x)
    stateN = Tanh(mixed)
    zero = Constant<value_ints = [0]>()
    y = ReduceSum<keepdims = 0>(stateN, zero) }"""


def parsed(text, dtype=np.float32):
    text = text.replace("T[", "float[" if dtype is np.float32 else "float16[")
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> {text}'
    )
    shapes = {
        "table": (WORDS, WIDTH),
        "packed": (WIDTH, 80),
        "head": (WIDTH, WORDS),
        "narrow": (16, WORDS),
    }
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        if name in text:
            weight = (rng.standard_normal(shape) / 3).astype(dtype)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


class ByHand:
    def __init__(self, proto, batch=1):
        self.session = onnxruntime.InferenceSession(proto.SerializeToString())
        dtype = onnx.helper.tensor_dtype_to_np_dtype(
            proto.graph.output[0].type.tensor_type.elem_type
        )
        self.caches = [np.zeros((batch, HEADS, 0, DEPTH), dtype)] * 2

    def run(self, feeds):
        names = "past_key_values.0.key", "past_key_values.0.value"
        logits, *self.caches = self.session.run(
            None, feeds | dict(zip(names, self.caches, strict=True))
        )
        return logits


def calls(*counts, batch=1, start=0, seed=0):
    rng = np.random.default_rng(seed)
    for count in counts:
        start += count
        yield {
            "ids": rng.integers(0, WORDS, (batch, count)),
            "mask": np.ones((batch, start), np.int64),
        }


def assert_follows(state, oracle, sequence, tolerance=2e-5):
    for feeds in sequence:
        [(name, logits)] = state.run(feeds).items()
        assert name == "logits"
        np.testing.assert_allclose(logits, oracle.run(feeds), atol=tolerance, strict=True)


@pytest.fixture(scope="module", params=[GROUPED, CONCATENATED], ids=["grouped", "concatenated"])
def decoder(request):
    proto = parsed(SIGNATURE + request.param)
    return proto, tw.compile(proto)


def test_a_cache_outgrows_its_room_and_starts_again(decoder):
    proto, model = decoder
    state = model.state()
    assert_follows(state, ByHand(proto), calls(7, 1, 1, 245, 1, 1, 1, 300, 1))
    state.reset()
    assert_follows(state, ByHand(proto, 3), calls(5, 1, 1, batch=3))


def test_a_token_writes_only_its_own_rows(decoder):
    state, (prompt, token) = decoder[1].state(), calls(99, 1)
    state.run(prompt)
    before = dict(state._held.arrays)
    state.run(token)
    assert len(before) == 2
    assert all(state._held.arrays[name] is buffer for name, buffer in before.items())
    fused = state._held.stateful.executable.first.fused
    sizes = {"batch": 1, "n": 1, "past": 99, "total": 100, "room for past": 10**6}
    assert max(evaluate(x.points, sizes) for step in fused.steps for x in step.stages) < 10**5


@pytest.mark.parametrize("body", [GROUPED, CONCATENATED], ids=["grouped", "concatenated"])
def test_a_float16_cache_is_appended_to(body):
    proto = parsed(SIGNATURE + body, np.float16)
    state = tw.compile(proto).state()
    assert_follows(state, ByHand(proto), calls(7, 1, 2), tolerance=2e-2)
    assert len(state._held.stateful.caches) == 2


def test_a_failed_call_leaves_the_state_as_it_was(decoder):
    proto, model = decoder
    state, oracle, (first, second, third) = model.state(), ByHand(proto), calls(6, 2, 1)
    assert_follows(state, oracle, [first])
    for wrong in ({"ids": np.array([[1, WORDS]])}, {"ids": np.ones((2, 2), int)}, {"ids": "text"}):
        with pytest.raises(tw.InputError):
            state.run(second | wrong)
    assert_follows(state, oracle, [second, third])


def test_copies_go_their_own_ways_on_their_own_threads(decoder):
    proto, model = decoder
    state, [prompt] = model.state(), calls(9)
    state.run(prompt)

    def go_on(pair):
        oracle = ByHand(proto)
        oracle.run(prompt)
        assert_follows(pair[1], oracle, calls(*[1] * 20, start=9, seed=pair[0]))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(go_on, enumerate([state.copy(), state, state.copy()])))


def test_a_padded_batch_gives_what_run_does():
    model = tw.compile(parsed(SIGNATURE + GROUPED))
    state, caches = (
        model.state(),
        dict.fromkeys(["key", "value"], np.zeros((2, HEADS, 0, DEPTH), "f")),
    )
    for feeds in calls(5, 1, 1, batch=2):
        feeds["mask"][1, 3:5] = 0
        results = model.run(feeds | {f"past_key_values.0.{k}": x for k, x in caches.items()})
        caches = {k: results[f"present.0.{k}"] for k in caches}
        np.testing.assert_allclose(state.run(feeds)["logits"], results["logits"], atol=1e-5)


def test_only_the_last_position_goes_through_the_last_product(decoder):
    proto, model = decoder
    state, oracle = model.state(last=["logits"]), ByHand(proto)
    for feeds in calls(11, 1):
        np.testing.assert_allclose(
            state.run(feeds)["logits"], oracle.run(feeds)[:, -1:], atol=2e-5, strict=True
        )
    graph = state._held.stateful.executable.source
    assert [x.output.shape[1:] for x in graph.nodes if x.op.name == "matmul"][-1] == (1, WORDS)


def test_recurrent_state_starts_at_zero():
    state, kept = tw.compile(parsed(RECURRENT)).state({"state": "stateN"}), np.zeros((2, 3, 5), "f")
    for x in np.random.default_rng(0).standard_normal((4, 3, 5), np.float32):
        kept = np.tanh(kept + x)
        [(name, y)] = state.run({"x": x}).items()
        assert name == "y"
        np.testing.assert_allclose(y, kept.sum(0), atol=1e-5)


def test_a_cache_may_grow_by_what_the_data_decides():
    text = """g (float[n] x, float[p] past) => (float[q] y, float[q] present) {
        zero = Constant<value_float = 0.0>()
        wanted = Greater(x, zero)
        found = Compress<axis = 0>(x, wanted)
        present = Concat<axis = 0>(past, found)
        y = Neg(present) }"""
    state, x = tw.compile(parsed(text)).state(), np.sin(np.arange(19, dtype="f"))
    for start, end in ((0, 5), (5, 7), (7, 19)):
        np.testing.assert_array_equal(state.run({"x": x[start:end]})["y"], -x[:end][x[:end] > 0])


def test_a_graphs_inputs_need_no_names():
    x, past = (placeholder("", "int64", (length, 3)) for length in "np")
    present = views.concat([past, x], 0)
    state = tw.compile(tw.Graph([x, past], [-present, present])).state({"input_1": "output_1"})
    rows = np.arange(15).reshape(5, 3)
    state.run({"input_0": rows[:2]})
    np.testing.assert_array_equal(state.run({"input_0": rows[2:]})["output_0"], -rows)


def test_a_saved_model_has_states_too(decoder, tmp_path):
    proto, model = decoder
    model.save(tmp_path / "decoder.tw")
    state = tw.load(tmp_path / "decoder.tw", trust=True).state()
    assert_follows(state, ByHand(proto), calls(3, 1))
    assert state._held.stateful.caches


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (None, "Say which output"),
        ({"stat": "stateN"}, "Did you mean 'state'"),
        ({"state": "z"}, "no output 'z'"),
        ({"state": "y"}, "cannot feed"),
    ],
)
def test_pairs_that_make_no_sense_are_refused(pairs, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(parsed(RECURRENT)).state(pairs)


def test_a_carried_input_cannot_be_fed():
    state = tw.compile(parsed(RECURRENT)).state({"state": "stateN"})
    with pytest.raises(tw.InputError, match="carries 'state'"):
        state.run({"x": np.ones((1, 5), "f"), "state": np.ones((2, 1, 5), "f")})


def test_a_models_plans_share_its_packed_weights():
    proto = parsed(SIGNATURE + GROUPED)
    proto.graph.initializer[2].CopyFrom(
        onnx.numpy_helper.from_array(np.random.default_rng(1).random((WIDTH, 999), "f"), "head")
    )
    state = tw.compile(proto).state()
    state.run(*calls(3))
    plain = state._model.general
    plans = plain, state._held.stateful.executable
    first, second = (max(x.first.stored.image.constants, key=np.size) for x in plans)
    assert first is second


def test_a_warm_start_reads_no_graph_and_a_new_file_gets_a_new_plan(tmp_path, monkeypatch):
    path, protos = (
        tmp_path / "decoder.onnx",
        [parsed(SIGNATURE + x) for x in (GROUPED, CONCATENATED)],
    )
    for proto in protos:
        onnx.save(proto, path)
        assert_follows(tw.compile(path).state(), ByHand(proto), calls(3, 1))
    monkeypatch.delattr("tensorweld.formats.graph_format.Decoder.graph")
    state = tw.compile(path).state()
    assert_follows(state, ByHand(protos[1]), calls(3, 1))
    assert state._held.stateful.caches


def test_a_cache_starts_empty_though_its_length_is_named_as_the_tokens_count():
    text = """g (float[n, 3] x, float[n, 3] past) => (float[3] y, float[m, 3] present) {
        present = Concat<axis = 0>(past, x)
        rows = Constant<value_ints = [0]>()
        y = ReduceMean<keepdims = 0>(present, rows) }"""
    state, rows = tw.compile(parsed(text)).state(), np.arange(21, dtype="f").reshape(7, 3)
    for start, end in (0, 2), (2, 4), (4, 7):
        np.testing.assert_allclose(state.run({"x": rows[start:end]})["y"], rows[:end].mean(0), 1e-6)
