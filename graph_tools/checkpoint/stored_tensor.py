"""A tensor as it lies in a file. It is mapped only while it is read, so memory follows what is read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError

_STORAGE_TYPES: dict[str, Any] = {"float64": "<f8", "float32": "<f4", "float16": "<f2", "bfloat16": ml_dtypes.bfloat16}
_CODE_TYPES = {  # as safetensors and torch name them
    **{"U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8", "int8": "i1", "int32": "<i4", "int64": "<i8"},
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu},
}
_READABLE_TYPES: dict[str, Any] = {**_STORAGE_TYPES, **_CODE_TYPES}


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    offset: int  # bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # elements

    @property
    def is_float(self) -> bool:
        return self.dtype in _STORAGE_TYPES

    @property
    def extent(self) -> int:
        """Elements from the first to the last, both included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_readable(self) -> bool:
        return self.dtype in _READABLE_TYPES

    def flattened(self) -> "StoredTensor":
        return self.reshaped(math.prod(self.shape))

    def reshaped(self, *shape: int) -> "StoredTensor":
        if shape == self.shape:
            return self
        if self.extent != math.prod(shape) or (self.strides != contiguous_strides(self.shape) and 1 not in self.shape):
            raise StillshapeError(f"{self.path} holds a tensor that is not contiguous. Save it as safetensors.")
        return StoredTensor(self.path, self.dtype, self.offset, shape, contiguous_strides(shape))

    def select(self, key: tuple[int | slice, ...]) -> "StoredTensor":
        """Of floats."""
        offset, item_bytes = self.offset, np.dtype(_STORAGE_TYPES[self.dtype]).itemsize
        shape, strides = [], []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            index = key[axis] if axis < len(key) else slice(None)
            kept = range(size)[index]
            offset += (kept if isinstance(kept, int) else kept.start) * stride * item_bytes
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(kept.step * stride)
        return StoredTensor(self.path, self.dtype, offset, tuple(shape), tuple(strides))

    def view(self) -> Array:
        try:  # given a Path, numpy would resolve it, which takes longer than the mapping
            flat = np.memmap(str(self.path), _READABLE_TYPES[self.dtype], "r", self.offset, (self.extent,))
        except (OSError, ValueError) as error:
            raise StillshapeError(f"{self.path} is truncated or unreadable: {error}.") from None
        return np.ndarray(self.shape, flat.dtype, flat, strides=[stride * flat.itemsize for stride in self.strides])

    def read(self, rows: Array, *, transposed: bool = False) -> Floats:
        is_run = len(rows) > 0 and (np.diff(rows) == 1).all()  # a slice spares one copy
        values = (self.view().T if transposed else self.view())[slice(rows[0], rows[-1] + 1) if is_run else rows]
        return np.array(values, np.float32, order="C")
