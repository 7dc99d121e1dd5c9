"""Rounding weights to integer codes, with one float16 scale for every 32 inputs of a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError

BLOCK = 32
CODE_BITS = {"int8": 8, "int6": 6, "int5": 5, "int4": 4}

# Codes onto which a block's largest weight is tried. Beyond the range it is clipped, which buys the rest finer steps.
_PEAK_CODES = {
    8: (128.0, 127.0, 126.0, 125.0),
    6: (32.0, 30.0, 30.6, 31.3, 32.5, 33.0),
    5: (16.0, 14.5, 15.0, 15.5, 16.4, 16.8),
    4: (8.0, 7.0, 7.35, 7.7, 8.3, 8.6, 9.0),
}


class Quantized(NamedTuple):
    codes: Array  # int8 [rows, blocks, 32], from -2^(bits-1) to 2^(bits-1) - 1
    scales: Array  # float16 [rows, blocks], of either sign
    zero_points: Array | None = None  # float16 [rows, blocks], taken from the codes

    def dequantize(self, width: int) -> Floats:
        codes = self.codes if self.zero_points is None else self.codes - self.zero_points.astype(np.float32)[..., None]
        values = codes * self.scales.astype(np.float32)[..., None]
        return np.asarray(values.reshape(len(values), -1)[:, :width], np.float32)


def quantize(matrix: Floats, bits: int) -> Quantized:
    """Each block gets the scale with the least squared error of a few. A zero stays exactly zero."""
    rows, width = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -width % BLOCK))) if width % BLOCK else matrix
    blocks, kernels = np.ascontiguousarray(padded, np.float32).reshape(-1, BLOCK), kernel_library.functions()
    peaks, best, codes = np.array(_PEAK_CODES[bits]), np.empty(len(blocks), np.float32), np.empty(blocks.shape, np.int8)
    kernels.stillshape_search_scales(blocks, len(blocks), bits, peaks, len(peaks), best)
    scales = to_float16(best)
    kernels.stillshape_round_weights(blocks, len(blocks), bits, scales.astype(np.float32), codes)
    return Quantized(codes.reshape(rows, -1, BLOCK), scales.reshape(rows, -1))


def join_rows(parts: Sequence[Quantized]) -> Quantized:
    """All have zero points, or none."""
    codes, scales, zero_points = zip(*parts, strict=True)
    shifted = zero_points[0] is not None
    return Quantized(np.concatenate(codes), np.concatenate(scales), np.concatenate(zero_points) if shifted else None)


def to_float16(values: Floats) -> Array:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise StillshapeError("Some weights are too large for this precision. Use float32.")
    return halves
