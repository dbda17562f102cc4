"""Resampling, and the transforms behind `tw.image`, on tensors `[..., height, width, channels]`."""

TRANSFORMS = (
    "convert_color",
    "crop",
    "crop_resize",
    "flip",
    "letterbox",
    "normalize",
    "pad",
    "resize",
    "saturate_cast",
    "to_planar",
    "warp_affine",
    "warp_perspective",
)
"""Their names as ops. The fragment registry lists them without loading their code."""
