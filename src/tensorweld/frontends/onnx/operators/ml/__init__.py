"""The domain ai.onnx.ml: the classical models that skl2onnx and onnxmltools write."""
