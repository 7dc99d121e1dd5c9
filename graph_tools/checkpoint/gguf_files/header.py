"""A GGUF file's metadata and its list of tensors.

The gguf package's reader is not used for these: it makes arrays for every token, which takes over a gigabyte for a
large vocabulary, and it trusts the counts in a damaged file.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from stillshape.errors import StillshapeError
from stillshape.files import read_bytes, refuse_lfs_pointer
from stillshape.graph_tools.gguf_names import part_names

MOST_HEADER_BYTES, MOST_ITEMS = 1 << 27, 1 << 21  # items are those of one list
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # as numpy orders it
    offset: int  # bytes, in the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(path: Path) -> Header:
    """Of the whole model, if the file is one part of a split one."""
    headers = [_read_part(path.with_name(name)) for name in part_names(path.name)]
    metadata, entries = headers[0].metadata, {name: entry for each in headers for name, entry in each.entries.items()}
    if max(metadata.get("split.count", 1), 1) != len(headers):
        raise StillshapeError(
            f"{path} is part of a model in {metadata.get('split.count', 1)} files. "
            "Keep them in one folder, with names that end as in -00001-of-00003.gguf."
        )
    return Header(metadata, entries)


def _read_part(path: Path) -> Header:
    refuse_lfs_pointer(path)
    if read_bytes(path, 4) != b"GGUF":
        raise StillshapeError(f"{path} is not a GGUF file: it does not begin with GGUF. Download it again.")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()
    except (ValueError, struct.error) as error:
        raise StillshapeError(f"{path} is truncated or damaged: {error}. Download it again.") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at, self._end = path, data, 4, min(len(data), MOST_HEADER_BYTES)

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            found = "is big-endian" if version >> 24 in (2, 3) else f"has GGUF version {version}"
            raise StillshapeError(f"{self._path} {found}. Little-endian files of versions 2 and 3 are supported.")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or type(metadata.get("split.count", 1)) is not int:
            raise ValueError("its alignment or its count of parts is invalid")
        start = -(-self._at // alignment) * alignment
        entries = {name: self._entry(name, kind, shape, start + offset) for name, shape, kind, offset in listed}
        if len(entries) < tensor_count:
            raise ValueError("it lists a tensor twice")
        return Header(metadata, entries)

    def _tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._string(), self._number("I")
        if not 1 <= rank <= _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {rank} dimensions")
        return name, tuple(self._number("Q") for _ in range(rank))[::-1], self._number("I"), self._number("Q")

    def _entry(self, name: str, number: int, shape: tuple[int, ...], offset: int) -> Entry:
        if number not in gguf.GGML_QUANT_SIZES:
            raise StillshapeError(
                f"{name} in {self._path} has the type {number}, which is not supported. "
                "Choose another file, such as Q8_0 or Q4_K_M."
            )
        kind = gguf.GGMLQuantizationType(number)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if min(shape) < 1 or shape[-1] % block:
            raise ValueError(f"{name} cannot have the shape {list(shape)}")
        if offset + math.prod(shape) // block * block_bytes > len(self._data):
            raise ValueError(f"{name} ends after its {len(self._data):,} bytes")
        return Entry(name, self._path, kind, shape, offset)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(_format(kind))
        kind, count = self._number("I"), self._count()
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        dtype = np.dtype(f"<{_format(kind)}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > MOST_ITEMS:
            raise ValueError(f"it has a list of {count:,} items, and the limit is {MOST_ITEMS:,}")
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self._take(struct.calcsize(f"<{letter}")))[0]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            raise ValueError(f"its header runs past its end, or past the limit of {MOST_HEADER_BYTES >> 20} MiB")
        return self._data[start : self._at]


def _format(kind: int) -> str:
    if kind not in _NUMBER_FORMATS:
        raise ValueError(f"it has a value of the unknown type {kind}")
    return _NUMBER_FORMATS[kind]
