"""Rows of a matrix in one of the quantized encodings, before their bits are packed."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.weights.encodings import BLOCK, SUPERBLOCK, Encoding, Scales

ROW_SCALE_UNIT = np.float32(1 / 128)  # of a float16 one, as in kernels/encodings.h
TOO_LARGE = "Some weights are too large for this precision. Use float32."
_LARGEST_EXPONENT = 128 + 64  # the kernels need room above a step


class Quantized(NamedTuple):
    encoding: Encoding
    codes: Array  # int8 [rows, blocks, 32], from -2^(bits-1) to 2^(bits-1) - 1. The least is a table's first value
    scales: Array  # [rows, steps], of the encoding's kind
    minima: Array | None = None  # like the scales: zero points, or what a header's second super-scale multiplies
    super_scales: Array | None = None  # float16 [rows, superblocks, 1 or 2]
    row_scales: Array | None = None  # [rows]

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        """Each has the rows as its first axis."""
        return self[1:]

    @property
    def steps(self) -> Floats:
        """[rows, steps]: what a value of 1 stands for."""
        steps = self._scaled(self.scales, 0)
        if self.row_scales is None:
            return steps
        return np.asarray(
            steps * (ROW_SCALE_UNIT if self.encoding.row_scales == "float16" else 1) * self.row_scales[:, None]
        )

    @property
    def is_finite(self) -> bool:
        if self.encoding.scales == Scales.EXPONENTS:
            return bool(self.scales.max() <= _LARGEST_EXPONENT)
        return all(np.isfinite(part).all() for part in self.arrays if part is not None and part.dtype.kind == "f")

    def dequantize(self, width: int) -> Floats:
        encoding, half = self.encoding, 1 << self.encoding.bits - 1

        def by_input(by_step: Array) -> Array:
            return by_step.repeat(encoding.step_inputs, 1)[:, :width]

        codes = self.codes.reshape(len(self.codes), -1)[:, :width]
        values = np.array(encoding.values, np.float32)[codes + half] if encoding.values else codes.astype(np.float32)
        if self.minima is None:
            return np.asarray(values * by_input(self.steps))
        if not encoding.has_headers:
            return np.asarray((values - by_input(self.minima)) * by_input(self.steps))
        return np.asarray((values + half) * by_input(self.steps) - by_input(self._scaled(self.minima, 1)))

    def count_zeros(self, width: int) -> int:
        """Codes that stand for zero. Where a header has minima, none surely does."""
        encoding = self.encoding
        codes = self.codes.reshape(len(self.codes), -1)[:, :width]
        if self.minima is not None:
            return (
                0 if encoding.has_headers else int(np.count_nonzero(codes == self.minima.repeat(BLOCK, 1)[:, :width]))
            )
        zeros = np.flatnonzero(np.equal(encoding.values, 0)) - (1 << encoding.bits - 1) if encoding.values else [0]
        return sum(int(np.count_nonzero(codes == int(zero))) for zero in zeros)

    def rows(self, wanted: slice) -> "Quantized":
        return Quantized._make([self.encoding, *(None if part is None else part[wanted] for part in self.arrays)])

    def columns(self, wanted: Array) -> "Quantized | None":
        """None unless they are whole runs of the inputs that share a scale."""
        run = max(self.encoding.step_inputs, BLOCK) if self.super_scales is None else SUPERBLOCK * BLOCK
        runs = wanted[::run] // run
        if self.codes[0].size % run or not np.array_equal(wanted, (run * runs[:, None] + np.arange(run)).ravel()):
            return None

        def taken(part: Array | None) -> Array | None:
            if part is None or part.ndim == 1:
                return part
            by_run = part.reshape(len(part), self.codes.shape[1] * BLOCK // run, -1)
            return by_run[:, runs].reshape(len(part), -1, *part.shape[2:])

        return Quantized._make([self.encoding, *map(taken, self.arrays)])

    def times(self, factors: Floats) -> "Quantized | None":
        """Each row times its factor. None if the encoding has no scale that can take it."""
        if self.encoding.row_scales == "float32":
            return self._replace(row_scales=factors * np.asarray(self.row_scales))
        if self.encoding.scales == Scales.FLOAT16:
            return self._replace(scales=to_float16(factors[:, None] * self.scales))
        return None

    def _scaled(self, stored: Array, index: int) -> Floats:
        encoding = self.encoding
        match encoding.scales:
            case Scales.NONE | Scales.SIX_BITS | Scales.SIGNED_SIX_BITS | Scales.SIGNED_BYTES | Scales.FLOAT16:
                sizes = stored.astype(np.float32)
            case Scales.NIBBLES:
                sizes = np.array(encoding.multipliers, np.float32)[stored]
            case Scales.EXPONENTS:
                sizes = np.ldexp(np.float32(1), stored.astype(np.int32) - 128)
            case Scales.FLOAT8:
                exponents, fractions = stored.astype(np.int32) >> 3, (stored & 7).astype(np.float32)
                sizes = np.ldexp(fractions + (exponents > 0) * np.float32(8), np.maximum(exponents, 1) - 11)
            case _:
                assert_never(encoding.scales)
        if self.super_scales is None:
            return sizes
        units = self.super_scales[..., index].astype(np.float32) * np.float32(encoding.super_scale)
        return np.asarray(sizes * units.repeat(encoding.steps_in(SUPERBLOCK), 1)[:, : sizes.shape[1]])


def join_rows(parts: Sequence[Quantized]) -> Quantized:
    """All have one encoding."""
    arrays = zip(*(part.arrays for part in parts), strict=True)
    return Quantized._make([parts[0].encoding, *(None if each[0] is None else np.concatenate(each) for each in arrays)])


def has_two_of_four(values: Array) -> bool:
    """Whether at most two of every four neighbours in a row are not zero. Rows are a multiple of four long."""
    fours = np.ascontiguousarray(values != 0).view(np.uint32)
    return bool((fours * np.uint32(0x01010101) >> 24 <= 2).all())  # the product's top byte is the sum of the four


def to_float16(values: Floats) -> Array:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise StillshapeError(TOO_LARGE)
    return halves
