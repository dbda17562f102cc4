"""Libraries that sit on ONNX Runtime, called as their own documentation shows."""
