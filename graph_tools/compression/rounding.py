"""Rounding a matrix with what is known of its inputs: only their sizes, or their products with one another.

Both ways take the matrix a band of rows at a time, as [outputs, inputs], and give codes that are over `column_scale`.
"""

from typing import NamedTuple, Protocol

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Array, Floats
from stillshape.graph_tools.compression.hessian import DAMPING, SWEEP_COLUMNS, factor_upper, ridge_for
from stillshape.graph_tools.weights.quantize import (
    BLOCK,
    PEAK_CODES,
    Quantized,
    address,
    quantize,
    scales_for_rows,
    to_float16,
)

_WIDEST_COLUMN_SCALE = 8.0
_ROW_HEADROOM = 1.25  # a sweep may move a weight past its row's largest


class Coding(NamedTuple):
    bits: int
    compact: bool = False


class Rounder(Protocol):
    column_scale: Floats

    def round(self, rows: Floats) -> Quantized: ...


class NearestRounder:
    """Each weight takes its nearest code. Columns with large inputs get finer steps, and sway their block's scale."""

    def __init__(self, input_squares: Floats, tokens: int, weight_squares: Array, coding: Coding) -> None:
        # An input that a short text left quiet may be loud in another.
        costs = input_squares + (0.3 + 16 / tokens) * (np.median(input_squares) or input_squares.max() or 1)
        self.column_scale = _balance(weight_squares, costs, coding.bits)
        self._costs, self._coding = _relative(costs * self.column_scale**2), coding

    def round(self, rows: Floats) -> Quantized:
        return quantize(rows / self.column_scale, self._coding.bits, compact=self._coding.compact, costs=self._costs)


class SweepingRounder:
    """Later columns make up for each error: the GPTQ method (Frantar and others, 2022).

    With H = R R^T, column k is rounded from its weight plus the sum over j < k of error[j] * R[j, k] / R[k, k].
    """

    def __init__(
        self, products: Floats, tokens: int, weight_squares: Array, coding: Coding, damping: float = DAMPING
    ) -> None:
        energy, width = products.diagonal(), len(products)
        self._order = _block_order(energy)
        self._restore, self._coding = np.argsort(self._order), coding
        ridge = ridge_for(energy, max(damping, 2.5 * width / tokens))
        moves = factor_upper(products, ridge, self._order)
        pivots = moves.diagonal().copy()
        # At 8 bits, rounding the inputs costs as much as rounding the weights, and nothing makes up for it.
        costs = pivots[self._restore] ** 2 if coding.bits < 8 else energy + ridge
        self.column_scale = _balance(weight_squares, costs, coding.bits)
        self._scale = self.column_scale[self._order, None]
        moves *= self._scale
        moves /= moves.diagonal().copy()
        self._moves = np.pad(moves, (0, -width % BLOCK)) if width % BLOCK else moves
        self._costs = np.pad(_relative((pivots * self._scale[:, 0]) ** 2), (0, -width % BLOCK), "edge")

    def round(self, rows: Floats) -> Quantized:
        (outputs, width), bits = rows.shape, self._coding.bits
        weights = np.zeros((len(self._moves), outputs), np.float32)  # transposed, and in sweep order
        np.divide(rows.T[self._order], self._scale, out=weights[:width])
        row_scales = None
        if self._coding.compact:
            row_scales = scales_for_rows(np.abs(weights).max(0) * np.float32(_ROW_HEADROOM / min(PEAK_CODES[bits])))
        codes, scales = self._sweep(weights, None if row_scales is None else row_scales.astype(np.float32))
        codes[:width] = codes[self._restore]
        scales = np.ascontiguousarray(scales[self._restore[::BLOCK] // BLOCK].T)
        blocks = np.ascontiguousarray(codes.T).reshape(outputs, -1, BLOCK)
        return Quantized(blocks, to_float16(scales) if row_scales is None else scales.astype(np.int8), None, row_scales)

    def _sweep(self, weights: Floats, row_scales: Floats | None) -> tuple[Array, Floats]:
        errors, codes = np.empty_like(weights), np.empty(weights.shape, np.int8)
        scales, bits = np.empty_like(weights[::BLOCK], order="C"), self._coding.bits
        peaks = np.array(PEAK_CODES[bits])
        for start in range(0, len(weights), SWEEP_COLUMNS):
            span = slice(start, start + SWEEP_COLUMNS)
            errors[span] = self._moves[:start, span].T @ errors[:start]
            search = *weights[span].shape, bits, peaks, len(peaks), self._costs[span]
            given = np.ascontiguousarray(self._moves[span, span]), address(row_scales)
            results = errors[span], codes[span], scales[start // BLOCK :]
            kernel_library.functions().stillshape_sweep_columns(weights[span], *search, *given, *results)
        return codes, scales


def _block_order(energy: Floats) -> Array:
    """The largest inputs go first, while most columns can still move. Blocks stay whole, and a short one stays last."""
    totals = np.add.reduceat(energy, np.arange(0, len(energy), BLOCK))
    totals[len(energy) // BLOCK :] = -1
    ranks = np.argsort(np.argsort(-totals, kind="stable"))
    return np.lexsort((-energy, ranks.repeat(BLOCK)[: len(energy)]))


def _balance(weight_squares: Array, costs: Floats, bits: int) -> Floats:
    """A scale for each input that evens the columns out, and gives finer steps where errors cost more."""
    # With few codes, a column that is scaled far up sets the step for its whole block, so the costs count for less.
    scale = (weight_squares + 1e-3 * weight_squares.mean() + 1e-30) ** 0.25 / costs ** (0.15 if bits < 6 else 0.25)
    return np.asarray(np.clip(scale / np.median(scale), 1 / _WIDEST_COLUMN_SCALE, _WIDEST_COLUMN_SCALE), np.float32)


def _relative(costs: Floats) -> Floats:
    return np.asarray(np.clip(costs / np.median(costs), 1e-6, 1e6), np.float32)
