"""Rounding weights to integer codes, with one scale for every 32 inputs of a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError

BLOCK = 32
CODE_BITS = {"int8": 8, "int6": 6, "int5": 5, "int4": 4}
ROW_SCALE_UNIT = np.float32(1 / 128)  # as in kernels/kernels.h
TOO_LARGE = "Some weights are too large for this precision. Use float32."

# Codes onto which a block's largest weight is tried. Beyond the range it is clipped, which buys the rest finer steps.
PEAK_CODES = {
    8: (128.0, 127.0, 126.0, 125.0),
    6: (32.0, 30.0, 30.6, 31.3, 32.5, 33.0),
    5: (16.0, 14.5, 15.0, 15.5, 16.4, 16.8),
    4: (8.0, 7.0, 7.35, 7.7, 8.3, 8.6, 9.0),
}


class Quantized(NamedTuple):
    """With row scales it is compact: a block's scale is then an int8, and counts 128ths of its row's."""

    codes: Array  # int8 [rows, blocks, 32], from -2^(bits-1) to 2^(bits-1) - 1
    scales: Array  # float16 [rows, blocks], of either sign
    zero_points: Array | None = None  # float16 [rows, blocks], taken from the codes
    row_scales: Array | None = None  # float16 [rows]

    @property
    def steps(self) -> Floats:
        """[rows, blocks]: what a code of 1 stands for."""
        steps = self.scales.astype(np.float32)
        return steps if self.row_scales is None else steps * ROW_SCALE_UNIT * self.row_scales[:, None]

    def dequantize(self, width: int) -> Floats:
        codes = self.codes if self.zero_points is None else self.codes - self.zero_points.astype(np.float32)[..., None]
        values = codes * self.steps[..., None]
        return np.asarray(values.reshape(len(values), -1)[:, :width], np.float32)

    def rows(self, wanted: slice) -> "Quantized":
        return Quantized._make(None if part is None else part[wanted] for part in self)


def quantize(matrix: Floats, bits: int, *, compact: bool = False, costs: Floats | None = None) -> Quantized:
    """Each block gets the scale with the least squared error of a few. A zero stays exactly zero.

    `costs` are positive, and weigh each column's squared errors.
    """
    blocks, kernels, peaks = in_blocks(matrix), kernel_library.functions(), np.array(PEAK_CODES[bits])
    costs = None if costs is None else np.pad(costs.astype(np.float32), (0, -len(costs) % BLOCK), "edge")
    best, codes = np.empty(blocks.shape[:2], np.float32), np.empty(blocks.shape, np.int8)
    kernels.stillshape_search_scales(blocks, *best.shape, bits, peaks, len(peaks), address(costs), best)
    if compact:
        row_scales = scales_for_rows(np.abs(best).max(1))
        multiples = np.rint(best / (ROW_SCALE_UNIT * row_scales[:, None].astype(np.float32)))
        # 0 would erase a block that is small beside the rest of its row.
        quantized = Quantized(codes, np.where(multiples, multiples, 1).astype(np.int8), None, row_scales)
    else:
        quantized = Quantized(codes, to_float16(best))
    kernels.stillshape_round_weights(blocks, best.size, bits, quantized.steps, codes)
    return quantized


def in_blocks(values: Floats, filler: float = 0) -> Floats:
    """[rows, inputs] -> contiguous [rows, blocks, 32]"""
    if missing := -values.shape[1] % BLOCK:
        values = np.pad(values, ((0, 0), (0, missing)), constant_values=filler)
    return np.ascontiguousarray(values, np.float32).reshape(len(values), -1, BLOCK)


def scales_for_rows(largest_steps: Floats) -> Array:
    """float16, rounded up so that 127 units reach each row's largest step."""
    return to_float16(largest_steps * np.float32(1.001 / 127 / ROW_SCALE_UNIT) + np.float32(2**-24))


def address(values: Floats | None) -> int | None:
    """For a kernel's optional argument. The caller keeps the array, which is contiguous."""
    return None if values is None else values.ctypes.data


def join_rows(parts: Sequence[Quantized]) -> Quantized:
    """All are of one kind."""
    return Quantized._make(None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))


def to_float16(values: Floats) -> Array:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise StillshapeError(TOO_LARGE)
    return halves
