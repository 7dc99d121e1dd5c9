"""Reading and saving ONNX files, with their weights left on disk."""
