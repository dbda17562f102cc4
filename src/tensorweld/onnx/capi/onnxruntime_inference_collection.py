"""What ONNX Runtime defines in Python."""

from tensorweld.onnx.binding import IOBinding
from tensorweld.onnx.session import InferenceSession
from tensorweld.onnx.values import OrtDevice, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue"]
