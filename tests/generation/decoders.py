"""Decoders of one layer in the layouts that exporters write, and a plain loop as their oracle."""

import numpy as np
import onnx
import onnxruntime

VOCABULARY, WIDTH, CONTEXT = 261, 16, 43

_CONSTANTS = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    second = Constant<value_ints = [1]>()
    hidden = Constant<value_float = -1e9>()
    ids_shape = Shape(input_ids)
    count = Gather(ids_shape, one)
    embedded = Gather(embedding, input_ids)
"""
_NO_PAST = """
    #start = Identity(zero)
    #keys = Identity(key)
    #values = Identity(value)
"""
_PAST = """
    #past_shape = Shape("past_key_values.0.key")
    #start = Gather(#past_shape, two)
    #keys = Concat<axis = 2>("past_key_values.0.key", key)
    #values = Concat<axis = 2>("past_key_values.0.value", value)
"""
_ATTENTION = """
    end = Add(start, count)
    rows = Range(start, end, one)
    columns = Range(zero, end, one)
    placed = {placed}
    x = Add(embedded, placed)
    queries = Unsqueeze(x, second)
    turned = Transpose<perm = [0, 1, 3, 2]>(keys)
    scores = MatMul(queries, turned)
    column = Unsqueeze(rows, second)
    visible = {visible}(columns, column)
    masked = Where(visible, scores, hidden)
    shares = Softmax(masked)
    mixed = MatMul(shares, values)
    merged = Squeeze(mixed, second)
    "present.0.key" = Identity(keys)
    "present.0.value" = Identity(values)
"""
_PROJECTIONS = """
    head = Unsqueeze(embedded, second)
    key = MatMul(head, to_key)
    value = MatMul(head, to_value)
"""
_MERGED = f"""
    start, keys, values = If(use_cache_branch) <
        then_branch = a () => (int64 a_start, float[?,1,?,?] a_keys, float[?,1,?,?] a_values)
            {{ {_PAST.replace("#", "a_")} }},
        else_branch = b () => (int64 b_start, float[?,1,?,?] b_keys, float[?,1,?,?] b_values)
            {{ {_NO_PAST.replace("#", "b_")} }}>
"""
_GROUPED = """
    x = Identity(embedded)
    packed = MatMul(x, to_heads)
    ones = ReduceSum<keepdims = 0>(attention_mask, second)
    last = Sub(ones, one)
    lasts = Cast<to = 6>(last)
    mask_shape = Shape(attention_mask)
    total = Gather(mask_shape, one)
    total32 = Cast<to = 6>(total)
    heads, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 3, kv_num_heads = 1, do_rotary = 1>
        (packed, "", "", "past_key_values.0.key", "past_key_values.0.value",
         lasts, total32, cos, sin)
    merged = MatMul(heads, from_heads)
"""


def _weights():
    random = np.random.default_rng(5)
    shapes = {
        "embedding": (VOCABULARY, WIDTH),
        "to_logits": (WIDTH, VOCABULARY),
        "position_table": (CONTEXT, WIDTH),
        "to_key": (WIDTH, WIDTH),
        "to_value": (WIDTH, WIDTH),
        "to_heads": (WIDTH, 5 * WIDTH),
        "from_heads": (3 * WIDTH, WIDTH),
    }
    angles = np.arange(CONTEXT)[:, None] * 0.6 ** np.arange(WIDTH // 2)
    arrays = {name: random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    return arrays | {"cos": np.cos(angles), "sin": np.sin(angles)}


def decoder(
    cache="concat", positions="input", batch="batch", length="length", causal=True, extra=()
):
    """`cache` is concat, merged, grouped or None. `positions` is input, counted or None."""
    inputs = [f"int64[{batch}, {length}] input_ids", f"int64[{batch}, total] attention_mask"]
    outputs = [f"float[{batch}, {length}, {VOCABULARY}] logits"]
    if cache == "grouped":
        body = _GROUPED
    else:
        source = {"input": "position_ids", "counted": "rows"}.get(positions)
        placed = f"Gather(position_table, {source})" if source else "Identity(embedded)"
        past = {"concat": _PAST, "merged": _MERGED, None: _NO_PAST}[cache].replace("#", "")
        visible = "LessOrEqual" if causal else "GreaterOrEqual"
        body = _PROJECTIONS + past + _ATTENTION.format(placed=placed, visible=visible)
        inputs += [f"int64[{batch}, {length}] position_ids"] * (positions == "input")
    for part in ("key", "value") if cache else ():
        # The builder leaves the size of a head open on the way in.
        size = "kv_cache_dim" if cache == "grouped" else WIDTH
        inputs.append(f'float[{batch}, 1, past, {size}] "past_key_values.0.{part}"')
        outputs.append(f'float[{batch}, 1, total, {size}] "present.0.{part}"')
    inputs += ["bool[1] use_cache_branch"] * (cache == "merged")
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder ({", ".join([*inputs, *extra])}) => ({", ".join(outputs)}) {{
            {_CONSTANTS} {body}
            summed = Add(merged, x)
            logits = MatMul(summed, to_logits)
        }}""")
    for name, array in _weights().items():
        if name in body or name in ("embedding", "to_logits"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    return model


def greedy(model, prompt, count):
    """ONNX Runtime on the whole sequence for each token, so that no cache takes part."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    batch = session.get_inputs()[0].shape[0]
    batch, ids = batch if isinstance(batch, int) else 1, list(prompt)
    for _ in range(count):
        known = {
            "input_ids": np.tile(ids, (batch, 1)),
            "attention_mask": np.ones((batch, len(ids)), np.int64),
            "position_ids": np.tile(np.arange(len(ids)), (batch, 1)),
            "use_cache_branch": np.array([False]),
        }
        empty = np.zeros((batch, 1, 0, WIDTH), np.float32)
        feeds = {x.name: known.get(x.name, empty) for x in session.get_inputs()}
        ids.append(int(session.run(["logits"], feeds)[0][0, -1].argmax()))
    return ids[len(prompt) :]
