"""What is understood of ONNX Runtime's own operators, whose schemas the onnx package lacks.

They grow with each release under the same version, so whatever is not listed here is refused.
"""

from dataclasses import dataclass

from onnx import AttributeProto


@dataclass(frozen=True)
class Signature:
    """The most inputs and outputs, and the names of the attributes of each type."""

    inputs: int
    outputs: int = 1
    int_: str = ""
    float_: str = ""
    string: str = ""
    ints: str = ""
    floats: str = ""
    strings: str = ""
    typed_like: int = 0
    """The input whose type the results have, if they are floats."""
    statistics: tuple[int, ...] = ()
    """The results that are float32 whatever the inputs are."""

    @property
    def attributes(self) -> dict[str, int]:
        return {
            name: getattr(AttributeProto, kind.rstrip("_").upper())
            for kind in ("int_", "float_", "string", "ints", "floats", "strings")
            for name in getattr(self, kind).split()
        }


_HEADS = "num_heads unidirectional"
_PROJECTED = f"{_HEADS} do_rotary past_present_share_buffer"
_SCORES = "scale mask_filter_value"
_WINDOW = "kernel_shape pads strides"
_DILATED = f"{_WINDOW} dilations"
_FUSED_CONV = Signature(
    4, int_="group", string="activation auto_pad", ints=_DILATED, floats="activation_params"
)

SIGNATURES = {
    "Attention": Signature(
        6, 2, f"{_PROJECTED} rotary_embedding_dim", _SCORES, ints="qkv_hidden_sizes"
    ),
    "BiasGelu": Signature(2),
    "CDist": Signature(2, string="metric"),
    "DequantizeLinear": Signature(3, int_="axis", typed_like=1),
    "DynamicQuantizeLSTM": Signature(
        12,
        3,
        int_="hidden_size input_forget",
        float_="clip",
        string="direction",
        floats="activation_alpha activation_beta",
        strings="activations",
    ),
    "DynamicQuantizeMatMul": Signature(5),
    "EmbedLayerNormalization": Signature(9, 3, "mask_index_type", "epsilon", typed_like=2),
    "FastGelu": Signature(2),
    "FusedConv": _FUSED_CONV,
    "FusedGemm": Signature(
        3,
        int_="transA transB",
        float_="alpha beta activation_alpha activation_beta activation_gamma",
        string="activation",
    ),
    "FusedMatMul": Signature(2, int_="transA transB transBatchA transBatchB", float_="alpha"),
    "GatherBlockQuantized": Signature(
        4, int_="bits block_size gather_axis quantize_axis", typed_like=2
    ),
    "GatherND": Signature(2),
    "Gelu": Signature(1),
    "GroupNorm": Signature(3, int_="activation channels_last groups", float_="epsilon"),
    "GroupQueryAttention": Signature(
        11,
        3,
        int_="num_heads kv_num_heads causal local_window_size do_rotary rotary_interleaved "
        "smooth_softmax qk_output sliding_window_cache kv_cache_bit_width",
        float_="scale softcap qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
        string="k_quant_type v_quant_type",
    ),
    "MatMulBnb4": Signature(3, int_="K N block_size quant_type training_mode transB"),
    "MatMulIntegerToFloat": Signature(7, typed_like=2),
    "MatMulNBits": Signature(6, int_="K N bits block_size accuracy_level weight_prepacked"),
    "MultiHeadAttention": Signature(8, 3, _HEADS, _SCORES),
    "NhwcFusedConv": _FUSED_CONV,
    "NhwcMaxPool": Signature(1, int_="ceil_mode", string="auto_pad", ints=_DILATED),
    "QAttention": Signature(9, 2, _PROJECTED, _SCORES, typed_like=2),
    "QEmbedLayerNormalization": Signature(18, 2, float_="epsilon", typed_like=8),
    "QGemm": Signature(9, int_="transA transB", float_="alpha"),
    "QLinearAdd": Signature(8),
    "QLinearAveragePool": Signature(
        5, int_="ceil_mode channels_last count_include_pad", string="auto_pad", ints=_WINDOW
    ),
    "QLinearConcat": Signature(2**31 - 1, int_="axis"),
    "QLinearConv": Signature(9, int_="channels_last group", string="auto_pad", ints=_DILATED),
    "QLinearGlobalAveragePool": Signature(5, int_="channels_last"),
    "QLinearLeakyRelu": Signature(5, float_="alpha"),
    "QLinearMul": Signature(8),
    "QLinearSigmoid": Signature(5),
    "QLinearSoftmax": Signature(5, int_="axis opset"),
    "QLinearWhere": Signature(9),
    "QuantizeLinear": Signature(3, int_="axis"),
    "QuickGelu": Signature(1, float_="alpha"),
    "RotaryEmbedding": Signature(
        4, int_="interleaved is_packed_batching num_heads rotary_embedding_dim", float_="scale"
    ),
    # ONNX Runtime puts this one in the default domain.
    "SimplifiedLayerNormalization": Signature(
        2, 2, "axis stash_type", "epsilon", typed_like=1, statistics=(1,)
    ),
    "SkipLayerNormalization": Signature(5, 4, float_="epsilon", statistics=(1, 2)),
    "SkipSimplifiedLayerNormalization": Signature(4, 4, float_="epsilon", statistics=(1, 2)),
    "TransposeMatMul": Signature(2, int_="transA transB", float_="alpha"),
    "Trilu": Signature(2, int_="upper"),
}
