"""Rounding weights to integer codes, with one float16 scale for every 32 inputs of a row."""

from typing import NamedTuple

import numpy as np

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

    def dequantize(self, width: int) -> Floats:
        values = self.codes * self.scales.astype(np.float32)[..., None]
        return np.asarray(values.reshape(len(values), -1)[:, :width], np.float32)


def quantize(matrix: Floats, bits: int) -> Quantized:
    """Each block gets the scale with the least squared error of a few. A zero stays exactly zero."""
    rows, width = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -width % BLOCK))) if width % BLOCK else matrix
    blocks = np.ascontiguousarray(padded.reshape(-1, BLOCK).T)  # [32, all blocks]: numpy sums fastest down columns
    scales = to_float16(_search_scales(blocks, bits))
    codes = _round(blocks * _inverse(scales.astype(np.float32)), bits).astype(np.int8)
    return Quantized(codes.T.reshape(rows, -1, BLOCK), scales.reshape(rows, -1))


def to_float16(values: Floats) -> Array:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise StillshapeError("Some weights are too large for this precision. Use float32.")
    return halves


def _search_scales(blocks: Floats, bits: int) -> Floats:
    highest, lowest = blocks.max(0), blocks.min(0)
    unit = -np.where(highest > -lowest, highest, lowest)  # the peak goes to the negative side, which has one more code
    relative = blocks * _inverse(unit)
    best_scale, best_gain = np.zeros_like(unit), np.zeros_like(unit)
    codes = np.empty_like(relative)
    for peak_code in _PEAK_CODES[bits]:
        error = relative * peak_code
        np.copyto(codes, error)
        error -= _round(codes, bits)
        # Least squares for the scale, in terms of the rounding error, which float32 can still resolve at 8 bits.
        along = np.einsum("kb,kb->b", error, codes)
        stretch = along / np.maximum(np.einsum("kb,kb->b", codes, codes), 1)
        gain = peak_code**2 / (np.einsum("kb,kb->b", error, error) - along * stretch + 1e-6)
        best_scale = np.where(gain > best_gain, (1 + stretch) / peak_code, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return np.asarray(best_scale * unit, np.float32)


def _inverse(values: Array) -> Array:
    return np.asarray(np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30))


def _round(values: Array, bits: int) -> Array:
    """In place."""
    half = 1 << bits - 1
    return np.asarray(np.clip(np.rint(values, out=values), -half, half - 1, out=values))
