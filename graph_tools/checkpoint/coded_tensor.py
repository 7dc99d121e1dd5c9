"""A matrix that is decoded by rows: into its integer codes where it has such, so that nothing is rounded twice."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.weights.quantized import Quantized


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


class Blocks(NamedTuple):
    """Rows of a matrix whose format has one of our encodings."""

    quantized: Quantized
    order: Array | None = None  # as for Codes

    def dequantize(self) -> Floats:
        values = self.quantized.dequantize(self.quantized.codes[0].size)
        return values if self.order is None else values[:, np.argsort(self.order)]


Rows = Codes | Blocks | Floats


def as_floats(rows: Rows) -> Floats:
    return rows.dequantize() if isinstance(rows, Codes | Blocks) else rows


def is_finite(rows: Rows) -> bool:
    if isinstance(rows, Blocks):
        return rows.quantized.is_finite
    return all(np.isfinite(each).all() for each in ((rows.scales, rows.zeros) if isinstance(rows, Codes) else (rows,)))


def multiplied(rows: Rows, factors: Floats) -> Rows:
    """Each row times its factor. They stay codes if they have scales that can take it."""
    if isinstance(rows, Codes):
        return rows._replace(scales=rows.scales * factors[:, None])
    if isinstance(rows, Blocks) and (quantized := rows.quantized.times(factors)):
        return rows._replace(quantized=quantized)
    return as_floats(rows) * factors[:, None]


@dataclass(frozen=True)
class CodedTensor:
    """[outputs, inputs], or a stack of such matrices. Rows are numbered through the whole stack."""

    path: Path
    dtype: str  # the format's own name for it, such as "Q4_0"
    shape: tuple[int, ...]
    bits: int  # of a code in the file. Above 8, it is not quantized
    read_codes: Callable[[Array], Rows]  # floats, where no encoding could hold the codes
    flipped: bool = False  # `shape` ends in [inputs, outputs], as transformers has GPT-2's matrices
    has_zero_points: bool | None = None  # False if every zero is 0 and the codes are signed. None: read them to know
    narrow: Callable[[slice], "CodedTensor"] | None = None  # some of its inputs, where the format can read them alone
    rows: range | None = None  # set by `select`
    kind_of_row: Callable[[int], tuple[str, int]] | None = None  # its dtype and bits, where the rows differ in those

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

    def as_at(self, row: int) -> "CodedTensor":
        """With the dtype and the bits of this output."""
        if self.kind_of_row is None:
            return self
        dtype, bits = self.kind_of_row(row if self.rows is None else self.rows[row])
        return dataclasses.replace(self, dtype=dtype, bits=bits)

    def codes(self, rows: Array) -> Rows:
        """Of these outputs."""
        return self.read_codes(rows if self.rows is None else self.rows.start + rows * self.rows.step)

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        if transposed == self.flipped:
            return as_floats(self.codes(rows))
        outputs = self.shape[-1 if self.flipped else -2]
        return np.ascontiguousarray(as_floats(self.codes(np.arange(outputs))).T[rows])
