"""What the formats share: finding a matrix's parts among the stored tensors, and unpacking their bits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor

WORDS = ("I32", "int32")


@dataclass(frozen=True)
class Parts:
    """The tensors whose names begin with `stem`."""

    stored: Mapping[str, StoredTensor]
    stem: str
    main: str  # the ending of the one that holds the codes

    def __contains__(self, ending: str) -> bool:
        return self.stem + ending in self.stored

    def get(self, ending: str, *shape: int | None, dtypes: tuple[str, ...] = ()) -> StoredTensor:
        """With a shape, in which None stands for any size, that is checked. With no `dtypes` it may have any."""
        if ending not in self:
            self.refuse(f"{self.stem}{ending} is missing")
        tensor = self.stored[self.stem + ending]
        fits = len(tensor.shape) == len(shape) and all(
            size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
        )
        if (
            (shape and not fits)
            or 0 in tensor.shape
            or not tensor.is_readable
            or tensor.dtype not in (dtypes or [tensor.dtype])
        ):
            self.refuse(f"{self.stem}{ending} is {tensor.dtype} {list(tensor.shape)}, which does not fit the rest")
        return tensor

    def refuse(self, reason: str) -> NoReturn:
        raise StillshapeError(f"{self.stored[self.stem + self.main].path} is damaged: {reason}.")


def unpack_bits(words: Array, bits: int, count: int) -> Array:
    """uint8 [rows, count], from rows that are each one stream of bits, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(data), -1)[:, :count]
    data, starts = np.pad(data, ((0, 0), (0, 1))).astype(np.uint16), np.arange(count) * bits
    pairs = data[:, starts // 8] | data[:, starts // 8 + 1] << 8
    return np.asarray(pairs >> (starts % 8).astype(np.uint16) & (1 << bits) - 1, np.uint8)


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def group_size(parts: Parts, inputs: int, groups: int, stated: object) -> int:
    """The last group may be short, so the stated size comes first."""
    if type(stated) is int and stated > 0 and -(-inputs // stated) == groups:
        return stated
    if inputs % groups:
        parts.refuse(f"{parts.stem}{parts.main} has {inputs} inputs in {groups} groups")
    return inputs // groups


def read_order(parts: Parts, ending: str, inputs: int, group: int) -> Array | None:
    """From each input's group, the inputs in order of their groups. None if they already are."""
    if ending not in parts:
        return None
    groups, in_order = np.array(parts.get(ending, inputs).view()), np.arange(inputs) // group
    if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors' mark of no order
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order):
        parts.refuse(f"{parts.stem}{ending} does not put {group} inputs in each group")
    return order
