"""The domain com.microsoft: what the optimiser and the quantiser of ONNX Runtime write."""
