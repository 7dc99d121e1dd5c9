"""Taking the weights out of an ONNX export, so that it converts as its checkpoint would."""
