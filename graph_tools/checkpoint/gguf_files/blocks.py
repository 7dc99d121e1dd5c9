"""The rows of a GGUF tensor: as codes if it is quantized, and otherwise as floats."""

import functools
import math
import re

import gguf
import numpy as np

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import Blocks, CodedTensor, Codes, Rows, as_floats
from stillshape.graph_tools.checkpoint.gguf_files.block_types import BLOCK_TYPES, read_blocks
from stillshape.graph_tools.checkpoint.gguf_files.header import Entry

FLOAT_TYPES = {"F32": 32, "F16": 16, "BF16": 16}  # and their bits
_WITH_FLOAT_MINIMA = {"Q4_1": 4, "Q5_1": 5}  # the same
_GROUP = 32
_FLATTEST = 1 << 12  # a block whose minimum is so many steps from zero counts as constant


def open_rows(entry: Entry, width: int, columns: slice = slice(None)) -> CodedTensor:
    """The tensor as [rows, width], or these columns of that. Only floats may have another width in the file."""
    name, first, end = entry.kind.name, *columns.indices(width)[:2]
    if name not in (*FLOAT_TYPES, *_WITH_FLOAT_MINIMA, *BLOCK_TYPES):
        raise StillshapeError(
            f"{entry.name} in {entry.path} has the type {name}, which is not supported. "
            "Choose another file, such as Q8_0 or Q4_K_M."
        )
    return CodedTensor(
        entry.path,
        name,
        (math.prod(entry.shape) // width, end - first),
        FLOAT_TYPES.get(name) or int(re.findall(r"\d", name)[0]),
        functools.partial(_read, entry, width, first, end),
        has_zero_points=name in _WITH_FLOAT_MINIMA,
        narrow=functools.partial(open_rows, entry, width),
    )


def take_columns(rows: Rows, columns: Array) -> Rows:
    """They stay codes if those that share a scale stay together, or if all are taken, in any order."""
    if isinstance(rows, Codes) and len(columns) % _GROUP == 0:
        groups = columns[::_GROUP] // _GROUP
        if np.array_equal(columns, (_GROUP * groups[:, None] + np.arange(_GROUP)).ravel()):
            return Codes(rows.codes[:, columns], rows.scales[:, groups], rows.zeros[:, groups], _GROUP)
    if isinstance(rows, Blocks) and rows.order is None:
        if taken := rows.quantized.columns(columns):
            return Blocks(taken)
        if len(columns) == rows.quantized.codes[0].size:
            return rows._replace(order=np.argsort(columns))
    return as_floats(rows)[:, columns]


def _read(entry: Entry, width: int, first: int, end: int, rows: Array) -> Rows:
    size, block_bytes = gguf.GGML_QUANT_SIZES[entry.kind]
    shape = math.prod(entry.shape) // width, width // size, block_bytes
    try:  # mapped only while it is read, so that memory follows what is read. numpy would resolve a Path
        blocks = np.asarray(np.memmap(str(entry.path), np.uint8, "r", entry.offset, shape))
    except (OSError, ValueError) as error:
        raise StillshapeError(f"{entry.path} is truncated or unreadable: {error}.") from None
    blocks = np.ascontiguousarray(blocks[rows, first // size : -(-end // size)])
    with np.errstate(all="ignore"):  # a damaged scale is reported by the caller
        decoded = _decode(blocks, entry.kind)
    if blocks.shape[1] * size == end - first:
        return decoded
    return take_columns(decoded, np.arange(first, end) - first // size * size)


def _decode(blocks: Array, kind: gguf.GGMLQuantizationType) -> Rows:
    """`blocks` is [rows, blocks, bytes], and may be overwritten."""
    if kind.name in BLOCK_TYPES:
        return Blocks(read_blocks(blocks, kind.name))
    if kind.name in _WITH_FLOAT_MINIMA:
        return _with_zero_points(blocks, kind)
    return np.asarray(gguf.dequantize(blocks.reshape(1, -1), kind), np.float32).reshape(len(blocks), -1)


def _with_zero_points(blocks: Array, kind: gguf.GGMLQuantizationType) -> Codes:
    """A block begins with its scale and its minimum. Once they are 1 and 0, the gguf package gives its codes."""
    count, half = len(blocks), 1 << _WITH_FLOAT_MINIMA[kind.name] - 1
    factors = blocks.view("<f2")[..., :2]
    scales, minima = np.moveaxis(factors.astype(np.float32), -1, 0)
    factors[:] = 1, 0
    codes = gguf.dequantize(blocks.reshape(1, -1), kind).astype(np.int8).reshape(count, -1, _GROUP) - np.int8(half)
    constant = np.abs(minima) >= _FLATTEST * np.abs(scales)
    codes[constant] = 1
    zeros = np.where(constant, 0, -minima / scales - half)
    return Codes(codes.reshape(count, -1), np.where(constant, minima, scales), zeros, _GROUP)
