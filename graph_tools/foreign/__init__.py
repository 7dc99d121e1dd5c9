"""Other people's ONNX exports: finding, rewriting and checking them."""
