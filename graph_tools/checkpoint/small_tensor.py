"""A tensor that is small enough to be made whole whenever it is read, such as a bias or a convolution."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stillshape.arrays import Array, Floats


@dataclass(frozen=True)
class SmallTensor:
    path: Path
    shape: tuple[int, ...]
    make: Callable[[], Floats]
    dtype: str = "float32"
    is_float: bool = True

    def select(self, key: tuple[int | slice, ...]) -> "SmallTensor":
        shape = np.broadcast_to(0, self.shape)[key].shape
        return SmallTensor(self.path, shape, lambda: self.make().reshape(self.shape)[key])

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        values = self.make().reshape(self.shape)
        return np.ascontiguousarray((values.T if transposed else values)[rows], np.float32)
