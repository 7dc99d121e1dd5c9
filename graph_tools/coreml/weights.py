"""Matrices as a package stores them: floats, or integers with a scale for each block of a row."""

import math
from dataclasses import dataclass

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml.ranges import LARGEST_PEAK, Ranges, fits_float16, scale_into_float16
from stillshape.graph_tools.weights.encodings import BLOCK, ENCODINGS
from stillshape.graph_tools.weights.quantize import quantize


@dataclass(frozen=True)
class Matrix:
    data: Array  # [outputs, inputs]: floats, or int8 holding the precision's codes
    scale: Array | None  # [outputs, blocks]
    bias: Array  # its float type is the matrix's


def matrix_name(checkpoint: Checkpoint, module: str) -> str:
    return "embedding.weight" if module == "head" and checkpoint.architecture.tied_head else f"{module}.weight"


def read_bias(checkpoint: Checkpoint, module: str) -> Floats:
    if f"{module}.bias" in checkpoint:
        return checkpoint.read(f"{module}.bias")
    return np.zeros(checkpoint.shape(matrix_name(checkpoint, module))[0], np.float32)


class Weights:
    """Each matrix is encoded once, for both functions and for both ends of a tied embedding."""

    def __init__(self, checkpoint: Checkpoint, precision: str, ranges: Ranges) -> None:
        self.checkpoint, self.precision, self._ranges = checkpoint, precision, ranges
        self._matrices: dict[str, Matrix] = {}

    def matrix(self, module: str) -> Matrix:
        if module == "embedding" and self.checkpoint.architecture.tied_head:
            module = "head"
        if module not in self._matrices:
            self._matrices[module] = self._encode(module)
        return self._matrices[module]

    def _encode(self, module: str) -> Matrix:
        checkpoint = self.checkpoint
        name, bias = matrix_name(checkpoint, module), read_bias(checkpoint, module)
        peak = max(float(np.abs(band).max()) for band in checkpoint.bands(name))
        narrow = self.precision != "float32" and fits_float16(peak) and np.abs(bias).max() <= LARGEST_PEAK
        floats = np.float16 if narrow else np.float32
        encoding = ENCODINGS[self.precision]
        if not encoding.is_quantized or module == "positions":  # that table is small, and every token adds it
            return Matrix(
                np.vstack([band.astype(floats) for band in checkpoint.bands(name)]), None, bias.astype(floats)
            )

        width, fitting = checkpoint.shape(name)[1], np.float32(scale_into_float16(peak))
        block = math.gcd(width, BLOCK)  # Core ML's blocks must divide the row, so an odd width repeats its scales
        typical = self._ranges.typical_inputs.get(module, np.zeros(width, np.float32))
        codes, scales, drifts = [], [], []
        for band in checkpoint.bands(name):
            quantized = quantize(band * fitting, encoding)
            codes.append(quantized.codes.reshape(len(band), -1)[:, :width])
            scales.append(
                quantized.scales.astype(np.float32).repeat(BLOCK // block, axis=1)[:, : width // block] / fitting
            )
            # Some inputs are large and nearly constant. The bias takes back the error that they would multiply.
            drifts.append((quantized.dequantize(width) / fitting - band) @ typical)
        return Matrix(
            np.vstack(codes), np.vstack(scales).astype(floats), (bias - np.concatenate(drifts)).astype(floats)
        )
