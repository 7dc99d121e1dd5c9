"""A fused model's weights file: its tensors one after another, and what the manifest records of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.weights.encodings import BLOCK, ENCODINGS
from stillshape.graph_tools.weights.hashed_file import HashedFile

ALIGNMENT = 64
VECTOR = "vector"  # the encoding of a plain list of float32
MIXED = "mixed"  # and of a matrix whose parts have their own
MOST_PARTS = 4  # as in kernels/operators/linear.c


@dataclass(frozen=True)
class StoredWeights:
    encoding: str
    shape: list[int]
    block_size: int | None
    offset: int
    length: int
    parts: list[tuple[str, int]] | None = None  # of a mixed one: each part's encoding, and its count of rows

    @property
    def encodings(self) -> list[str]:
        return [encoding for encoding, _ in self.parts] if self.parts else [self.encoding]


class PackedPart(NamedTuple):
    """Rows of a matrix that have one encoding."""

    encoding: str
    rows: int
    pieces: Iterable[Array]


class WeightsFile:
    def __init__(self, file: HashedFile) -> None:
        self._file = file
        self.tensors: dict[str, StoredWeights] = {}

    def add_matrix(self, name: str, width: int, parts: list[PackedPart]) -> None:
        offset = self._write(piece for part in parts for piece in part.pieces)
        shape = sum(part.rows for part in parts), width
        if len(parts) == 1:
            return self._record(name, parts[0].encoding, shape, offset)
        self._record(name, MIXED, shape, offset, [(part.encoding, part.rows) for part in parts])

    def add_stack(self, name: str, shape: tuple[int, ...], matrices: Iterable[PackedPart]) -> None:
        """The matrices, and then where each ends. They share an encoding, but some may have it with a bitmask."""
        encodings = set()

        def stacked() -> Iterator[Array]:
            start, ends = self._file.tell(), []
            for matrix in matrices:
                encodings.add(matrix.encoding)
                yield from matrix.pieces
                ends.append(self._file.tell() - start)
            yield np.array(ends, np.uint64)

        offset = self._write(stacked())
        (encoding,) = encodings - set(ENCODINGS) or encodings
        self._record(name, encoding, shape, offset)

    def add_vector(self, name: str, values: Floats | None) -> None:
        if values is not None:
            self._record(name, VECTOR, values.shape, self._write([np.ascontiguousarray(values, np.float32)]))

    def _write(self, pieces: Iterable[Array]) -> int:
        self._file.write(memoryview(bytes(-self._file.tell() % ALIGNMENT)))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.data)
        return offset

    def _record(
        self, name: str, encoding: str, shape: tuple[int, ...], offset: int, parts: list[tuple[str, int]] | None = None
    ) -> None:
        has_blocks = encoding != VECTOR and (encoding not in ENCODINGS or ENCODINGS[encoding].is_quantized)
        length = self._file.tell() - offset
        self.tensors[name] = StoredWeights(encoding, list(shape), BLOCK if has_blocks else None, offset, length, parts)
