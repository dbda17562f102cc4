"""The attention operators, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import Draws, Fixed, Sized, assert_like_peer, one_node, run_peer

GROUPED, MULTI_HEAD = "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"
LOWEST = float(np.finfo(np.float32).min)
PADDING = {
    "none": None,
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 2]),
    "ends and offsets": np.int32([5, 3, 0, 5, 10, 0, 5, 10]),
    "one column": np.int32([[1], [0]]),
    "keys": np.int32([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]),
    "pairs": np.int32([np.tri(5), np.tri(5).T]),
}


def angles(positions, pairs):
    turns = Draws().normal(positions, pairs) * 3
    return [Fixed(np.cos(turns)), Fixed(np.sin(turns))]


@pytest.mark.parametrize("padding", PADDING)
def test_attention_with_each_form_of_padding(padding):
    draw = Draws()
    weights = [Fixed(draw.normal(7, 33) / 2), Fixed(draw.normal(33))]
    operands = [draw.normal(2, 5, 7), *weights, PADDING[padding], None, draw.normal(1, 3, 5, 5)]
    assert_like_peer("com.microsoft.Attention", operands, num_heads=3, qkv_hidden_sizes=[12, 12, 9])


@pytest.mark.parametrize("past", [0, 4])
def test_causal_attention_with_a_cache(past):
    draw = Draws()
    cache = Sized(draw.normal(2, 2, 3, past, 4), (None, "batch", None, "past"))
    x = Sized(draw.normal(2, 5, 7), ("batch", "length"))
    operands = [x, draw.normal(7, 36) / 2, draw.normal(36), None, cache]
    assert_like_peer("com.microsoft.Attention", operands, 2, num_heads=3, unidirectional=1)


def test_multi_head_cross_attention():
    draw = Draws()
    parts = [draw.normal(2, 3, 12), draw.normal(2, 5, 12), draw.normal(2, 5, 21)]
    operands = [*parts, draw.normal(45), PADDING["keys"], draw.normal(2, 1, 3, 5)]
    assert_like_peer("com.microsoft.MultiHeadAttention", operands, num_heads=3, scale=0.7)


def test_multi_head_attention_on_keys_that_were_cached_with_their_bias():
    draw = Draws()
    operands = [draw.normal(2, 1, 12), *draw.normal(2, 2, 3, 5, 4), draw.normal(36)]
    assert_like_peer("com.microsoft.MultiHeadAttention", operands, num_heads=3)


def test_causal_multi_head_attention_extends_its_cache():
    draw = Draws()
    operands = [*draw.normal(3, 2, 3, 12), draw.normal(36), None, None, *draw.normal(2, 2, 3, 5, 4)]
    assert_like_peer("com.microsoft.MultiHeadAttention", operands, 3, num_heads=3, unidirectional=1)


def grouped_operands(count, capacity, totals, packed=False):
    draw, batch = Draws(), len(totals)
    parts = [draw.normal(batch, count, heads * 16) for heads in (6, 2, 2)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    caches = [Sized(draw.normal(batch, 2, capacity, 16), (None, None, "past")) for _ in "kv"]
    return [*parts, *caches, np.int32(totals) - 1, np.int32(max(totals))]


@pytest.mark.parametrize(
    ("count", "capacity", "totals", "packed", "attributes"),
    [
        pytest.param(5, 0, [5, 5], True, {}, id="prompt"),
        pytest.param(1, 6, [7, 4], False, {"softcap": 1.5}, id="ragged step"),
        pytest.param(3, 4, [7], False, {"local_window_size": 2, "scale": 0.4}, id="window"),
        pytest.param(1, 11, [3, 6], True, {"rotary_interleaved": 1}, id="cache with room"),
    ],
)
def test_grouped_query_attention(count, capacity, totals, packed, attributes):
    operands = [*grouped_operands(count, capacity, totals, packed), *angles(13, 8)]
    attributes = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, **attributes}
    assert_like_peer("com.microsoft.GroupQueryAttention", operands, 3, **attributes)


def test_grouped_query_attention_on_a_prompt_that_is_padded():
    operands = grouped_operands(5, 0, [5, 3])
    model, feeds = one_node(
        "com.microsoft.GroupQueryAttention", operands, 3, num_heads=6, kv_num_heads=2
    )
    got, wanted = tw.compile(model)(**feeds)[0], run_peer(model, feeds)[0]
    np.testing.assert_allclose(got[0], wanted[0], atol=1e-5)
    np.testing.assert_allclose(got[1, :3], wanted[1, :3], atol=1e-5)


@pytest.mark.parametrize(
    "attributes", [{"local_window_size": 0}, {"softcap": -1.0}, {"causal": 0}], ids=str
)
def test_grouped_query_attention_at_the_edges_of_its_attributes(attributes):
    operands = grouped_operands(3, 4, [7])
    assert_like_peer(GROUPED, operands, 3, num_heads=6, kv_num_heads=2, **attributes)


def test_grouped_query_attention_reads_one_position_of_a_first_prompt_and_all_of_later_ones():
    def model_and_feeds(past, positions):
        batch, count = np.shape(positions)
        operands = grouped_operands(count, past, [past + count] * batch)
        operands[:3] = [Sized(x, ("batch", "count")) for x in operands[:3]]
        operands[3:5] = [Sized(x.array, ("batch", None, "past")) for x in operands[3:5]]
        operands[5] = Sized(operands[5], ("batch",))
        operands += [*angles(13, 8), Sized(np.int64(positions), ("batch", "count"))]
        return one_node(GROUPED, operands, 3, num_heads=6, kv_num_heads=2, do_rotary=1)

    calls = [(0, [[2, 1, 1], [7, 0, 5]]), (4, [[9, 1, 3]]), (2, [[5], [3]])]
    compiled = tw.compile(model_and_feeds(*calls[0])[0])
    for model, feeds in (model_and_feeds(*call) for call in calls):
        for got, wanted in zip(compiled(**feeds), run_peer(model, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("hidden", "options"),
    [(-np.inf, {}), (LOWEST, {}), (LOWEST, {"causal": 0}), (LOWEST, {"softcap": 1.5})],
)
def test_grouped_query_attention_on_a_row_that_its_bias_hides(hidden, options):
    bias = Draws().normal(1, 6, 3, 7)
    bias[:, :, 1] = bias[:, :, 2, :3] = hidden
    operands = [*grouped_operands(3, 4, [7]), None, None, None, bias]
    assert_like_peer(GROUPED, operands, 3, num_heads=6, kv_num_heads=2, **options)


@pytest.mark.parametrize("penalty", [-3.0, LOWEST, -np.inf])
def test_causal_attention_on_rows_that_are_wholly_masked(penalty):
    padding = np.int32([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])
    operands = [*Draws().normal(3, 2, 5, 12), None, padding]
    assert_like_peer(MULTI_HEAD, operands, num_heads=3, unidirectional=1, mask_filter_value=penalty)


def test_a_lone_causal_query_sees_every_key():
    draw = Draws()
    operands = [Sized(draw.normal(2, 1, 12), (None, "queries")), *draw.normal(2, 2, 5, 12)]
    assert_like_peer(MULTI_HEAD, operands, num_heads=3, unidirectional=1)


def test_no_causal_query_of_several_sees_a_later_key():
    """ONNX Runtime lets the last one, so the oracle is its result without the later keys."""
    query, (key, value) = Draws().normal(2, 3, 12), Draws().normal(2, 2, 5, 12)
    options = {"num_heads": 3, "unidirectional": 1}
    model, feeds = one_node(MULTI_HEAD, [query, key, value], **options)
    [wanted] = run_peer(*one_node(MULTI_HEAD, [query, key[:, :3], value[:, :3]], **options))
    np.testing.assert_allclose(tw.compile(model)(**feeds), wanted, atol=1e-5)


def test_a_feature_that_is_not_implemented_is_refused_by_name():
    attributes = {"num_heads": 6, "kv_num_heads": 2, "smooth_softmax": 1}
    operands = grouped_operands(5, 0, [5])
    model, feeds = one_node("com.microsoft.GroupQueryAttention", operands, 3, **attributes)
    with pytest.raises(tw.UnsupportedError, match="smooth_softmax"):
        tw.compile(model).run(feeds)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 24), [4], {}),
        ((2, 5, 3, 8), [[0, 6, 2], [1, 1, 5]], {"interleaved": 1}),
        ((2, 3, 24), [[0, 6, 2], [1, 1, 5]], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    operands = [Draws().normal(*shape), np.int64(positions), *angles(7, 4)]
    assert_like_peer("com.microsoft.RotaryEmbedding", operands, **attributes)


def test_standard_attention_takes_a_cache_of_any_length():
    draw = Draws()

    def model_and_feeds(count, past):
        new = [Sized(draw.normal(2, n, count, 4), (None, None, "new")) for n in (6, 2, 2)]
        cache = [Sized(draw.normal(2, 2, past, 4), (None, None, "past")) for _ in "kv"]
        return one_node("Attention", [*new, None, *cache], 3, opset=23, is_causal=1)

    compiled = tw.compile(model_and_feeds(1, 1)[0])
    for model, feeds in (model_and_feeds(5, 0), model_and_feeds(1, 5), model_and_feeds(3, 19)):
        for got, wanted in zip(compiled(**feeds), run_peer(model, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("packed", [2, 3])
def test_multi_head_attention_on_packed_operands(packed):
    parts = Draws().normal(3, 2, 5, 3, 4)
    plain = [part.reshape(2, 5, 12) for part in parts]
    operands = [*plain[: 3 - packed], np.stack(parts[-packed:], 3)]
    model, feeds = one_node("com.microsoft.MultiHeadAttention", operands, num_heads=3)
    [wanted] = run_peer(*one_node("com.microsoft.MultiHeadAttention", plain, num_heads=3))
    np.testing.assert_allclose(tw.compile(model)(**feeds), wanted, atol=1e-5, strict=True)
