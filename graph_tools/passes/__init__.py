"""A graph rewrite a file. Each edits an onnx-graphsurgeon graph in place and returns a `Change`."""
