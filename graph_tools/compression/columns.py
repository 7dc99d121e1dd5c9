"""Reshaping a matrix's columns before rounding, where outliers would otherwise set the step for whole blocks.

The kernels undo it exactly: weight[n, k] = stored[n, k] * scale[k] + offset[k].
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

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


def common_row(bands: Iterable[Floats]) -> Floats | None:
    """The mean row, if it is most of every row. Rounding would then spend its steps on what the rows share."""
    count, total, energy = 0, np.zeros(1), 0.0
    for band in bands:
        count += len(band)
        total = total + band.sum(0, dtype=np.float64)
        energy += float(np.square(band).sum(dtype=np.float64))
    mean = total / count
    return mean.astype(np.float32) if count * (mean @ mean) > 0.75 * energy else None
