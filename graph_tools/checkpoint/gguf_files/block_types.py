"""llama.cpp's types of quantized blocks, each as one of our encodings.

Each function takes uint8 [blocks, bytes], and gives a row for each block. The common types are unpacked here, since a
first open waits for them. The gguf package unpacks those whose codes index a grid.
"""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array
from stillshape.graph_tools.weights.encodings import BLOCK, ENCODINGS, EVEN, Encoding
from stillshape.graph_tools.weights.quantized import Quantized

_ONE = 0x3C00  # in float16


def _halves(data: Array) -> Array:
    return np.ascontiguousarray(data).view("<f2")


def _fields(data: Array, run: int, width: int, place: int = 0) -> Array:
    """Each `run` bytes hold the next `run` numbers in their lowest `width` bits, the next in the bits above, and so on.

    They are given from bit `place` on.
    """
    assert data.strides[1] == 1 and data.shape[1] % run == 0
    (rows, size), fields = data.shape, np.empty((len(data), data.shape[1] * 8 // width), np.uint8)
    unpack = kernel_library.functions().stillshape_unpack_fields
    unpack(data.ctypes.data, rows, data.strides[0], size, run, width, place, fields)
    return fields


def _blocks(
    encoding: Encoding, codes: Array, scales: Array, super_scales: Array | None = None, minima: Array | None = None
) -> Quantized:
    """The codes count from 0, and are overwritten."""
    signed = codes.view(np.int8).reshape(len(codes), -1, BLOCK)
    signed -= np.int8(1 << encoding.bits - 1)
    return Quantized(encoding, signed, scales, minima, None if super_scales is None else _halves(super_scales)[:, None])


def _q8_0(data: Array) -> Quantized:
    return Quantized(EVEN[8], np.ascontiguousarray(data[:, None, 2:]).view(np.int8), _halves(data[:, :2]))


def _q5_0(data: Array) -> Quantized:
    fifth_bits = np.unpackbits(data[:, 2:6].ravel(), bitorder="little").reshape(-1, BLOCK)
    return _blocks(EVEN[5], _fields(data[:, 6:], 16, 4) | fifth_bits * np.uint8(16), _halves(data[:, :2]))


def _nibbles_under_float16(encoding: Encoding, data: Array) -> Quantized:
    return _blocks(encoding, _fields(data[:, 2:], 16, 4), _halves(data[:, :2]))


def _q6_k(data: Array) -> Quantized:
    codes = _fields(data[:, :128], 64, 4) | _fields(data[:, 128:192], 32, 2, place=4)
    return _blocks(ENCODINGS["q6_k"], codes, data[:, 192:208].view(np.int8), data[:, 208:])


def _with_minima(name: str, data: Array, codes: Array) -> Quantized:
    """The first four scales and minima have a byte each. The others are a nibble, and the top bits of those bytes."""
    first, second, nibbles = np.ascontiguousarray(np.ascontiguousarray(data[:, 4:16]).view(np.uint32).T)
    scales, minima = (
        np.stack([own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030], axis=1).view(np.uint8)
        for own, low in ((first, nibbles), (second, nibbles >> 4))
    )
    return _blocks(ENCODINGS[name], codes, scales, data[:, :4], minima)


def _q5_k(data: Array) -> Quantized:
    return _with_minima("q5_k", data, _fields(data[:, 48:], 32, 4) | _fields(data[:, 16:48], 32, 1, place=4))


def _q4_k(data: Array) -> Quantized:
    return _with_minima("q4_k", data, _fields(data[:, 16:], 32, 4))


def _q3_k(data: Array) -> Quantized:
    codes = _fields(data[:, 32:96], 32, 2) | _fields(data[:, :32], 32, 1, place=2)
    scales = _fields(data[:, 96:104], 8, 4) | _fields(data[:, 104:108], 4, 2, place=4)
    return _blocks(ENCODINGS["q3_k"], codes, scales.view(np.int8) - np.int8(32), data[:, 108:])


def _q2_k(data: Array) -> Quantized:
    both = np.ascontiguousarray(data[:, :16])
    return _blocks(ENCODINGS["q2_k"], _fields(data[:, 16:80], 32, 2), both & 15, data[:, 80:], both >> 4)


def _iq4_xs(data: Array) -> Quantized:
    scales = _fields(data[:, 4:8], 1, 4) | _fields(data[:, 2:4], 1, 2, place=4)
    return _blocks(ENCODINGS["iq4_xs"], _fields(data[:, 8:], 16, 4), scales.view(np.int8) - np.int8(32), data[:, :2])


def _mxfp4(data: Array) -> Quantized:
    return _blocks(ENCODINGS["mxfp4"], _fields(data[:, 1:], 16, 4), data[:, :1])


def _nvfp4(data: Array) -> Quantized:
    """llama.cpp reads the scale that is no number as 0, and none has a sign."""
    scales = np.where(data[:, :4] == 0x7F, np.uint8(0), data[:, :4] & 0x7F)
    return _blocks(ENCODINGS["nvfp4"], _fields(data[:, 4:], 8, 4), scales)


def _by_values(kind: str, name: str, unit_data: Array, scales: Array, super_scales: Array) -> Quantized:
    """`unit_data` has a super-scale of 1, so the gguf package gives each weight as its value times its multiplier."""
    encoding = ENCODINGS[name]
    weights = gguf.dequantize(unit_data.reshape(1, -1), gguf.GGMLQuantizationType[kind]).reshape(*scales.shape, -1)
    multipliers = np.array(encoding.multipliers or [1], np.float32)[scales] * np.float32(encoding.super_scale)
    codes_by_value = np.zeros(256, np.uint8)
    codes_by_value[list(encoding.values)] = range(len(encoding.values))
    codes = codes_by_value[np.rint(weights / multipliers[..., None]).astype(np.int8)].reshape(len(scales), -1)
    return _blocks(encoding, codes, scales if encoding.multipliers else np.ones_like(scales), super_scales)


def _grid(kind: str, name: str, read_scales: Callable[[Array], Array], data: Array, at: int = 0) -> Quantized:
    """Its super-scale is at byte `at`."""
    unit_data = data.copy()
    unit_data[:, at : at + 2] = [*_ONE.to_bytes(2, "little")]
    return _by_values(kind, name, unit_data, read_scales(data), data[:, at : at + 2])


def _iq1_s_scales(data: Array) -> Array:
    """A block whose values are shifted down is the mirror of one whose values are shifted up."""
    sizes = data[:, 35::2] >> 4 & 7
    return np.where(data[:, 35::2] & 128, 7 - sizes, 8 + sizes)


def _iq1_m(data: Array) -> Quantized:
    """Each of its last four 16-bit words has four scales of 3 bits, and then a nibble of the super-scale."""
    words, quarters = np.ascontiguousarray(data[:, 48:]).view("<u2"), np.arange(4, dtype=np.uint16)
    scales = (words[..., None] >> 3 * quarters & 7).reshape(len(data), -1).astype(np.uint8)
    super_scales = np.bitwise_or.reduce(words >> 12 << 4 * quarters, axis=1, keepdims=True).view(np.uint8)
    unit_data = np.hstack([data[:, :48], (words & 0x0FFF | np.uint16(_ONE) >> 4 * quarters << 12).view(np.uint8)])
    return _by_values("IQ1_M", "iq1_m", unit_data, scales, super_scales)


def _no_scales(data: Array) -> Array:
    return np.zeros((len(data), 8), np.uint8)


BLOCK_TYPES: dict[str, Callable[[Array], Quantized]] = {
    "Q8_0": _q8_0,
    "Q5_0": _q5_0,
    "Q4_0": partial(_nibbles_under_float16, EVEN[4]),
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q4_K": _q4_k,
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
    "IQ4_NL": partial(_nibbles_under_float16, ENCODINGS["iq4_nl"]),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ3_S": partial(_grid, "IQ3_S", "iq3_s", lambda data: _fields(data[:, 106:], 1, 4)),
    "IQ3_XXS": partial(_grid, "IQ3_XXS", "iq3_xxs", lambda data: data[:, 69::4] >> 4),
    "IQ2_S": partial(_grid, "IQ2_S", "iq2", lambda data: _fields(data[:, 74:], 1, 4)),
    "IQ2_XS": partial(_grid, "IQ2_XS", "iq2", lambda data: _fields(data[:, 66:], 1, 4)),
    "IQ2_XXS": partial(_grid, "IQ2_XXS", "iq2", lambda data: (data[:, 9::8] >> 4).repeat(2, axis=1)),
    "IQ1_M": _iq1_m,
    "IQ1_S": partial(_grid, "IQ1_S", "iq1_s", _iq1_s_scales),
    "TQ2_0": partial(_grid, "TQ2_0", "ternary", _no_scales, at=64),
    "TQ1_0": partial(_grid, "TQ1_0", "ternary", _no_scales, at=52),
}


def read_blocks(data: Array, kind: str) -> Quantized:
    """uint8 [rows, blocks, bytes] -> those rows."""
    rows, blocks = len(data), BLOCK_TYPES[kind](data.reshape(-1, data.shape[-1]))
    arrays = (None if part is None else part.reshape(rows, -1, *part.shape[2:]) for part in blocks.arrays)
    quantized = Quantized._make([blocks.encoding, *arrays])
    return quantized._replace(row_scales=np.ones(rows, np.float32)) if blocks.encoding.row_scales else quantized
