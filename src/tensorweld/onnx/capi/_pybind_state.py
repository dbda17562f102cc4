"""ONNX Runtime's second name for the module beside this one."""

from tensorweld.onnx.capi.onnxruntime_pybind11_state import *  # noqa: F403
