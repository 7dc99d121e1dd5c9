"""The upper triangular R for which H = R R^T, in the form that a rounding sweep needs: a span of columns at a time.

With much text, H is the inputs' mean products. With a few hundred tokens it is their sizes and a few common directions.
"""

from typing import Protocol

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.compression.hessian import SWEEP_COLUMNS, factor_upper, ridge_for

_DIRECTIONS = 32  # a short text shows no more that hold in another
_QUIET_SHARE = 0.6  # of the median input's square. An input that a short text left quiet may be loud in another


class Factor(Protocol):
    """Apart from `energy`, all is in the sweep's order. Errors are [columns, outputs]."""

    energy: Floats  # H's diagonal
    order: Array
    pivots: Floats  # R's diagonal

    def within(self, span: slice) -> Floats:
        """R[span, span]"""

    def remember(self, memory: Floats | None, errors: Floats, span: slice) -> Floats:
        """What later spans need of the errors up to the end of this one. `memory` is that of the span before."""

    def passed_on(self, memory: Floats, span: slice) -> Floats:
        """R[:start, span].T @ errors[:start]"""


class FullFactor:
    def __init__(self, products: Floats, tokens: int, order: Array, damping: float) -> None:
        ridge = ridge_for(products.diagonal(), max(damping, 2.5 * len(products) / tokens))
        self.energy, self.order = products.diagonal() + ridge, order
        self._upper = factor_upper(products, ridge, order)
        self.pivots = self._upper.diagonal().copy()

    def within(self, span: slice) -> Floats:
        return self._upper[span, span]

    def remember(self, memory: Floats | None, errors: Floats, span: slice) -> Floats:
        return errors[: span.stop]

    def passed_on(self, memory: Floats, span: slice) -> Floats:
        return self._upper[: span.start, span].T @ memory


class LowRankFactor:
    """For H = D + U U^T, with D diagonal. Outside its diagonal spans R is then U V^T, so the work is linear."""

    def __init__(self, x: Floats, order: Array) -> None:
        """x is [tokens, inputs]."""
        squares = np.square(x).mean(0)
        typical = np.median(squares) or squares.max() or np.float32(1)
        # The last term keeps D positive where the directions hold all of a loud input.
        self.energy, self.order = squares + (_QUIET_SHARE + 16 / len(x)) * typical + 1e-4 * squares, order
        evened = x / np.sqrt(squares + typical)
        tokens = _leading_vectors(evened, min(_DIRECTIONS, -(-len(x) // 8)))
        self._left = np.ascontiguousarray((x.T @ tokens)[order] / np.float32(len(x) ** 0.5))
        self._right, self._spans = np.empty_like(self._left), {}
        # Of U U^T, what the columns after the span in hand cannot make up for is U inner U^T.
        inner = np.eye(tokens.shape[1])
        for start in reversed(range(0, len(order), SWEEP_COLUMNS)):
            span = slice(start, start + SWEEP_COLUMNS)
            left = self._left[span].astype(np.float64)
            own = left @ inner @ left.T + np.diag(self.energy[order[span]] - np.square(left).sum(1))
            upper = np.linalg.cholesky(own[::-1, ::-1])[::-1, ::-1]
            right = np.linalg.solve(upper, left @ inner)
            self._spans[start], self._right[span] = upper.astype(np.float32), right
            inner -= right.T @ right
        self.pivots = np.concatenate([self._spans[start].diagonal() for start in sorted(self._spans)])

    def within(self, span: slice) -> Floats:
        return np.asarray(self._spans[span.start])

    def remember(self, memory: Floats | None, errors: Floats, span: slice) -> Floats:
        own = self._left[span].T @ errors[span]
        return np.asarray(own if memory is None else memory + own)

    def passed_on(self, memory: Floats, span: slice) -> Floats:
        return np.asarray(self._right[span] @ memory)


def _leading_vectors(x: Floats, count: int) -> Floats:
    """The first left singular vectors. The work is cubic in the shorter side only: a matrix by heads has many rows."""
    if len(x) > x.shape[1]:
        return np.asarray(np.linalg.qr(x @ np.linalg.eigh(x.T @ x)[1][:, : -count - 1 : -1])[0])
    return np.asarray(np.linalg.eigh(x @ x.T)[1][:, -count:])
