"""What an error in a matrix costs: for a row's error e it is e H e, where H sums the products of the matrix's inputs.

Pruning and rounding share one sweep. It settles the columns in turn, and moves later ones to make up for each error.
Matrices here are transposed, [inputs, outputs], so that a column is contiguous.
"""

from collections.abc import Callable, Iterator

import numpy as np

from stillshape.arrays import Array, Floats

SWEEP_COLUMNS = 128  # errors reach the columns beyond so many in one product
DAMPING = 0.02
_CHUNK_TOKENS = 4096
_LOUDEST_TOKEN = 3.0  # times the median token's size


def token_weights(x: Floats) -> Floats:
    """[tokens, 1]. A few tokens, such as the first, have inputs so large that the rest would not count beside them."""
    sizes = np.sqrt(np.einsum("tk,tk->t", x, x))[:, None]
    limit = _LOUDEST_TOKEN * np.median(sizes) + np.float32(1e-20)
    return np.asarray(limit / np.maximum(sizes, limit), np.float32)


def mean_product(left: Floats, right: Floats, weights: Floats) -> Floats:
    """[tokens, m], [tokens, n] -> [m, n]"""
    total = np.zeros((left.shape[1], right.shape[1]), np.float32)
    for start in range(0, len(left), _CHUNK_TOKENS):
        rows = slice(start, start + _CHUNK_TOKENS)
        weighted = left[rows] * weights[rows]
        total += weighted.T @ (weighted if right is left else right[rows] * weights[rows])  # symmetric is half the work
    return total / np.float32(len(left))


class Curvature:
    """Every attribute is in sweep order: the inputs that matter most go first, while most columns can still move."""

    def __init__(self, products: Floats, tokens: int, *, together: int = 1, damping: float = DAMPING) -> None:
        """Runs of `together` neighbouring inputs stay neighbours."""
        energy = products.diagonal()
        runs = np.argsort(-energy.reshape(-1, together).sum(1), kind="stable")
        self.order: Array = (runs[:, None] * together + np.arange(together)).ravel()
        self.restore: Array = np.argsort(self.order)
        # Directions that the text hardly visited are held near their old weights, and more so the shorter the text.
        energy = energy[self.order]
        floor = np.median(energy) or energy.max() or 1
        self.ridge: Floats = np.float32(max(damping, 0.25 * len(energy) / tokens)) * np.maximum(energy / 8, floor)
        self.hessian: Floats = products[self.order][:, self.order]
        self.hessian[np.diag_indices(len(energy))] += self.ridge
        # Upper triangular, and factor.T @ factor is the Hessian's inverse.
        self._factor = _invert_upper(np.ascontiguousarray(np.linalg.cholesky(self.hessian[::-1, ::-1])[::-1, ::-1]))
        self.costs: Floats = self._factor.diagonal() ** -2  # of a unit error, once later columns have made up for it

    def solve(self, right: Floats) -> Floats:
        return self._factor.T @ (self._factor @ right)

    def sweep(self, columns: Floats, settle: Callable[[int, Floats], Floats], run: int = 1) -> Iterator[int]:
        """Replace each column k, in place, by `settle(k, its value and those of the rest of its run)`.

        Yields now and then the next column's index, at which moment all columns from there on are up to date.
        """
        for start in range(0, len(columns), SWEEP_COLUMNS):
            yield start
            stop = min(start + SWEEP_COLUMNS, len(columns))
            moves = (self._factor[start:stop, start:] / self._factor.diagonal()[start:stop, None]).T.copy()
            errors = np.empty_like(columns[start:stop])
            for done, k in enumerate(range(start, stop)):
                count = 1 if k % run else run
                current = columns[k : k + count] - moves[done : done + count, :done] @ errors[:done]
                columns[k] = settle(k, current)
                errors[done] = current[0] - columns[k]
            columns[stop:] -= moves[stop - start :] @ errors


def _invert_upper(upper: Floats) -> Floats:
    """In place. numpy has no triangular solver, and its general one is ten times slower."""
    if len(upper) <= 64:
        upper[:] = np.triu(np.linalg.inv(upper))
        return upper
    half = len(upper) // 2
    upper[:half, half:] = -_invert_upper(upper[:half, :half]) @ upper[:half, half:] @ _invert_upper(upper[half:, half:])
    return upper
