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
