"""Rounding weights to the codes of our own encodings."""

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.graph_tools.weights.encodings import BLOCK, Encoding
from stillshape.graph_tools.weights.quantized import ROW_SCALE_UNIT, Quantized, to_float16

# By bits: the even codes onto which a block's largest weight is tried. Beyond the range it is clipped, which buys the
# rest finer steps.
_PEAK_CODES = {
    8: (128.0, 127.0, 126.0, 125.0),
    6: (32.0, 30.0, 30.6, 31.3, 32.5, 33.0),
    5: (16.0, 14.5, 15.0, 15.5, 16.4, 16.8),
    4: (8.0, 7.0, 7.35, 7.7, 8.3, 8.6, 9.0),
}
# By a table's bits: the value near which a block's largest weight lies, and a row's root mean square in its units.
_TABLE_PEAKS = {4: 31.0, 3: 33.0, 2: 38.0}
_TABLE_SIZES = {4: 242.0, 3: 272.0, 2: 328.0}


def quantize(matrix: Floats, encoding: Encoding, costs: Floats | None = None) -> Quantized:
    """Each step is the one with the least squared error of a few. A zero stays exactly zero, but in table2.

    `costs` are positive, and weigh each column's squared errors. For two_of_four the matrix must be pruned already.
    """
    blocks, kernels = in_blocks(matrix), kernel_library.functions()
    costs = None if costs is None else np.pad(costs.astype(np.float32), (0, -len(costs) % BLOCK), "edge")
    codes = np.empty(blocks.shape, np.int8)
    search = blocks, *blocks.shape[:2], *search_arguments(encoding)
    if encoding.values:
        row_scales, indices = scales_for_tables(matrix, encoding), np.empty(blocks.shape[:2], np.uint8)
        costs = np.ones(blocks[0].size, np.float32) if costs is None else costs
        kernels.stillshape_round_to_table(*search, costs, row_scales.astype(np.float32), indices, codes)
        return Quantized(encoding, codes, indices, row_scales=row_scales)
    best = np.empty((len(blocks), encoding.steps_in(blocks.shape[1])), np.float32)
    kernels.stillshape_search_scales(*search, address(costs), encoding.step_inputs, best)
    if encoding.row_scales:
        row_scales = scales_for_rows(np.abs(best).max(1))
        multiples = np.rint(best / (ROW_SCALE_UNIT * row_scales[:, None].astype(np.float32)))
        # 0 would erase a block that is small beside the rest of its row.
        quantized = Quantized(encoding, codes, np.where(multiples, multiples, 1).astype(np.int8), row_scales=row_scales)
    else:
        scales = to_float16(best)
        quantized = Quantized(encoding, codes, scales, np.zeros_like(scales) if encoding.has_minima else None)
    steps = np.ascontiguousarray(quantized.steps.repeat(encoding.step_inputs // BLOCK, 1)[:, : blocks.shape[1]])
    kernels.stillshape_round_weights(blocks, steps.size, encoding.bits, steps, codes)
    return quantized


def peak_codes(encoding: Encoding) -> Array:
    return np.array([_TABLE_PEAKS[encoding.bits]] if encoding.values else _PEAK_CODES[encoding.bits])


def search_arguments(encoding: Encoding) -> tuple[bytes, Array, int]:
    """What the kernels' functions are told of how to choose a step."""
    return encoding.name.encode(), (peaks := peak_codes(encoding)), len(peaks)


def in_blocks(values: Floats, filler: float = 0) -> Floats:
    """[rows, inputs] -> contiguous [rows, blocks, 32]"""
    if missing := -values.shape[1] % BLOCK:
        values = np.pad(values, ((0, 0), (0, missing)), constant_values=filler)
    return np.ascontiguousarray(values, np.float32).reshape(len(values), -1, BLOCK)


def scales_for_rows(largest_steps: Floats) -> Array:
    """float16, rounded up so that 127 units reach each row's largest step."""
    return to_float16(largest_steps * np.float32(1.001 / 127 / ROW_SCALE_UNIT) + np.float32(2**-24))


def scales_for_tables(matrix: Floats, encoding: Encoding) -> Array:
    """float16. A row's usual blocks get the multipliers that lie close together, unless its peak is then out of reach.

    The sign puts the peak on the side that reaches furthest.
    """
    highest, lowest = matrix.max(1), matrix.min(1)
    with np.errstate(all="ignore"):  # to_float16 reports it
        usual = np.sqrt(np.einsum("nk,nk->n", matrix, matrix) / matrix.shape[1]) / _TABLE_SIZES[encoding.bits]
        sizes = np.maximum(usual, np.maximum(highest, -lowest) / (encoding.multipliers[-1] * encoding.values[0]))
        return to_float16(np.where(highest >= -lowest, sizes, -sizes) / ROW_SCALE_UNIT)


def address(values: Floats | None) -> int | None:
    """For a kernel's optional argument. The caller keeps the array, which is contiguous."""
    return None if values is None else values.ctypes.data
