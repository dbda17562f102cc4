"""What clients need of `onnxruntime.transformers` in order to run a model."""
