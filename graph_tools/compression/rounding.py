"""Calibrated rounding: the GPTQ method (Frantar and others, 2022), with searched block scales and column scales."""

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.compression.curvature import Curvature
from stillshape.graph_tools.weights.quantize import BLOCK, Quantized, to_float16

# Multiples of the lowest code onto which a block's largest weight is tried.
_PEAK_SHARES = (0.82, 0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.07, 1.12)
_WIDEST_COLUMN_SCALE = 8.0


def balance_columns(columns: Floats, curvature: Curvature, bits: int) -> Floats:
    """A scale for each input that gives finer steps where errors cost more. In sweep order, as `columns` is."""
    energy = np.einsum("kn,kn->k", columns, columns) / np.maximum(np.count_nonzero(columns, axis=1), 1)
    # At 8 bits, rounding the inputs costs as much as rounding the weights, and nothing makes up for it.
    costs = curvature.costs if bits < 8 else curvature.hessian.diagonal()
    scale = ((energy + 1e-3 * energy.mean() + 1e-30) / costs) ** 0.25
    return np.asarray(np.clip(scale / np.median(scale), 1 / _WIDEST_COLUMN_SCALE, _WIDEST_COLUMN_SCALE), np.float32)


def round_columns(columns: Floats, zeros: Array, column_scale: Floats, curvature: Curvature, bits: int) -> Quantized:
    """The arguments are in sweep order, and the result is a plain [outputs, inputs] matrix over `column_scale`."""
    half, outputs = 1 << bits - 1, columns.shape[1]
    stored = _blocks((columns / column_scale[:, None])[curvature.restore])
    costs = _blocks((curvature.costs * column_scale**2)[curvature.restore, None])
    scales = to_float16(np.stack([_search_scales(*block, half) for block in zip(stored, costs, strict=True)]))
    steps = scales.astype(np.float32)
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    codes = np.zeros((len(stored) * BLOCK, outputs), np.int8)
    places, has_zeros = curvature.order.tolist(), np.asarray(zeros.any(1)).tolist()

    def settle(k: int, current: Floats) -> Floats:
        block = places[k] // BLOCK
        code = np.rint(current[0] * inverses[block] / column_scale[k]).clip(-half, half - 1)
        if has_zeros[k]:
            code *= ~zeros[k]
        codes[places[k]] = code
        return np.asarray(code * steps[block] * column_scale[k])

    for _ in curvature.sweep(columns.copy(), settle):
        pass
    return Quantized(np.ascontiguousarray(codes.T).reshape(outputs, -1, BLOCK), np.ascontiguousarray(scales.T))


def _blocks(columns: Floats) -> Floats:
    """[inputs, n] -> [blocks, 32, n]"""
    return np.pad(columns, ((0, -len(columns) % BLOCK), (0, 0))).reshape(-1, BLOCK, columns.shape[1])


def _search_scales(block: Floats, costs: Floats, half: int) -> Floats:
    """[32, outputs] -> [outputs]: of a few scales, the one whose rounding errors cost least."""
    highest, lowest = block.max(0), block.min(0)
    unit = -np.where(highest > -lowest, highest, lowest)  # the peak goes to the negative side, which has one more code
    relative = block / np.where(unit == 0, 1, unit)
    # With more codes, clipping the peak by the same share costs more and buys less.
    peaks = np.array([half + (share - 1) * 8 * (half / 8) ** 0.5 for share in _PEAK_SHARES], np.float32)
    losses = []
    for peak in peaks:
        error = relative * peak
        error -= np.rint(error).clip(-half, half - 1)
        losses.append(costs[:, 0] @ np.square(error, out=error) / peak**2)
    return np.asarray(unit / peaks[np.argmin(losses, axis=0)])
