"""Which of a kernel's many names to lead with."""

from collections.abc import Sequence

_SMALL = {"affine", "add_mul", "mul_add", "elementwise_chain"}
_NORM = {"square_mean_to_variance", "sum_div_to_mean", "reduction_elementwise", *_SMALL}
_ACTIVATION = {"relu_add", "sigmoid_mul", "tanh_scale", *_SMALL}

# The names that go without saying beside each.
_IMPLIED = {
    "attention": {"softmax", "reduction_elementwise", *_SMALL},
    "swiglu": {"shared_input_matmul", "matmul_activation", *_ACTIVATION},
    "conv_bn_activation": {"conv_bn", "batch_norm", *_ACTIVATION},
    "conv_bn": {"batch_norm", *_SMALL},
    "residual_layer_norm": {"layer_norm", *_NORM},
    "residual_rms_norm": _NORM,
    "layer_norm": _NORM,
    "batch_norm": _SMALL,
    "softmax": {"reduction_elementwise", *_SMALL},
    "matmul_bias_activation": {"matmul_bias", *_ACTIVATION},
    "matmul_activation": _ACTIVATION,
    "square_mean_to_variance": {"sum_div_to_mean", "reduction_elementwise"},
    "sum_div_to_mean": {"reduction_elementwise"},
    "add_relu_mul": {"relu_add"},
    "affine": {"mul_add"},
}


def leading_names(patterns: Sequence[str]) -> list[str]:
    implied = {name for pattern in patterns for name in _IMPLIED.get(pattern, ())}
    implied.add("elementwise_chain")
    return [pattern for pattern in patterns if pattern not in implied] or list(patterns)
