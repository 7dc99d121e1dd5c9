"""One-shot pruning with second-order error compensation: the SparseGPT method (Frantar and Alistarh, 2023)."""

import math
from dataclasses import dataclass

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.compression.hessian import SWEEP_COLUMNS, Hessian

_REFINING_STEPS = 8


@dataclass(frozen=True)
class Sparsity:
    share: float  # of zeros, in every row
    run: int = 1  # above 1: the share holds in every run of so many inputs

    @classmethod
    def parse(cls, value: object) -> "Sparsity":
        text = str(value).strip()
        if text == "2:4":
            return cls(0.5, 4)
        try:
            share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            share = math.nan
        if not 0 < share < 1:
            raise StillshapeError(f"sparsity must be a share of zeros between 0 and 1, or 2:4, not {value!r}.")
        return cls(share)

    def __str__(self) -> str:
        return "2:4" if self.run > 1 else f"{self.share:g}"


def prune(target: Floats, zeros: Array, hessian: Hessian, sparsity: Sparsity) -> Floats:
    """A sparse matrix that acts like `target`, and is zero wherever `zeros` is set. All are in sweep order."""
    columns, dropped = target.copy(), zeros.copy()
    wanted = math.ceil(sparsity.share * len(columns) - 1e-6)

    def saliency(start: int, values: Floats) -> Floats:
        rows = slice(start, start + len(values))
        return np.where(zeros[rows], np.float32(-1), np.square(values) * hessian.costs[rows, None])

    def settle(k: int, current: Floats) -> Floats:
        if len(current) > 1:
            ranks = saliency(k, current).argsort(0, kind="stable").argsort(0)
            dropped[k : k + len(current)] |= ranks < sparsity.share * len(current)
        return np.where(dropped[k], np.float32(0), current[0])

    for start in hessian.sweep(columns, settle, sparsity.run):
        if sparsity.run == 1:
            # Each row's remaining zeros go to its cheapest remaining weights. Only the next few are settled on.
            missing = wanted - dropped[:start].sum(0)
            dropped[start : start + SWEEP_COLUMNS] |= _among_least(saliency(start, columns[start:]), missing)
    return _refine(columns, target, ~dropped, hessian.matrix)


def _among_least(scores: Floats, counts: Array) -> Array:
    """For the first rows of `scores`, whether each entry is among the `counts` least of its column."""
    ordered = scores.T.copy()
    ordered.sort()
    limit = ordered[np.arange(len(counts)), np.clip(counts - 1, 0, len(scores) - 1)]
    return np.asarray((scores[:SWEEP_COLUMNS] <= limit) & (counts > 0))


def _refine(columns: Floats, target: Floats, kept: Array, hessian: Floats) -> Floats:
    """The sweep moves only later weights. Conjugate gradients, for each output, let all that are kept move."""
    steps = kept / hessian.diagonal()[:, None]
    slope = hessian @ (target - columns)
    direction, last = np.zeros_like(columns), np.ones(columns.shape[1], np.float32)
    for _ in range(_REFINING_STEPS):
        descent = slope * steps
        size = np.einsum("kn,kn->n", descent, slope)
        direction *= size / last
        direction += descent
        bend = hessian @ direction
        length = size / np.maximum(np.einsum("kn,kn->n", direction, bend), 1e-30)
        columns += length * direction
        slope -= length * bend
        last = np.maximum(size, 1e-30)
    return columns
