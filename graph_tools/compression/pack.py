"""Laying a matrix out in panels of 16 rows, as the kernels read it. See docs/model-format.md."""

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.compression.quantize import BLOCK, CODE_BITS, Quantized, quantize, to_float16

PANEL = 16


def pack(matrix: Floats, encoding: str) -> Array:
    """[outputs, inputs] -> bytes. Bands of a multiple of 16 rows may be packed apart and joined."""
    if encoding in CODE_BITS:
        return pack_quantized(quantize(matrix, CODE_BITS[encoding]), CODE_BITS[encoding])
    values = to_float16(matrix) if encoding == "float16" else matrix.astype(np.float32, copy=False)
    return np.ascontiguousarray(_panels(values).transpose(0, 2, 1)).view(np.uint8).ravel()


def pack_quantized(quantized: Quantized, bits: int) -> Array:
    codes = np.ascontiguousarray(_panels(quantized.codes)).view(np.uint8) + np.uint8(1 << bits - 1)
    panels, _, blocks, _ = codes.shape
    # Four neighbouring codes move as one word: [panel, block, group of 4 inputs, row].
    groups = codes.view(np.uint32).reshape(panels, PANEL, blocks, BLOCK // 4).transpose(0, 2, 3, 1)
    if bits == 4:
        groups = groups[:, :, 0::2] | groups[:, :, 1::2] << 4
    parts = _panels(quantized.scales).transpose(0, 2, 1), groups
    as_bytes = [np.ascontiguousarray(part).reshape(panels, blocks, -1).view(np.uint8) for part in parts]
    return np.concatenate(as_bytes, axis=-1).ravel()


def _panels(rows: Array) -> Array:
    """[rows, ...] -> [panels, 16, ...], with rows of zeros to fill the last."""
    if missing := -len(rows) % PANEL:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return rows.reshape(-1, PANEL, *rows.shape[1:])
