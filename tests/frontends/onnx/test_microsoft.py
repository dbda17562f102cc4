"""The signatures of ONNX Runtime's own operators, and corners of those that are not attention."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import tensorweld as tw
from tensorweld.frontends.onnx import schemas
from tensorweld.frontends.onnx.microsoft import SIGNATURES
from tensorweld.frontends.onnx.operators import converters
from tests.frontends.onnx.peer import Draws, Fixed, assert_like_peer, one_node


def test_each_converter_has_a_signature_that_is_within_the_peers_schema():
    theirs = {(x.domain, x.name): x for x in get_all_operator_schema()}
    own = [key for key in converters() if schemas.schema_of(*key, 1000) is None]
    assert {name for _, name in own} == set(SIGNATURES)
    for domain, name in own:
        ours, schema = SIGNATURES[name], theirs[domain, name]
        kinds = {key: int(attribute.type) for key, attribute in schema.attributes.items()}
        assert ours.attributes.items() <= kinds.items(), name
        assert ours.inputs <= schema.max_input, name
        assert ours.outputs <= schema.max_output, name
        types = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        if "tensor(float16)" in types.get(result := schema.outputs[0].typeStr, ()):
            assert result == schema.inputs[ours.typed_like].typeStr, name


@pytest.mark.parametrize(
    ("count", "outputs", "attributes", "error", "message"),
    [
        (1, 1, {"beta": 2.0}, tw.UnsupportedError, "the attribute beta"),
        (2, 1, {}, tw.UnsupportedError, "its input 1"),
        (1, 2, {}, tw.UnsupportedError, "its output 1"),
        (1, 1, {"alpha": "2"}, tw.ModelError, "must be of type float"),
    ],
)
def test_what_is_not_in_a_signature_is_refused(count, outputs, attributes, error, message):
    operands = list(Draws().normal(count, 5))
    model, feeds = one_node("com.microsoft.QuickGelu", operands, outputs, **attributes)
    with pytest.raises(error, match=message):
        tw.compile(model).run(feeds)


@pytest.mark.parametrize("columns", [5, 7])
def test_the_scales_of_an_integer_product_may_come_swapped(columns):
    draw = Draws()
    factors = [draw.whole(np.uint8, 5, 5), draw.whole(np.uint8, 5, columns)]
    operands = [*factors, draw.scales(columns), draw.scales(1)]
    assert_like_peer("com.microsoft.MatMulIntegerToFloat", operands)


def test_a_fused_convolution_needs_no_activation():
    normal = Draws().normal
    operands = [normal(1, 2, 7), normal(3, 2, 3), normal(3), normal(1, 3, 5)]
    assert_like_peer("com.microsoft.FusedConv", operands)


def test_a_fused_activation_may_be_given_only_its_second_parameter():
    x, w = Draws().normal(3, 5), Draws().normal(5, 7)
    options = {"activation": "HardSigmoid", "activation_beta": 0.25}
    model, feeds = one_node("com.microsoft.FusedGemm", [x, w], **options)
    wanted = np.clip(0.2 * (x @ w) + 0.25, 0, 1)
    np.testing.assert_allclose(tw.compile(model)(**feeds), wanted, atol=1e-6)


def test_a_row_that_is_outside_a_quantised_table_is_zeros():
    draw = Draws()
    indices = np.int32([[7, 1, -5], [-6, 5, -1]])
    operands = [Fixed(draw.whole(np.uint8, 5, 16)), indices, Fixed(draw.scales(5, 2))]
    assert_like_peer("com.microsoft.GatherBlockQuantized", operands, block_size=16)


@pytest.mark.parametrize(("block", "scales"), [(16, (1, 2)), (0, (5, 1)), (0, (1, 1))])
def test_a_table_of_floats_may_share_its_scales(block, scales):
    draw = Draws()
    table = draw.normal(5, 32).astype(ml_dtypes.float8_e4m3fn)
    operands = [Fixed(table), np.int64([3, 1, 4]), Fixed(draw.scales(*scales))]
    assert_like_peer("com.microsoft.GatherBlockQuantized", operands, block_size=block)


@pytest.mark.parametrize("activation", ["Selu", "ParametricSoftplus"])
def test_a_fused_activation_with_two_parameters(activation):
    draws, second = Draws(), "gamma" if activation == "Selu" else "beta"
    attributes = {"activation": activation, "activation_alpha": 0.7, f"activation_{second}": 1.3}
    operands = [draws.normal(3, 5), draws.normal(5, 7)]
    assert_like_peer("com.microsoft.FusedGemm", operands, **attributes)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantised_embeddings_and_their_norm(has_segments):
    draws = Draws()
    ids, segments, mask = (draws.random.integers(0, n, (2, 5), np.int32) for n in (9, 2, 2))
    tables = [draws.whole(np.uint8, *shape) for shape in [(9, 7), (6, 7), (2, 7), (7,), (7,)]]
    parameters = [*draws.scales(5), *draws.whole(np.uint8, 5)]
    operands = [ids, segments, *map(Fixed, tables), mask, *map(Fixed, parameters)]
    for position in () if has_segments else (1, 4, 10, 15):
        operands[position] = None
    assert_like_peer("com.microsoft.QEmbedLayerNormalization", operands, 2, epsilon=1e-5)


def test_a_choice_between_quantised_tensors():
    draws = Draws()
    x, y = draws.whole(np.uint8, 3, 7), draws.whole(np.uint8, 7)
    pairs = zip(draws.scales(3), draws.whole(np.uint8, 3), strict=True)
    first, second, result = (list(map(Fixed, pair)) for pair in pairs)
    assert_like_peer("com.microsoft.QLinearWhere", [x > 99, x, *first, y, *second, *result])


@pytest.mark.parametrize("levels", [0, 1])
def test_weights_in_the_levels_of_bitsandbytes(levels):
    draws = Draws()
    operands = [draws.normal(2, 3, 11), Fixed(draws.whole(np.uint8, 39)), Fixed(draws.normal(5))]
    assert_like_peer(
        "com.microsoft.MatMulBnb4", operands, K=11, N=7, block_size=16, quant_type=levels
    )


def test_quantised_windows_with_channels_last():
    draws = Draws()
    x, weight = draws.whole(np.uint8, 2, 7, 9, 3), Fixed(draws.whole(np.uint8, 5, 3, 3, 2))
    window = {"strides": [2, 1], "pads": [1, 0, 1, 1]}
    assert_like_peer("com.microsoft.NhwcMaxPool", [x], kernel_shape=[3, 2], **window)
    fine, coarse, zero = Fixed(np.float32(0.01)), Fixed(np.float32(0.07)), Fixed(np.uint8(120))
    operands = [x, fine, zero, weight, fine, zero, coarse, zero]
    assert_like_peer("com.microsoft.QLinearConv", operands, channels_last=1, **window)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("CDist", [(5, 3), (7, 3)], {"metric": "euclidean"}),
        ("CDist", [(5, 3), (7, 3)], {"metric": "sqeuclidean"}),
        ("TransposeMatMul", [(3, 5), (3, 7)], {"transA": 1, "alpha": 0.5}),
        ("Trilu", [(3, 5)], {"upper": 0}),
    ],
)
def test_other_names_for_standard_work(op_type, shapes, attributes):
    draws = Draws()
    operands = [draws.normal(*shape) for shape in shapes]
    assert_like_peer(f"com.microsoft.{op_type}", operands, **attributes)
