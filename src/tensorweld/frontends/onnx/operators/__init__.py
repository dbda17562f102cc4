"""ONNX operators, a family to a module. The registry imports every module in here."""
