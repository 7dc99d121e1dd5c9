"""The portable form: static, padding-aware graphs of standard ONNX operators."""
