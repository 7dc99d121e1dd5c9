"""The weights of quantized checkpoints, under the names that they had as floats."""
