"""A calibrated int8 matrix as an integer product: the pattern in which DeepSparse skips zeros."""

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.graph_tools.compression.fitting import Compressed
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile
from stillshape.graph_tools.passes.editing import Builder

# Both factors are unsigned, since signed weights make sums saturate on processors without VNNI.
_ZERO = np.array(128, np.uint8)
_STEP = 1 / 127


def integer_product(
    op: Builder, weights: ExternalDataFile, name: str, matrix: Compressed, x: gs.Variable
) -> gs.Variable:
    """The pattern allows one fixed scale for x. Dividing each token by its own peak first makes that scale fit."""
    assert matrix.columns.scale is not None
    (quantized,) = matrix.parts
    rows = quantized.dequantize(len(matrix.columns.scale))
    steps = np.maximum(np.abs(rows).max(axis=1) * _STEP, np.finfo(np.float32).tiny)
    codes = weights.constant(name, "uint8", rows.T.shape, [np.rint(rows.T / steps) + _ZERO])

    x = op("Mul", x, matrix.columns.scale)
    peaks = op("Add", op("ReduceMax", op("Abs", x), axes=[-1]), 1e-20)
    levels = op("QuantizeLinear", op("Div", x, peaks), _STEP, _ZERO)
    sums = op("Add", op("MatMulInteger", levels, codes, _ZERO, _ZERO), np.zeros(len(rows), np.int32))
    return op("Mul", op("Mul", op("Mul", op.cast(sums, np.float32), _STEP), steps), peaks)
