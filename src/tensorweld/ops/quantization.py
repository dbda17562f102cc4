"""Linear quantisation. Scales and zero points arrive shaped to broadcast against the data."""

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps, reductions
from tensorweld.ops.maps import cast


def centered(x: Tensor, zero_point: Tensor | None) -> Tensor:
    """Steps less their zero point, in a type that holds the difference: int16 for bytes."""
    wide = x.dtype if x.dtype.is_float else DType.INT16 if x.dtype.bits == 8 else DType.INT32
    if zero_point is None or (zero_point.value is not None and not zero_point.value.any()):
        return cast(x, wide)
    return cast(x, wide) - cast(zero_point, wide)


def saturate(x: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    """Round floats to the nearest even, move them by the zero point and clamp them to `dtype`."""
    steps = maps.round(maps.widen(x))
    if zero_point is not None:
        steps = steps + cast(zero_point, steps.dtype)
    # Selecting, unlike `maximum`, also sends NaN to the lowest value, as ONNX Runtime does.
    steps = maps.where(steps > dtype.lowest, steps, dtype.lowest)
    return cast(maps.where(steps < dtype.highest, steps, dtype.highest), dtype)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    return saturate(cast(x, scale.dtype) / scale, zero_point, dtype)


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    wide = scale.dtype.widened
    return cast(cast(centered(x, zero_point), wide) * cast(scale, wide), scale.dtype)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 values, with the scale and the zero point that cover the range of `x` and zero."""
    low = maps.minimum(reductions.min(x), 0)
    spread = maps.maximum(reductions.max(x), 0) - low
    scale = maps.where(spread > 0, spread / 255, 1)
    zero_point = saturate(-low / scale, None, DType.UINT8)
    return quantize(x, scale, zero_point, DType.UINT8), scale, zero_point
