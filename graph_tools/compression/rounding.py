"""Rounding a matrix with what is known of its inputs.

It is taken a band of rows at a time, as [outputs, inputs], and its codes are over `column_scale`.
"""

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.graph_tools.compression.factors import Factor
from stillshape.graph_tools.compression.hessian import SWEEP_COLUMNS
from stillshape.graph_tools.weights.encodings import BLOCK, Encoding
from stillshape.graph_tools.weights.quantize import (
    address,
    peak_codes,
    scales_for_rows,
    scales_for_tables,
    search_arguments,
)
from stillshape.graph_tools.weights.quantized import Quantized, to_float16

_WIDEST_COLUMN_SCALE = 8.0
_ROW_HEADROOM = 1.25  # a sweep may move a weight past its row's largest


class SweepingRounder:
    """Later columns make up for each error: the GPTQ method (Frantar and others, 2022).

    With H = R R^T, column k is rounded from its weight plus the sum over j < k of error[j] * R[j, k] / R[k, k].
    """

    def __init__(self, factor: Factor, weight_squares: Array, bits: int) -> None:
        """The factor is in `sweep_order`. `bits` are the fewest that any of the rows get."""
        self._factor, self._order, self._restore = factor, factor.order, np.argsort(factor.order)
        # At 8 bits, rounding the inputs costs as much as rounding the weights, and nothing makes up for it.
        costs = factor.pivots[self._restore] ** 2 if bits < 8 else factor.energy
        self.column_scale = _balance(weight_squares, costs, bits)
        self._scale = self.column_scale[self._order, None]
        self._pivots = factor.pivots[:, None] * self._scale
        self._costs = np.pad(_relative(self._pivots[:, 0] ** 2), (0, SWEEP_COLUMNS), "edge")

    def round(self, rows: Floats, encoding: Encoding) -> Quantized:
        (outputs, width), together = rows.shape, encoding.step_inputs
        weights = np.zeros((width + -width % together, outputs), np.float32)  # transposed, and in sweep order
        np.divide(rows.T[self._order], self._scale, out=weights[:width])
        row_scales = None
        if encoding.values:
            row_scales = scales_for_tables(weights[:width].T, encoding)
        elif encoding.row_scales:
            row_scales = scales_for_rows(
                np.abs(weights).max(0) * np.float32(_ROW_HEADROOM / peak_codes(encoding).min())
            )
        codes, scales = self._sweep(weights, encoding, None if row_scales is None else row_scales.astype(np.float32))
        codes[:width] = codes[self._restore]
        scales = np.ascontiguousarray(scales[self._restore[::together] // together].T)
        blocks = np.ascontiguousarray(codes[: width + -width % BLOCK].T).reshape(outputs, -1, BLOCK)
        scales = to_float16(scales) if row_scales is None else scales.astype(np.uint8 if encoding.values else np.int8)
        return Quantized(encoding, blocks, scales, row_scales=row_scales)

    def _sweep(self, weights: Floats, encoding: Encoding, row_scales: Floats | None) -> tuple[Array, Floats]:
        errors, codes, together = np.zeros_like(weights), np.empty(weights.shape, np.int8), encoding.step_inputs
        scales, memory = np.empty_like(weights[::together], order="C"), None
        for start in range(0, len(weights), SWEEP_COLUMNS):
            span = slice(start, start + SWEEP_COLUMNS)
            real = slice(start, min(span.stop, len(self._order)))  # without the columns that fill a step
            if memory is not None:
                np.divide(self._factor.passed_on(memory, real), self._pivots[real], out=errors[real])
            moves = np.zeros((len(weights[span]),) * 2, np.float32)
            count = real.stop - start
            moves[:count, :count] = self._factor.within(real) * self._scale[real] / self._pivots[real].T
            search = *weights[span].shape, *search_arguments(encoding), self._costs[span], together
            results = errors[span], codes[span], scales[start // together :]
            kernel_library.functions().stillshape_sweep_columns(
                weights[span], *search, moves, address(row_scales), *results
            )
            errors[real] *= self._scale[real]
            memory = self._factor.remember(memory, errors, real)
        return codes, scales


def sweep_order(energy: Floats, run: int) -> Array:
    """The largest inputs go first, while most columns can still move.

    Blocks stay whole. So does each `run` of inputs that shares a step, and a short one stays last.
    """
    totals = np.add.reduceat(energy, np.arange(0, len(energy), run))
    totals[len(energy) // run :] = -1
    ranks = np.argsort(np.argsort(-totals, kind="stable"))
    return np.lexsort((-energy, np.arange(len(energy)) // BLOCK, ranks.repeat(run)[: len(energy)]))


def _balance(weight_squares: Array, costs: Floats, bits: int) -> Floats:
    """A scale for each input that evens the columns out, and gives finer steps where errors cost more."""
    # With few codes, a column that is scaled far up sets the step for its whole block, so the costs count for less.
    scale = (weight_squares + 1e-3 * weight_squares.mean() + 1e-30) ** 0.25 / costs ** (
        0.1 if bits <= 4 else 0.15 if bits < 8 else 0.25
    )
    return np.asarray(np.clip(scale / np.median(scale), 1 / _WIDEST_COLUMN_SCALE, _WIDEST_COLUMN_SCALE), np.float32)


def _relative(costs: Floats) -> Floats:
    return np.asarray(np.clip(costs / np.median(costs), 1e-6, 1e6), np.float32)
