"""The rows of a GGUF tensor: as codes where its type has one scale for each 32 evenly spaced ones, or else as floats.

The gguf package does all the unpacking. Codes are what it gives once a block's scales are set to 1 and its minima to 0.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes, as_floats
from stillshape.graph_tools.checkpoint.gguf_files.header import Entry

GROUP = 32
FLOAT_TYPES = {"F32": 32, "F16": 16, "BF16": 16}  # and their bits
_ONE, _ZERO = [0x00, 0x3C], [0, 0]  # in float16
_FLATTEST = 1 << 12  # a block whose minimum is so many steps from zero counts as constant


def _halves(blocks: Array, index: int) -> Floats:
    return np.ascontiguousarray(blocks[:, 2 * index : 2 * index + 2]).view("<f2").astype(np.float32)


def _scale_only(blocks: Array) -> tuple[Floats, None]:
    return _halves(blocks, 0), None


def _scale_and_minimum(blocks: Array) -> tuple[Floats, Floats]:
    return _halves(blocks, 0), _halves(blocks, 1)


def _scales_and_minima(blocks: Array) -> tuple[Floats, Floats]:
    scales, minima = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _halves(blocks, 0) * scales, -_halves(blocks, 1) * minima


def _exponent(blocks: Array) -> tuple[Floats, None]:
    return np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128), None


class _Layout(NamedTuple):
    """A weight is scale * code + minimum."""

    bits: int
    factors: Callable[[Array], tuple[Floats, Floats | None]]
    neutral_start: list[int]  # the first bytes of a block whose scales are 1 and whose minima are 0


_K_START = [*_ONE, *_ZERO, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1]
_LAYOUTS = {
    **{f"Q{bits}_0": _Layout(bits, _scale_only, _ONE) for bits in (4, 5, 8)},
    **{f"Q{bits}_1": _Layout(bits, _scale_and_minimum, _ONE + _ZERO) for bits in (4, 5)},
    **{f"Q{bits}_K": _Layout(bits, _scales_and_minima, _K_START) for bits in (4, 5)},
    "MXFP4": _Layout(5, _exponent, [128]),  # twice its values are integers, from -12 to 12
}


def open_rows(entry: Entry, width: int, columns: slice = slice(None)) -> CodedTensor:
    """The tensor as [rows, width], or these columns of that. Only floats may have another width in the file."""
    name, first, end = entry.kind.name, *columns.indices(width)[:2]
    layout = _LAYOUTS.get(name)
    digit = re.search(r"(?:Q|FP)(\d)", name)
    if name not in FLOAT_TYPES and not (digit and hasattr(gguf.quants, name)):
        raise StillshapeError(
            f"{entry.name} in {entry.path} has the type {name}, which is not supported. "
            "Choose another file, such as Q8_0 or Q4_K_M."
        )
    return CodedTensor(
        entry.path,
        name,
        (math.prod(entry.shape) // width, end - first),
        layout.bits if layout else int(digit[1]) if digit else FLOAT_TYPES[name],
        functools.partial(_read, entry, width, first, end),
        has_zero_points=layout is not None and layout.factors in (_scale_and_minimum, _scales_and_minima),
        narrow=functools.partial(open_rows, entry, width),
    )


def take_columns(rows: Codes | Floats, columns: Array) -> Codes | Floats:
    """They stay codes if whole groups are taken."""
    if isinstance(rows, Codes) and len(columns) % GROUP == 0:
        groups = columns[::GROUP] // GROUP
        if np.array_equal(columns, (GROUP * groups[:, None] + np.arange(GROUP)).ravel()):
            return Codes(rows.codes[:, columns], rows.scales[:, groups], rows.zeros[:, groups], GROUP)
    return as_floats(rows)[:, columns]


def _read(entry: Entry, width: int, first: int, end: int, rows: Array) -> Codes | Floats:
    size, block_bytes = gguf.GGML_QUANT_SIZES[entry.kind]
    shape = math.prod(entry.shape) // width, width // size, block_bytes
    try:  # mapped only while it is read, so that memory follows what is read
        blocks = np.asarray(np.memmap(entry.path, np.uint8, "r", entry.offset, shape))
    except (OSError, ValueError) as error:
        raise StillshapeError(f"{entry.path} is truncated or unreadable: {error}.") from None
    blocks = np.ascontiguousarray(blocks[rows, first // size : -(-end // size)])
    with np.errstate(all="ignore"):  # a damaged scale is reported by the caller
        decoded = _decode(blocks, entry.kind)
    if blocks.shape[1] * size == end - first:
        return decoded
    return take_columns(decoded, np.arange(first, end) - first // size * size)


def _decode(blocks: Array, kind: gguf.GGMLQuantizationType) -> Codes | Floats:
    """`blocks` is [rows, blocks, bytes], and is overwritten."""
    count, layout = len(blocks), _LAYOUTS.get(kind.name)
    if layout is None:
        return np.asarray(gguf.dequantize(blocks.reshape(1, -1), kind), np.float32).reshape(count, -1)
    flat = blocks.reshape(-1, blocks.shape[-1])
    scales, minima = layout.factors(flat)
    flat[:, : len(layout.neutral_start)] = layout.neutral_start
    codes = gguf.dequantize(flat.reshape(1, -1), kind).astype(np.int8).reshape(count, -1, GROUP)
    scales = scales.reshape(count, -1)
    if minima is None:
        return Codes(codes.reshape(count, -1), scales, np.zeros_like(scales), GROUP)
    minima, half = minima.reshape(count, -1), 1 << layout.bits - 1
    constant = np.abs(minima) >= _FLATTEST * np.abs(scales)
    codes -= np.int8(half)
    codes[constant] = 1
    zeros = np.where(constant, 0, -minima / scales - half)
    return Codes(codes.reshape(count, -1), np.where(constant, minima, scales), zeros, GROUP)
