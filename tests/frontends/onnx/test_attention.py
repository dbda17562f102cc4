"""The attention operators, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import Draws, Fixed, Sized, assert_like_peer, one_node, run_peer

PADDING = {
    "none": None,
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 2]),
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
