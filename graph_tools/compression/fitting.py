"""Compressing one group of matrices, given the input that it has in the model."""

from typing import NamedTuple

import numpy as np

from stillshape import kernel_library
from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, column_sums, common_row, mean_squares, row_sums
from stillshape.graph_tools.compression.forward import Group, Product
from stillshape.graph_tools.compression.hessian import DAMPING, Hessian, mean_product, token_weights
from stillshape.graph_tools.compression.prune import Sparsity, prune
from stillshape.graph_tools.compression.rounding import Coding, NearestRounder, Rounder, SweepingRounder
from stillshape.graph_tools.weights.pack import PANEL, PackedBand, pack_band
from stillshape.graph_tools.weights.quantize import Quantized, join_rows, quantize
from stillshape.parallel import in_parallel, pieces

_SWEPT_ROWS = 256  # in one task. Each task reads all of H's factor
_PACKED_ROWS = 1024
_KERNEL_TOKENS = 132  # a band of rows, in kernels/kernels.h
_TIED_DAMPING = 0.3  # rows that are also looked up must stay close to their own values


class Compressed(NamedTuple):
    quantized: Quantized
    bits: int
    columns: Columns
    zeros: int = 0  # among its weights, before rounding

    def pack(self) -> list[PackedBand]:
        bands = map(self.quantized.rows, pieces(len(self.quantized.codes), _PACKED_ROWS, PANEL))
        return in_parallel(lambda band: pack_band(band, self.bits), bands)

    def product(self) -> Product:
        """On the kernels, which are twice as fast as floats, and round the inputs as they will in the running model."""
        outputs, compact = len(self.quantized.codes), self.quantized.row_scales is not None
        matrix = outputs, np.concatenate([band.panels for band in self.pack()]), self.bits, compact, self.columns.scale

        def product(x: Floats) -> Floats:
            x, y = np.ascontiguousarray(x, np.float32), np.empty((len(x), outputs), np.float32)

            def multiply(tokens: slice) -> None:
                if not kernel_library.functions().stillshape_multiply(x[tokens], *x[tokens].shape, *matrix, y[tokens]):
                    raise MemoryError

            in_parallel(multiply, pieces(len(x), _KERNEL_TOKENS))
            return y

        return product


def fit_to_guess(checkpoint: Checkpoint, group: Group, columns: Columns, coding: Coding) -> Compressed:
    def rounded(band: Floats) -> tuple[Quantized, int]:
        return quantize(columns.to_stored(band), coding.bits, compact=coding.compact), int(np.count_nonzero(band == 0))

    parts, zeros = zip(*checkpoint.map_bands(rounded, group), strict=True)
    return Compressed(join_rows(parts), coding.bits, columns, sum(zeros))


def fit_to_sizes(checkpoint: Checkpoint, group: Group, x: Floats, coding: Coding) -> Compressed:
    """For a few hundred tokens, which tell how large each input is, and little of how they go together."""
    sums = checkpoint.map_bands(column_sums, group)
    squares = _checked(np.square(x * token_weights(x)).mean(0), group)
    return _round(checkpoint, group, NearestRounder(squares, len(x), mean_squares(sums), coding), coding, sums)


def fit_to_hessian(checkpoint: Checkpoint, group: Group, x: Floats, coding: Coding) -> Compressed:
    sums = checkpoint.map_bands(column_sums, group)
    rounder = SweepingRounder(_products(x, group), len(x), mean_squares(sums), coding)
    return _round(checkpoint, group, rounder, coding, sums)


def fit_head(checkpoint: Checkpoint, group: Group, x: Floats, coding: Coding) -> Compressed:
    centred = Columns(offset=common_row(checkpoint.map_bands(row_sums, group)))
    squares = mean_squares(checkpoint.map_bands(lambda band: column_sums(centred.to_stored(band)), group))
    damping = _TIED_DAMPING if checkpoint.architecture.tied_head else DAMPING
    rounder = SweepingRounder(_products(x, group), len(x), squares, coding, damping)
    parts = checkpoint.map_bands(lambda band: rounder.round(centred.to_stored(band)), group, _SWEPT_ROWS)
    return Compressed(join_rows(parts), coding.bits, centred._replace(scale=rounder.column_scale))


def fit_pruned(
    checkpoint: Checkpoint, group: Group, x: Floats, wanted: Floats, coding: Coding, sparsity: Sparsity
) -> Compressed:
    """`wanted` is [inputs, outputs]: the mean product of x with what the float model gives here."""
    products = _products(x, group, pruning=True)
    hessian = Hessian(products, len(x), together=sparsity.run)
    matrix = np.concatenate([checkpoint.read(f"{module}.weight") for module in group])
    bands = pieces(len(matrix), _SWEPT_ROWS)

    def prune_band(rows: slice) -> Floats:
        columns = matrix[rows].T[hessian.order]
        # The dense matrix that best gives the float model's outputs from the compressed model's inputs.
        target = hessian.solve(wanted[hessian.order, rows] + hessian.ridge[:, None] * columns)
        matrix[rows] = prune(target, columns == 0, hessian, sparsity)[hessian.restore].T
        return column_sums(matrix[rows])

    rounder = SweepingRounder(products, len(x), mean_squares(in_parallel(prune_band, bands)), coding)
    quantized = join_rows(in_parallel(lambda rows: rounder.round(matrix[rows]), bands))
    return Compressed(quantized, coding.bits, Columns(rounder.column_scale), int(np.count_nonzero(matrix == 0)))


def _round(checkpoint: Checkpoint, group: Group, rounder: Rounder, coding: Coding, sums: list[Floats]) -> Compressed:
    quantized = join_rows(checkpoint.map_bands(rounder.round, group, _SWEPT_ROWS))
    zeros = len(quantized.codes) * len(rounder.column_scale) - sum(int(each[1].sum(dtype=np.float64)) for each in sums)
    return Compressed(quantized, coding.bits, Columns(rounder.column_scale), zeros)


def _products(x: Floats, group: Group, *, pruning: bool = False) -> Floats:
    products = mean_product(x, x, token_weights(x, pruning=pruning))
    _checked(products.diagonal(), group)
    return products


def _checked(squares: Floats, group: Group) -> Floats:
    if not np.isfinite(squares).all():
        raise StillshapeError(f"The inputs of {group[0]} overflow float32: the checkpoint is damaged.")
    return squares
