"""A matrix that is decoded by rows: into its integer codes where it has such, so that nothing is rounded twice."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError


class Codes(NamedTuple):
    """Rows of a matrix. A weight is (code - zero) * scale, with one zero and one scale for each `group` inputs."""

    codes: Array  # integers [rows, width]
    scales: Floats  # [rows, groups]
    zeros: Floats  # [rows, groups]
    group: int
    order: Array | None = None  # which input each column is, where a group's inputs are not neighbours

    def dequantize(self) -> Floats:
        scales, zeros = (part.repeat(self.group, 1)[:, : self.codes.shape[1]] for part in (self.scales, self.zeros))
        values = np.asarray((self.codes - zeros) * scales, np.float32)
        return values if self.order is None else values[:, np.argsort(self.order)]


def as_floats(rows: Codes | Floats) -> Floats:
    return rows.dequantize() if isinstance(rows, Codes) else rows


@dataclass(frozen=True)
class CodedTensor:
    """[outputs, inputs], or a stack of such matrices. Rows are numbered through the whole stack."""

    path: Path
    dtype: str  # the format's own name for it, such as "Q4_0"
    shape: tuple[int, ...]
    bits: int  # of a code in the file. Above 8, it is not quantized
    read_codes: Callable[[Array], Codes | Floats]  # floats, where codes are not evenly spaced
    flipped: bool = False  # `shape` ends in [inputs, outputs], as transformers has GPT-2's matrices
    has_zero_points: bool | None = None  # False if every zero is 0 and the codes are signed. None: read them to know
    narrow: Callable[[slice], "CodedTensor"] | None = None  # some of its inputs, where the format can read them alone
    rows: range | None = None  # set by `select`

    @property
    def is_float(self) -> bool:
        return True

    def select(self, key: tuple[int | slice, ...]) -> "CodedTensor":
        """One matrix of a stack, or some of its outputs."""
        *stack, outputs, inputs = (*self.shape[:-2], *self.shape[:-3:-1]) if self.flipped else self.shape
        full = (*key, *[slice(None)] * (len(self.shape) - len(key)))
        kept, columns = full[:-3:-1] if self.flipped else full[-2:]
        if columns != slice(None) and self.narrow and not self.flipped:
            return self.narrow(cast(slice, columns)).select(full[:-1])
        if columns != slice(None) or not isinstance(kept, slice) or not all(isinstance(i, int) for i in full[:-2]):
            raise StillshapeError(f"{self.path} holds a tensor as {self.dtype} that must be stored as floats.")
        first = int(np.ravel_multi_index(np.array(full[:-2]), stack)) * outputs if stack else 0
        rows = range(first, first + outputs)[kept]
        shape = (inputs, len(rows)) if self.flipped else (len(rows), inputs)
        return dataclasses.replace(self, shape=shape, rows=rows)

    def codes(self, rows: Array) -> Codes | Floats:
        """Of these outputs."""
        return self.read_codes(rows if self.rows is None else self.rows.start + rows * self.rows.step)

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        if transposed == self.flipped:
            return as_floats(self.codes(rows))
        outputs = self.shape[-1 if self.flipped else -2]
        return np.ascontiguousarray(as_floats(self.codes(np.arange(outputs))).T[rows])
