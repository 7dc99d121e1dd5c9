"""What an error in a matrix costs: for a row's error e it is e H e, where H sums the products of the matrix's inputs.

Pruning and rounding both sweep: they settle the columns in turn, and move later ones to make up for each error.
Matrices here are transposed, [inputs, outputs], so that a column is contiguous.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.parallel import in_parallel, pieces

SWEEP_COLUMNS = 128  # errors reach the columns beyond so many in one product
DAMPING = 0.02
_TILE = 512  # inputs, on each side of one task
_CHUNK_TOKENS = 4096
_LOUDEST_TOKEN = 3.0  # times the median token's size
# Every later token attends to the loud ones. They survive rounding unaided, but not pruning.
_LOUDEST_TOKEN_IN_PRUNING = 30.0


def token_weights(x: Floats, *, pruning: bool = False) -> Floats:
    """[tokens, 1]. A few tokens, such as the first, have inputs so large that the rest would not count beside them."""
    sizes = np.sqrt(np.einsum("tk,tk->t", x, x))[:, None]
    limit = (_LOUDEST_TOKEN_IN_PRUNING if pruning else _LOUDEST_TOKEN) * np.median(sizes) + np.float32(1e-20)
    return np.asarray(limit / np.maximum(sizes, limit), np.float32)


def mean_product(left: Floats, right: Floats, weights: Floats) -> Floats:
    """[tokens, m], [tokens, n] -> [m, n]"""
    total, is_symmetric = np.zeros((left.shape[1], right.shape[1]), np.float32), right is left
    tiles = [(rows, columns) for rows in pieces(len(total), _TILE) for columns in pieces(total.shape[1], _TILE)]
    if is_symmetric:  # half the work. The diagonal's tiles are the quickest, so they go last
        tiles = sorted((tile for tile in tiles if tile[0].start <= tile[1].start), key=lambda tile: tile[0] == tile[1])
    weights = weights / np.float32(len(left) ** 0.5)

    def add(first: Floats, second: Floats, tile: tuple[slice, slice]) -> None:
        total[tile] += first[:, tile[0]].T @ second[:, tile[1]]
        if is_symmetric and tile[0] != tile[1]:
            total[tile[::-1]] = total[tile].T

    for tokens in pieces(len(left), _CHUNK_TOKENS):
        first = _weighted(left[tokens], weights[tokens])
        in_parallel(partial(add, first, first if is_symmetric else _weighted(right[tokens], weights[tokens])), tiles)
    return total


def _weighted(x: Floats, weights: Floats) -> Floats:
    y = np.empty_like(x)
    in_parallel(lambda rows: np.multiply(x[rows], weights[rows], out=y[rows]), pieces(len(x), _TILE))
    return y


def ridge_for(energy: Floats, strength: float) -> Floats:
    """What is added to H's diagonal, so that directions which the text hardly visited stay near their old weights."""
    return np.asarray(np.float32(strength) * np.maximum(energy / 8, np.median(energy) or energy.max() or 1))


def factor_upper(products: Floats, ridge: Floats, order: Array) -> Floats:
    """The upper triangular R for which R @ R.T is H in this order.

    It is Cholesky's factor, taken from the last column back. numpy's own has one thread, and works in float64.
    """
    upper = np.empty_like(products)

    def gather(rows: slice) -> None:
        upper[rows] = products[order[rows]].take(order, axis=1)

    def update(block: slice, rows: slice) -> None:
        upper[rows, block] -= upper[rows, block.stop :] @ upper[block, block.stop :].T

    in_parallel(gather, pieces(len(upper), _TILE))
    upper[np.diag_indices(len(upper))] += ridge[order]
    for block in reversed(pieces(len(upper), SWEEP_COLUMNS)):
        in_parallel(partial(update, block), pieces(block.stop, _TILE))
        upper[block, block] = np.linalg.cholesky(upper[block, block][::-1, ::-1])[::-1, ::-1]
        upper[: block.start, block] = upper[: block.start, block] @ _invert_upper(upper[block, block].copy()).T
        upper[block.stop :, block] = 0
    return upper


class Hessian:
    """For pruning. All is in sweep order: the inputs that matter most go first, while most columns can still move."""

    def __init__(self, products: Floats, tokens: int, *, together: int = 1) -> None:
        """Runs of `together` neighbouring inputs stay neighbours."""
        energy = products.diagonal()
        runs = np.argsort(-energy.reshape(-1, together).sum(1), kind="stable")
        self.order: Array = (runs[:, None] * together + np.arange(together)).ravel()
        self.restore: Array = np.argsort(self.order)
        ridge = ridge_for(energy, max(DAMPING, 0.25 * len(energy) / tokens))
        self.ridge: Floats = ridge[self.order]
        self.matrix: Floats = products[self.order][:, self.order]
        self.matrix[np.diag_indices(len(energy))] += self.ridge
        # Upper triangular, and factor.T @ factor is the Hessian's inverse.
        self._factor = _invert_upper(factor_upper(products, ridge, self.order))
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
