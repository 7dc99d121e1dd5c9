"""Tensors in compressed-tensors' `sparse-bitmask` and `sparse-24-bitmask` layouts.

Both keep `NAME.compressed`, the stored values in row order; `NAME.bitmask`, a bit for every weight, lowest bit first
and each row starting a new byte; and `NAME.shape`. NAME is the module, or in early releases the tensor.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor

_ONES_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@dataclass(frozen=True)
class BitmaskTensor:
    name: str
    shape: tuple[int, ...]
    values: StoredTensor
    mask: StoredTensor

    @property
    def path(self) -> Path:
        return self.values.path

    @property
    def dtype(self) -> str:
        return self.values.dtype

    @property
    def is_float(self) -> bool:
        return self.values.is_float

    def select(self, key: tuple[int | slice, ...]) -> NoReturn:
        raise StillshapeError(
            f"{self.name} in {self.path} holds several matrices under one bitmask, which is not supported. "
            "Save the checkpoint with its sparse weights uncompressed."
        )

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        if transposed or len(self.shape) == 1:
            whole = self._expand(np.arange(len(self._starts) - 1)).reshape(self.shape)
            return np.ascontiguousarray((whole.T if transposed else whole)[rows])
        return self._expand(rows)

    def _expand(self, rows: Array) -> Floats:
        starts, stops = self._starts[rows], self._starts[rows + 1]
        kept = np.unpackbits(self._mask_rows()[rows], axis=1, count=self.shape[-1], bitorder="little").view(bool)
        dense = np.zeros(kept.shape, np.float32)
        if kept.any():
            dense[kept] = self.values.flattened().read(np.concatenate([*map(np.arange, starts, stops)]))
        return dense

    def _mask_rows(self) -> Array:
        return self.mask.view().reshape(-1, self.mask.shape[-1])

    @functools.cached_property
    def _starts(self) -> Array:
        """Of each row's values, and their end. Counted from the mask, so `row_offsets` is not needed."""
        mask, used_bits = self._mask_rows(), (self.shape[-1] - 1) % 8 + 1
        starts = np.concatenate([[0], _ONES_IN_BYTE[mask].sum(1, dtype=np.int64).cumsum()])
        if starts[-1] != self.values.flattened().shape[0] or mask[:, -1].max() >= 1 << used_bits:
            raise StillshapeError(f"{self.name} in {self.path} is damaged: its bitmask does not match its values.")
        return starts


def find_bitmask_tensors(stored: dict[str, StoredTensor]) -> dict[str, BitmaskTensor]:
    """By the names that they had when dense."""
    found = {}
    for stem in (key.removesuffix(".compressed") for key in stored if key.endswith(".compressed")):
        values, mask, sizes = (stored.get(f"{stem}.{part}") for part in ("compressed", "bitmask", "shape"))
        assert values
        if not (mask and sizes and mask.dtype == "U8" and sizes.dtype == "I64" and 1 <= sizes.extent <= 2):
            raise StillshapeError(f"{stem} in {values.path} is damaged: its bitmask or shape is missing or invalid.")
        shape = tuple(sizes.view().ravel().tolist())
        if min(shape) < 1 or mask.shape != (*shape[:-1], -(-shape[-1] // 8)):
            raise StillshapeError(f"{stem} in {values.path} is damaged: its bitmask does not fit {list(shape)}.")
        name = stem if stem.endswith((".weight", ".bias")) else f"{stem}.weight"
        found[name] = BitmaskTensor(name, shape, values, mask)
    return found
