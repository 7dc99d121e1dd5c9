"""The bytes of a fused model's weights, in panels of 16 rows as the kernels read them. See docs/model-format.md."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.weights.hashed_file import HashedFile
from stillshape.graph_tools.weights.quantize import (
    BLOCK,
    CODE_BITS,
    PEAK_CODES,
    TOO_LARGE,
    Quantized,
    in_blocks,
    quantize,
    to_float16,
)
from stillshape.parallel import in_parallel

PANEL = 16
ALIGNMENT = 64
VECTOR = "vector"  # the encoding of a plain list of float32
SHIFTED = "shifted_int"  # with its bits, an encoding that has zero points
COMPACT = "compact_int"  # and one that has a byte for each block's scale
_SCALE_BYTES = 2 * PANEL
_ZERO_BYTES = {8: 0x80, 4: 0x88}  # by bits: the byte of zero codes, for the encodings that may be sparse
# By bits, for each line of a compact block: its fields from the lowest on, each a group, its first bit and a width.
_COMPACT_LINES = {
    4: [[(2 * line, 0, 4), (2 * line + 1, 0, 4)] for line in range(4)],
    5: [
        [(0, 0, 5), (5, 0, 3)],
        [(1, 0, 5), (7, 3, 1), (5, 3, 2)],
        [(2, 0, 5), (6, 0, 3)],
        [(3, 0, 5), (7, 4, 1), (6, 3, 2)],
        [(4, 0, 5), (7, 0, 3)],
    ],
    6: [[(4 * half + line, 0, 6), (4 * half + 3, 2 * line, 2)] for half in range(2) for line in range(3)],
}
_SPARSE_SLACK = 704  # as in kernels/kernels.h
_SPARSE_PAYS_BELOW = 0.75  # of the dense size; above that, spreading the bytes costs more than reading fewer saves


@dataclass(frozen=True)
class StoredWeights:
    encoding: str
    shape: list[int]
    block_size: int | None
    offset: int
    length: int


class PackedWeightsFile:
    def __init__(self, file: HashedFile) -> None:
        self._file = file
        self.tensors: dict[str, StoredWeights] = {}

    def add(self, name: str, encoding: str, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
        self._record(name, encoding, shape, self._write(pieces))

    def add_stack(self, name: str, shape: tuple[int, ...], matrices: Iterable[tuple[str, Iterable[Array]]]) -> None:
        """Matrices, each an encoding and its pieces, and then where each ends. It is sparse if any of them is."""
        encodings = set()

        def stacked() -> Iterator[Array]:
            start, ends = self._file.tell(), []
            for encoding, pieces in matrices:
                encodings.add(encoding)
                yield from pieces
                ends.append(self._file.tell() - start)
            yield np.array(ends, np.uint64)

        offset = self._write(stacked())
        self._record(name, max(encodings, key=lambda encoding: encoding.startswith("sparse_")), shape, offset)

    def add_vector(self, name: str, values: Floats | None) -> None:
        if values is not None:
            self.add(name, VECTOR, values.shape, [np.ascontiguousarray(values, np.float32)])

    def _write(self, pieces: Iterable[Array]) -> int:
        self._file.write(memoryview(bytes(-self._file.tell() % ALIGNMENT)))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.data)
        return offset

    def _record(self, name: str, encoding: str, shape: tuple[int, ...], offset: int) -> None:
        block_size = BLOCK if encoding.rpartition("_")[2] in CODE_BITS else None
        self.tensors[name] = StoredWeights(encoding, list(shape), block_size, offset, self._file.tell() - offset)


class PackedBand(NamedTuple):
    encoding: str  # a dense one
    panels: Array  # uint8 [panels, bytes of a panel]


def dense_bytes(rows: int, width: int, bits: int, *, compact: bool = False) -> int:
    blocks = -(-width // BLOCK)
    scales = blocks * PANEL + _SCALE_BYTES if compact else blocks * _SCALE_BYTES
    return -(-rows // PANEL) * (scales + blocks * PANEL * BLOCK * bits // 8)


def pack(matrix: Floats, encoding: str) -> Array:
    """[outputs, inputs] -> dense bytes. Bands of a multiple of 16 rows may be packed apart and joined."""
    if encoding in CODE_BITS:
        return pack_band(quantize(matrix, CODE_BITS[encoding]), CODE_BITS[encoding]).panels.ravel()
    values = to_float16(matrix) if encoding == "float16" else matrix.astype(np.float32, copy=False)
    return np.ascontiguousarray(_panels(values).transpose(0, 2, 1)).view(np.uint8).ravel()


def round_and_pack(matrix: Floats, column_scale: Floats | None, bits: int, *, compact: bool) -> tuple[PackedBand, int]:
    """The matrix over its columns' scales, and its count of zeros. First runs wait for int8, so it has one pass."""
    rows, width = matrix.shape
    scale = np.ones(width, np.float32) if column_scale is None else column_scale
    if bits != 8:
        return pack_band(quantize(matrix / scale, bits, compact=compact), bits), int(np.count_nonzero(matrix == 0))
    blocks, peaks = in_blocks(matrix), np.array(PEAK_CODES[bits])
    panels = np.empty((-(-rows // PANEL), dense_bytes(PANEL, width, bits)), np.uint8)
    search = blocks, *blocks.shape[:2], peaks, len(peaks)
    if (zeros := kernel_library.functions().stillshape_pack_int8(*search, in_blocks(scale[None], 1), panels)) < 0:
        raise StillshapeError(TOO_LARGE)
    return PackedBand("int8", panels), zeros - (blocks.size - matrix.size)


def pack_matrix(bands: Iterable[Quantized], bits: int, *, sparse: bool | None = None) -> tuple[str, list[Array]]:
    return join_bands([pack_band(band, bits) for band in bands], sparse=sparse)


def join_bands(bands: Sequence[PackedBand], *, sparse: bool | None = None) -> tuple[str, list[Array]]:
    """The encoding's name and the bytes, in pieces. By default the matrix is sparse where that is faster."""
    encoding = bands[0].encoding
    dense = encoding, [band.panels.ravel() for band in bands]
    if sparse is False or (bits := CODE_BITS.get(encoding)) not in _ZERO_BYTES:
        return dense
    blocks = [band.panels.reshape(len(band.panels), -1, dense_bytes(PANEL, BLOCK, bits)) for band in bands]
    if sparse is None:
        kept = sum(in_parallel(lambda band: np.count_nonzero(band[..., _SCALE_BYTES:] != _ZERO_BYTES[bits]), blocks))
        fixed = sum(band.shape[0] * band.shape[1] for band in blocks) * (_SCALE_BYTES + 8 * bits) + _SPARSE_SLACK
        if kept + fixed >= _SPARSE_PAYS_BELOW * sum(band.size for band in blocks):
            return dense
    pieces, sizes = zip(*in_parallel(lambda band: _drop_zeros(band, _ZERO_BYTES[bits]), blocks), strict=True)
    ends = np.concatenate([[0], *sizes]).cumsum()
    offsets = (ends + 8 * len(ends)).astype(np.uint64)
    return f"sparse_{encoding}", [offsets.view(np.uint8), *pieces, np.zeros(_SPARSE_SLACK, np.uint8)]


def pack_band(quantized: Quantized, bits: int) -> PackedBand:
    codes = np.ascontiguousarray(_panels(quantized.codes), np.int8).view(np.uint8) + np.uint8(1 << bits - 1)
    panels, _, blocks, _ = codes.shape
    # Four neighbouring codes move as one word: [panel, block, group of 4 inputs, row].
    groups = codes.view(np.uint32).reshape(panels, PANEL, blocks, BLOCK // 4).transpose(0, 2, 3, 1)

    def joined(*parts: Array) -> Array:
        as_bytes = [np.ascontiguousarray(part).reshape(panels, blocks, -1).view(np.uint8) for part in parts]
        return np.concatenate(as_bytes, axis=-1).reshape(panels, -1)

    parts = [_panels(quantized.scales).transpose(0, 2, 1)]
    if quantized.row_scales is not None:
        lines = (_compact_line(groups, fields) for fields in _COMPACT_LINES[bits])
        row_scales = np.ascontiguousarray(_panels(quantized.row_scales)).view(np.uint8)
        return PackedBand(f"{COMPACT}{bits}", np.hstack([joined(*parts, *lines), row_scales]))
    parts += [groups] if bits == 8 else [_bit_plane(groups, 0, 4)]
    if bits in (5, 6):
        parts.append(_bit_plane(groups, 4, bits - 4))
    if quantized.zero_points is None:
        return PackedBand(f"int{bits}", joined(*parts))
    return PackedBand(f"{SHIFTED}{bits}", joined(*parts, _panels(quantized.zero_points).transpose(0, 2, 1)))


def _compact_line(groups: Array, fields: list[tuple[int, int, int]]) -> Array:
    line, place = np.zeros_like(groups[:, :, 0]), 0
    for group, first, width in fields:
        line |= (groups[:, :, group] >> first & np.uint32(0x01010101 * ((1 << width) - 1))) << place
        place += width
    return line


def _bit_plane(groups: Array, lowest: int, width: int) -> Array:
    """`width` bits of each code, with as many neighbouring groups in a byte as fit."""
    fields, together = groups >> lowest & np.uint32(0x01010101 * ((1 << width) - 1)), 8 // width
    return np.asarray(np.bitwise_or.reduce([fields[:, :, i::together] << i * width for i in range(together)]))


def _drop_zeros(blocks: Array, zero: int) -> tuple[Array, Array]:
    """The sparse bytes of these panels, and each panel's size."""
    codes = blocks[..., _SCALE_BYTES:] ^ np.uint8(zero)
    masks = np.packbits(codes, axis=-1, bitorder="little")
    whole = np.concatenate([blocks[..., :_SCALE_BYTES], masks, codes], axis=-1)
    kept = whole != 0
    kept[..., : -codes.shape[-1]] = True
    return whole[kept], np.count_nonzero(kept, axis=(1, 2))


def _panels(rows: Array) -> Array:
    """[rows, ...] -> [panels, 16, ...], with rows of zeros to fill the last."""
    if missing := -len(rows) % PANEL:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, PANEL, *rows.shape[1:])
