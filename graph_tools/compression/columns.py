"""Reshaping a matrix's columns before rounding, where outliers would otherwise set the step for whole blocks.

The kernels undo it exactly: weight[n, k] = stored[n, k] * scale[k] + offset[k].
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats


class Columns(NamedTuple):
    scale: Floats | None = None
    offset: Floats | None = None
    order: Array | None = None  # the input that each stored column is for. Only kept codes have one

    def to_stored(self, rows: Floats) -> Floats:
        if self.offset is not None:
            rows = rows - self.offset
        return rows if self.scale is None else rows / self.scale


def scale_for_gains(gains: Floats, strength: float = 1.0) -> Floats | None:
    """A norm's large gains make its outputs' outliers. Moving them into the weights evens the inputs out."""
    typical = np.median(np.abs(gains))
    if typical == 0:
        return None
    return np.asarray(np.maximum(np.abs(gains) / typical, 1) ** -strength, np.float32)


def sum_squares(band: Floats, input_squares: Floats) -> tuple[Floats, Floats]:
    """`column_sums`, and for inputs of these mean squares those of the band's outputs."""
    band, inputs = (np.ascontiguousarray(each, np.float32) for each in (band, input_squares))
    sums, outputs = np.zeros((2, band.shape[1]), np.float32), np.empty(len(band), np.float32)
    kernel_library.functions().stillshape_sum_squares(band, *band.shape, inputs, sums, outputs)
    return sums, outputs


def column_sums(band: Floats) -> Floats:
    """[2, inputs]: each column's sum of squares, and its count of weights that are not zero. Bands' sums add up."""
    return sum_squares(band, np.zeros(band.shape[1], np.float32))[0]


def mean_squares(sums: Iterable[Floats]) -> Array:
    """Of each column's weights that are not zero."""
    squares, counts = sum(sums, np.zeros((2, 1)))
    return np.asarray(squares / np.maximum(counts, 1))


def row_sums(band: Floats) -> tuple[int, Array, float]:
    """The count of its rows, their sum, and the sum of all squares."""
    return len(band), band.sum(0, dtype=np.float64), float(np.einsum("nk,nk->n", band, band).sum(dtype=np.float64))


def common_row(sums: Iterable[tuple[int, Array, float]]) -> Floats | None:
    """The mean row, if it is most of every row. Rounding would then spend its steps on what the rows share."""
    count, total, energy = (np.sum(each, axis=0) for each in zip(*sums, strict=True))
    mean = total / count
    return mean.astype(np.float32) if count * (mean @ mean) > 0.75 * energy else None
