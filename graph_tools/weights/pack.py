"""A matrix's bytes, in panels of 16 rows as the kernels read them. See docs/model-format.md."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, assert_never

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.weights.encodings import BLOCK, EVEN, LINE, PANEL, SUPERBLOCK, Encoding, Scales
from stillshape.graph_tools.weights.quantize import in_blocks, peak_codes, quantize
from stillshape.graph_tools.weights.quantized import TOO_LARGE, Quantized, to_float16
from stillshape.graph_tools.weights.weights_file import PackedPart
from stillshape.parallel import in_parallel

_SCALE_BYTES = 2 * PANEL
_ZERO_BYTES = {8: 0x80, 4: 0x88}  # by bits: the byte of zero codes, for the encodings that may have a bitmask
_SPARSE_SLACK = 704  # as in kernels/encodings.h
_SPARSE_PAYS_BELOW = 0.75  # of the dense size; above that, spreading the bytes costs more than reading fewer saves
# By which of four neighbours are not zero, a bit each: the places of the two that are kept.
_KEPT_PLACES = np.array([sorted(sorted(range(4), key=lambda i: -(mask >> i & 1))[:2]) for mask in range(16)], np.uint8)


class PackedBand(NamedTuple):
    """Bands of a multiple of 16 rows may be packed apart and joined."""

    encoding: Encoding
    rows: int
    panels: Array  # uint8 [panels, bytes of a panel]


def pack(matrix: Floats, encoding: Encoding) -> Array:
    """[outputs, inputs] -> dense bytes."""
    if encoding.is_quantized:
        return pack_band(quantize(matrix, encoding)).panels.ravel()
    values = to_float16(matrix) if encoding.bits == 16 else matrix.astype(np.float32, copy=False)
    return np.ascontiguousarray(_panels(values).transpose(0, 2, 1)).view(np.uint8).ravel()


def round_and_pack(matrix: Floats, column_scale: Floats | None, encoding: Encoding) -> tuple[PackedBand, int]:
    """The matrix over its columns' scales, and its count of zeros. First runs wait for int8, so it has one pass."""
    rows, width = matrix.shape
    scale = np.ones(width, np.float32) if column_scale is None else column_scale
    if encoding != EVEN[8]:
        return pack_band(quantize(matrix / scale, encoding)), int(np.count_nonzero(matrix == 0))
    blocks, peaks = in_blocks(matrix), peak_codes(encoding)
    panels = np.empty((-(-rows // PANEL), encoding.matrix_bytes(PANEL, width)), np.uint8)
    search = blocks, *blocks.shape[:2], peaks, len(peaks)
    if (zeros := kernel_library.functions().stillshape_pack_int8(*search, in_blocks(scale[None], 1), panels)) < 0:
        raise StillshapeError(TOO_LARGE)
    return PackedBand(encoding, rows, panels), zeros - (blocks.size - matrix.size)


def pack_matrix(bands: Iterable[Quantized], *, sparse: bool | None = None) -> PackedPart:
    return join_bands([pack_band(band) for band in bands], sparse=sparse)


def join_bands(bands: Sequence[PackedBand], *, sparse: bool | None = None) -> PackedPart:
    """By default the matrix has a bitmask where that is faster."""
    encoding, rows = bands[0].encoding, sum(band.rows for band in bands)
    dense = PackedPart(encoding.name, rows, [band.panels.ravel() for band in bands])
    if sparse is False or encoding.sparse_name is None:
        return dense
    zero = _ZERO_BYTES[encoding.bits]
    blocks = [band.panels.reshape(len(band.panels), -1, encoding.matrix_bytes(PANEL, BLOCK)) for band in bands]
    if sparse is None:
        kept = sum(in_parallel(lambda band: np.count_nonzero(band[..., _SCALE_BYTES:] != zero), blocks))
        fixed = sum(band.shape[0] * band.shape[1] for band in blocks) * (_SCALE_BYTES + 8 * encoding.bits)
        if kept + fixed + _SPARSE_SLACK >= _SPARSE_PAYS_BELOW * sum(band.size for band in blocks):
            return dense
    pieces, sizes = zip(*in_parallel(lambda band: _drop_zeros(band, zero), blocks), strict=True)
    ends = np.concatenate([[0], *sizes]).cumsum()
    offsets = (ends + 8 * len(ends)).astype(np.uint64)
    return PackedPart(encoding.sparse_name, rows, [offsets.view(np.uint8), *pieces, np.zeros(_SPARSE_SLACK, np.uint8)])


def pack_band(quantized: Quantized) -> PackedBand:
    encoding, lines = quantized.encoding, _pack_lines(quantized)
    panels, blocks, _ = lines.shape
    together = SUPERBLOCK if encoding.has_headers else 1
    whole = blocks // together * together
    parts = []
    for first, end, count in (0, whole, whole // together), (whole, blocks, 1):  # a short superblock may come last
        if first < end:
            before, after = _pack_scales(quantized, first, end, count)
            stretches = [*before, lines[:, first:end].reshape(panels, count, -1), *after]
            parts.append(np.concatenate(stretches, axis=-1).reshape(panels, -1))
    if quantized.row_scales is not None:
        parts.append(np.ascontiguousarray(_panels(quantized.row_scales)).view(np.uint8))
    return PackedBand(encoding, len(quantized.codes), parts[0] if len(parts) == 1 else np.hstack(parts))


def _pack_lines(quantized: Quantized) -> Array:
    """uint8 [panels, blocks, the bytes of a block's lines]"""
    encoding, codes, offset = quantized.encoding, quantized.codes, 1 << quantized.encoding.bits - 1
    if encoding.keeps_two_of_four:
        fours = codes.reshape(*codes.shape[:2], -1, 4)
        places = _KEPT_PLACES[np.packbits(fours != 0, axis=-1, bitorder="little")[..., 0]]
        codes = np.take_along_axis(fours, places, -1) + (places << 4).view(np.int8)
    rows, blocks = codes.shape[:2]
    fields, lines = [], np.empty((-(-rows // PANEL), blocks, len(encoding.lines) * LINE), np.uint8)
    for line, each in enumerate(encoding.lines):
        places = np.cumsum([0, *(width for _, _, width in each)])
        fields += [(*field, line, place) for field, place in zip(each, places, strict=False)]
    table, codes = np.array(fields, np.uint8), np.ascontiguousarray(codes, np.int8)
    kernel_library.functions().stillshape_pack_lines(
        codes, rows, blocks, codes[0, 0].size, offset, table, len(table), lines
    )
    return lines


def _pack_scales(quantized: Quantized, first: int, end: int, count: int) -> tuple[list[Array], list[Array]]:
    """For `count` equal stretches of these blocks: what precedes each one's lines, and what follows.

    Each is uint8 [panels, count, bytes].
    """
    encoding, steps = quantized.encoding, slice(quantized.encoding.steps_in(first), quantized.encoding.steps_in(end))

    def across(part: Array) -> Array:
        """[rows, ...] -> [panels, count, a stretch's numbers, 16]"""
        return np.ascontiguousarray(_panels(part.reshape(len(part), count, -1)).transpose(0, 2, 3, 1))

    stored = (part for part in (quantized.scales, quantized.minima) if part is not None)
    parts = [_pack_sub_scales(across(part[:, steps]), encoding) for part in stored]
    if quantized.super_scales is not None:
        parts.insert(0, across(quantized.super_scales[:, first // SUPERBLOCK :][:, :count]))
    parts = [part.reshape(*part.shape[:2], -1).view(np.uint8) for part in parts if part.size]
    return (parts, []) if encoding.has_headers else (parts[:1], parts[1:])


def _pack_sub_scales(scales: Array, encoding: Encoding) -> Array:
    """[panels, stretches, steps, 16] -> an array with the same first two axes."""

    def runs(pieces: int) -> Array:
        """Narrow ones lie in runs of 8 steps, whose pieces share bytes. The pieces are the first axis."""
        missing = encoding.steps_in(SUPERBLOCK) - scales.shape[2]
        whole = np.pad(scales, ((0, 0), (0, 0), (0, missing), (0, 0))) if missing else scales
        return np.moveaxis(whole.view(np.uint8).reshape(*scales.shape[:2], -1, pieces, 8 * PANEL // pieces), 3, 0)

    match encoding.scales:
        case Scales.NONE:
            return scales[:, :, :0]
        case Scales.NIBBLES:
            low, high = runs(2)
            return np.asarray(low | high * np.uint8(16))
        case Scales.SIX_BITS | Scales.SIGNED_SIX_BITS:
            *lows, last = runs(4) + np.uint8(32 if encoding.scales == Scales.SIGNED_SIX_BITS else 0)
            return np.stack([low | (last >> 2 * i) * np.uint8(64) for i, low in enumerate(lows)], axis=3)
        case Scales.SIGNED_BYTES | Scales.FLOAT16 | Scales.EXPONENTS | Scales.FLOAT8:
            return scales
        case _:
            assert_never(encoding.scales)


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
